"""The routes for Vercel's AI SDK, whose `useChat` reads a UI message stream.

The client hangs up in the same way for its stop button, a reload and a lost connection, and resumes
after the last two. So hanging up never ends a turn here, and stopping has a route of its own.

`ai_sdk_events.py` makes the chunks that these routes send.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

import msgspec
from starlette.responses import Response

from retinue.actors.handle import Handle
from retinue.errors import RetinueError
from retinue.messages.parts import File
from retinue.messages.tools import Decision, Deny
from retinue.serve.ai_sdk_events import Chunks, stored_messages
from retinue.serve.chat import SEND_REFUSALS, Camel, Chat, Id, Question, flush
from retinue.serve.chat_events import STORED_PREFIX, Channel, Json, Seen
from retinue.serve.operations import UNKNOWN_KIND, Operation, Request
from retinue.serve.responses import EVENT_STREAM, EventStream, Write, bad_request, frame, not_found

_HEADERS = ((b"x-vercel-ai-ui-message-stream", b"v1"),)
_DATA_URL = re.compile(r"data:(?P<type>[^,;]*)[^,]*?(?P<base64>;base64)?,", re.IGNORECASE)
_PROTOCOL_FIELDS = {"id", "messages", "message", "trigger", "messageId"}
_STOPPED = "the user stopped it"


# What a front end posts


class UIMark(Camel, frozen=True):
    """What the server put in a part's provider metadata."""

    step: str


class UIProviderMetadata(Camel, frozen=True):
    """Data that the client keeps with a part."""

    retinue: UIMark | None = None


class UIApproval(Camel, frozen=True):
    """A request for approval, and any answer. The model is told the `reason` of a denial."""

    id: str
    approved: bool | None = None
    reason: str | None = None


class UIPart(Camel, frozen=True):
    """A piece of a message, such as `text`, a `file` with a data URL, or a tool call."""

    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str = ""
    approval: UIApproval | None = None
    provider_metadata: UIProviderMetadata | None = None
    call_provider_metadata: UIProviderMetadata | None = None

    @property
    def step(self) -> str | None:
        metadata = self.provider_metadata or self.call_provider_metadata
        return metadata.retinue.step if metadata and metadata.retinue else None

    def file(self, field: str) -> File:
        if not (head := _DATA_URL.match(self.url)):
            message = "The server fetches nothing. Send the file itself, as a data URL."
            raise bad_request(field, message)
        text = self.url[head.end() :]
        try:
            data = msgspec.convert(text, bytes) if head["base64"] else unquote_to_bytes(text)
        except msgspec.ValidationError:
            raise bad_request(field, "The file's data URL does not hold valid base64.") from None
        media_type = self.media_type or head["type"] or "application/octet-stream"
        return File(data, media_type, self.filename)


class UIMessage(Camel, frozen=True):
    """One message of the front end's copy of the conversation."""

    id: Id
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart]
    metadata: Any = None

    def question(self, field: str, body: Json) -> Question:
        text = "\n".join(part.text for part in self.parts if part.type == "text")
        numbered = [(n, part) for n, part in enumerate(self.parts) if part.type == "file"]
        files = [part.file(f"{field}.parts[{n}].url") for n, part in numbered]
        if not (text or files):
            raise bad_request(f"{field}.parts", "A user's message needs a text part or a file.")
        return Question(self.id, text, files, {"ai_sdk": {"body": body, "metadata": self.metadata}})

    def decisions(self) -> dict[str, Decision]:
        answers = [p.approval for p in self.parts if p.approval and p.state == "approval-responded"]
        return {each.id: each.approved or Deny(each.reason or "") for each in answers}

    def continuation(self) -> Chunks:
        """A translator that sends only what this message lacks."""
        pieces, step = defaultdict[str, list[str]](list), None
        for part in self.parts:
            step = part.step or step
            if part.step and part.type in ("text", "reasoning"):
                pieces[Channel(part.type).id_in(part.step)].append(part.text)
        calls = {part.tool_call_id: part for part in self.parts if part.tool_call_id}
        results = {id for id, part in calls.items() if part.state.startswith("output-")}
        seen = Seen({id: "".join(each) for id, each in pieces.items()}, set(calls), results)
        asking = {id for id, part in calls.items() if part.state == "approval-requested"}
        denied = {id for id, p in calls.items() if p.approval and p.approval.approved is False}
        return Chunks(self.id, seen, step, asking, denied)


class ChatRequest(Camel, frozen=True):
    """`useChat`'s request. Only the last of `messages` counts, and may come alone as `message`."""

    id: Id
    messages: tuple[UIMessage, ...] = ()
    message: UIMessage | None = None
    trigger: str = "submit-message"
    message_id: str | None = None

    def subject(self) -> tuple[str, UIMessage]:
        """The message to answer or to continue, and the field that it is in."""
        if self.message:
            return "message", self.message
        said = [(n, each) for n, each in enumerate(self.messages) if each.role != "system"]
        if not said:
            raise bad_request("messages", "Send the user's message in `messages` or `message`.")
        number, message = next((each for each in said if each[1].id == self.message_id), said[-1])
        return f"messages[{number}]", message


class StoppedMessage(Camel, frozen=True):
    """The assistant's message that was streaming."""

    id: Id


class Stop(Camel, frozen=True):
    """With `assistantMessage`, only its turn is stopped, so a late stop spares the next one."""

    assistant_message: StoppedMessage | None = None


class Stopped(msgspec.Struct, frozen=True):
    """`stopped` is false if there was nothing to stop."""

    stopped: bool


# The routes


async def ai_sdk(request: Request) -> EventStream:
    """Answer the user's last message, or go on with a turn, for the AI SDK's `useChat`."""
    request.kind()
    body = await request.body(ChatRequest)
    chat, (field, message) = _chat(request, body.id), body.subject()
    is_regenerate = body.trigger == "regenerate-message"
    if message.role != "user":
        if is_regenerate or (handle := await chat.find(message.id)) is None:
            raise not_found("The last message is of no turn that can go on. Send a new message.")
        return _stream(request, chat, handle, message.continuation(), message.decisions())
    fields = await request.body(dict[str, Any])
    question = message.question(
        field, {k: v for k, v in fields.items() if k not in _PROTOCOL_FIELDS}
    )
    is_again = is_regenerate or body.message_id or message.id.startswith(STORED_PREFIX)
    refusal = None
    try:
        handle = await (chat.ask_again if is_again else chat.ask)(question)
    except RetinueError as error:
        # The front end has dropped an answer that the agent remembers, so it is sent that again.
        has_dropped = is_regenerate and error.code == "ALREADY_ANSWERED"
        if not (has_dropped and (handle := await chat.find(chat.turn_id(message.id)))):
            raise
        refusal = error
    assert handle is not None
    request.hosting.tracker.hold(handle.id)  # A resume here then has the text so far.
    return _stream(request, chat, handle, Chunks(handle.id, Seen()), {}, refusal)


async def ai_sdk_resume(request: Request) -> EventStream | Response:
    """Send the open turn from its start, and follow it."""
    chat = _chat(request)
    if handle := await chat.open_turn(await chat.turns()):
        return _stream(request, chat, handle, Chunks(handle.id, Seen()), {})
    return Response(status_code=204, headers={"Cache-Control": "no-store"})


async def ai_sdk_messages(request: Request) -> list[Json]:
    """Read the conversation as the messages that `useChat` starts with."""
    return stored_messages(await _chat(request).turns())


async def ai_sdk_stop(request: Request) -> Stopped:
    """Abort the running turn and every queued one, or only the turn of `assistantMessage`."""
    chat, body = _chat(request), await request.body(Stop)
    if body.assistant_message is None:
        return Stopped(await request.address().clear(_STOPPED) > 0)
    handle = await chat.find(body.assistant_message.id)
    return Stopped(handle is not None and await chat.abort(handle, _STOPPED))


def _chat(request: Request, id: str | None = None) -> Chat:
    return Chat(request, request.address(id), "ai-sdk", aborts_on_leaving=False)


def _stream(
    request: Request,
    chat: Chat,
    handle: Handle[Any],
    chunks: Chunks,
    decisions: Mapping[str, Decision],
    refusal: RetinueError | None = None,
) -> EventStream:
    """The response that follows a turn. A `refusal` takes the place of the turn's outcome."""

    async def produce(write: Write) -> None:
        try:
            await chat.make_way(handle)
            ending = await chat.follow(handle, chunks, decisions, write)
        except RetinueError as error:
            ending = request.view.error(error)
        if not isinstance(ending, list):
            chunks.finish(refusal or ending)
        else:
            chunks.ask(ending)
            if any(ask.call.id in chunks.seen.results for ask in ending):
                message = "The server takes no tool output. Answer with addToolApprovalResponse."
                chunks.finish(bad_request("messages", message))
        await flush(write, chunks)
        await write(frame(b"[DONE]"))

    return EventStream(produce, _HEADERS)


OPERATIONS = [
    Operation(
        "POST",
        "/ai-sdk/{kind}",
        ai_sdk,
        body=ChatRequest,
        refusals=SEND_REFUSALS,
        response=str,
        media_type=EVENT_STREAM,
    ),
    Operation(
        "GET",
        "/ai-sdk/{kind}/{id}/stream",
        ai_sdk_resume,
        refusals=UNKNOWN_KIND | {204: "No turn is open."},
        response=str,
        media_type=EVENT_STREAM,
    ),
    Operation(
        "GET",
        "/ai-sdk/{kind}/{id}/messages",
        ai_sdk_messages,
        response=list[UIMessage],
        refusals=UNKNOWN_KIND,
    ),
    Operation(
        "POST",
        "/ai-sdk/{kind}/{id}/stop",
        ai_sdk_stop,
        body=Stop,
        response=Stopped,
        refusals=UNKNOWN_KIND,
    ),
]
