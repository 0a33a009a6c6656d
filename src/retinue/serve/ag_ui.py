"""The AG-UI route, by version 1.0 of the protocol, for ready-made chat front ends.

A thread is a conversation, and its stored history is the truth. A run is one request. It starts a
turn, or finds the turn that an earlier run started, and streams that turn's events until it ends or
has a question for the user. One turn may thus take several runs, each on any server. The id of the
user's message is the send's key, which is how a later run finds the turn.

`ag_ui_events.py` makes the events that this file sends.
"""

import math
from hashlib import sha256
from typing import Annotated, Any, Literal

import msgspec
import trio
from starlette.types import Receive, Scope, Send

from retinue.actors.handle import Handle, ticket_of
from retinue.agents.instruct import Instruct
from retinue.agents.sends import Ok
from retinue.durable.address import Address, link_of
from retinue.durable.names import MAX_LENGTH, agent_name, handle_for, readable
from retinue.durable.transcripts import JournalTurn, turns_of
from retinue.errors import AbortError, RetinueError
from retinue.messages.events import ApprovalRequested
from retinue.messages.parts import File
from retinue.messages.text import to_json
from retinue.messages.tools import ApprovalRequest, Decision, Deny
from retinue.serve.ag_ui_events import (
    APPROVAL_ACTIVITY,
    STORED_PREFIX,
    FrontEnd,
    Json,
    Translator,
    json_object,
    stored_messages,
    token_usage,
)
from retinue.serve.operations import FULL_INBOX, UNKNOWN_KIND, Operation, Request
from retinue.serve.responses import EVENT_STREAM, EventStream, Write, bad_request, checking, frame
from retinue.supervisor import Supervisor

# After one call asks the user for approval, the other calls of its step get this many seconds to
# ask too, so that one form has them all.
GATHER_TIME = 0.1

_VERSION = "1.0"
_Id = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_LENGTH)]


# What a front end posts. Fields that are not named here are ignored.


class _Camel(msgspec.Struct, frozen=True, rename="camel"):
    pass


class RunSource(_Camel, frozen=True):
    """Only `data`, whose `value` is base64, can be sent to an agent."""

    type: Literal["data", "url", "file"]
    value: str
    mime_type: str = "application/octet-stream"


class RunPart(_Camel, frozen=True):
    """A piece of a message: `text`, or a file with a `source`."""

    type: str
    text: str = ""
    source: RunSource | None = None


class RunCall(_Camel, frozen=True):
    """A tool call that the front end has been shown."""

    id: str


class RunMessage(_Camel, frozen=True):
    """One message of the front end's copy of the conversation."""

    id: _Id
    role: Literal["developer", "system", "assistant", "user", "tool", "activity", "reasoning"]
    content: str | list[RunPart] | dict[str, Any] | None = None
    tool_calls: list[RunCall] | None = None


class RunApproval(_Camel, frozen=True, forbid_unknown_fields=True):
    """Whether the call may run. The model is told the `reason` of a denial."""

    approved: bool
    reason: str | None = None


class RunResolved(_Camel, frozen=True, tag_field="status", tag="resolved"):
    """The answer to an interrupt."""

    interrupt_id: str
    payload: RunApproval

    def decision(self) -> Decision:
        return self.payload.approved or Deny(self.payload.reason or "")


class RunCancelled(_Camel, frozen=True, tag_field="status", tag="cancelled"):
    """An interrupt that its user dismissed."""

    interrupt_id: str

    def decision(self) -> Decision:
        return Deny("the user dismissed the request.")


class RunAgentInput(_Camel, frozen=True):
    """AG-UI's request. Of `messages`, only the last one from the user goes to the agent."""

    thread_id: _Id
    run_id: str
    messages: list[RunMessage]
    context: list[dict[str, Any]] | None = None
    state: Any = None
    forwarded_props: Any = None
    resume: list[RunResolved | RunCancelled] | None = None

    def question(self) -> RunMessage | None:
        """The user's last message."""
        return next((each for each in reversed(self.messages) if each.role == "user"), None)

    def is_asking(self) -> bool:
        """Whether the messages end with the user's, and the run answers no interrupt."""
        said = [each.role for each in self.messages if each.role not in ("system", "developer")]
        return not self.resume and said[-1:] == ["user"]

    def prompt(self, question: RunMessage) -> Instruct:
        field, content = f"messages[{self.messages.index(question)}].content", question.content
        parts = [RunPart("text", content)] if isinstance(content, str) else content
        if not isinstance(parts, list):
            raise bad_request(field, "A user's message holds text, or a list of parts.")
        text = "\n".join(part.text for part in parts if part.type == "text")
        files = [_file(p, f"{field}[{n}].source") for n, p in enumerate(parts) if p.type != "text"]
        return Instruct(text, files=files, vars="optional")

    def turn_context(self) -> dict[str, Any]:
        given = {"context": self.context or [], "state": self.state}
        return {"ag_ui": given | {"forwardedProps": self.forwarded_props}}

    def decisions(self) -> dict[str, Decision]:
        return {entry.interrupt_id: entry.decision() for entry in self.resume or ()}


def _file(part: RunPart, field: str) -> File:
    if part.source is None or part.source.type != "data":
        message = 'The server fetches nothing. Send the file itself, in a source of type "data".'
        raise bad_request(field, message)
    try:
        return File(msgspec.convert(part.source.value, bytes), part.source.mime_type)
    except msgspec.ValidationError:
        raise bad_request(f"{field}.value", "A file's value must be base64 alone.") from None


# From a request to its turn


async def ag_ui(request: Request) -> "_Run":
    """Run a turn by the AG-UI protocol, 1.0. The thread's id is the conversation's."""
    if not request.view.caller.operator:
        raise RetinueError("Only an operator may use this route.", code="FORBIDDEN")
    s, kind, body = request.supervisor, request.kind(), await request.body(RunAgentInput)
    address = s.address(kind, body.thread_id)
    question, handle = body.question(), None
    if question is not None and not question.id.startswith(STORED_PREFIX):
        if body.is_asking():
            handle = await _send(s, address, body, question)
        else:
            handle = await _find(s, _handle_id(address, question))
    return _Run(s, address, body, handle)


async def _send(
    s: Supervisor, address: Address, body: RunAgentInput, question: RunMessage
) -> Handle[Any]:
    prompt, name = body.prompt(question), readable(agent_name(address.kind, address.id))
    waiting = [request for request in await s.approvals() if name in request.path]
    # A new message would queue behind a request that its user may not have seen.
    if waiting and not any(each.id.startswith(_handle_id(address, question)) for each in waiting):
        raise _waiting_error(waiting)
    with checking("body"):
        handle = address.send(prompt, key=_key(question), context=body.turn_context())
    try:
        await handle.accepted()
    except trio.Cancelled:
        handle.cancel("its client left")
        raise
    return handle


def _waiting_error(waiting: list[ApprovalRequest]) -> RetinueError:
    for request in waiting:
        if request.approver == "user":
            return bad_request(
                "resume",
                f"The thread waits for the approval {request.id!r}. Answer it in `resume` first. "
                "A run with no messages shows it again.",
            )
    return bad_request(
        "messages",
        f"The thread waits for an operator to decide a call of {waiting[0].tool}. Send the "
        "message after that. A run with no messages follows the turn until then.",
    )


async def _find(s: Supervisor, id: str) -> Handle[Any] | None:
    try:
        return await s.handle(id)
    except RetinueError as error:
        if error.code != "NOT_FOUND":
            raise
    return None


def _key(question: RunMessage) -> str:
    # The run's id would not do, because a client that tries again makes up another.
    return f"ag-ui:{sha256(question.id.encode()).hexdigest()}"


def _handle_id(address: Address, question: RunMessage) -> str:
    """The id of the handle, and so of the turn, that a user's message starts."""
    if question.id.startswith(STORED_PREFIX):
        return question.id.removeprefix(STORED_PREFIX)
    return handle_for(agent_name(address.kind, address.id), _key(question))


class _Run:
    """The response to a run. With no `handle`, it sends the stored thread and then any open turn.

    A run owns its turn if it named the turn or answers its interrupts, and aborts it if the client
    leaves. A run that only loads the thread owns nothing.
    """

    def __init__(
        self, s: Supervisor, address: Address, body: RunAgentInput, handle: Handle[Any] | None
    ) -> None:
        self._s = s
        self._address = address
        self._messages = body.messages
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._decisions = body.decisions()
        self._handle = handle
        self._owns_turn = handle is not None or bool(self._decisions)
        self._front_end = _front_end_with(body.messages)
        self._translator: Translator | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The gate cancels this whole call when the client leaves, so the watcher is shielded.
        watching = trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._abort_if_client_leaves, receive, watching)
            try:
                await EventStream(self._produce)(scope, receive, send)
            finally:
                watching.cancel()

    async def _abort_if_client_leaves(self, receive: Receive, watching: trio.CancelScope) -> None:
        """To hang up is the protocol's only way to say stop. A server's shutdown does not count.

        Nor does leaving during a wait for an operator, which may outlast any browser tab.
        """
        with watching:
            while (await receive())["type"] != "http.disconnect":
                pass
            if self._translator is not None and self._translator.waits_for_operator:
                return
            if self._owns_turn and self._handle is not None:
                self._handle.cancel("its client left")

    async def _produce(self, write: Write) -> None:
        await self._flush(write, {"type": "RUN_STARTED", "protocolVersion": _VERSION, **self._ids})
        try:
            handle = self._handle or await self._load_thread(write)
            last = await self._follow(write, handle) if handle else self._finished("success")
            if self._front_end.needs_snapshot:
                await self._flush(write, self._snapshot(await self._turns()))
        except RetinueError as error:
            last = _run_error(error)
        self._owns_turn = False  # A client may hang up as soon as it has the last event.
        await self._flush(write, last)

    async def _flush(self, write: Write, *more: Json) -> None:
        """Send the events in the front end's outbox, and then `more`."""
        events, self._front_end.outbox = [*self._front_end.outbox, *more], []
        if events:
            await write(b"".join(frame(to_json(event).encode()) for event in events))

    async def _load_thread(self, write: Write) -> Handle[Any] | None:
        """Send the stored thread, and return the handle of its last turn if that is still open."""
        turns = await self._turns()
        # The client keeps its activities unless it is told not to, and a wait may be long over.
        metadata = {"@ag-ui/client": {"authoritativeActivityTypes": [APPROVAL_ACTIVITY]}}
        await self._flush(write, snapshot := self._snapshot(turns) | {"metadata": metadata})
        self._front_end = _front_end_with(msgspec.convert(snapshot["messages"], list[RunMessage]))
        if turns and turns[-1].handle and turns[-1].status is None:
            self._handle = await self._s.handle(turns[-1].handle)
        return self._handle

    async def _turns(self) -> list[JournalTurn]:
        return await turns_of(link_of(self._address), self._address.kind, self._address.id)

    def _snapshot(self, turns: list[JournalTurn]) -> Json:
        ids = {_handle_id(self._address, m): m.id for m in self._messages if m.role == "user"}
        return {"type": "MESSAGES_SNAPSHOT", "messages": stored_messages(turns, ids)}

    async def _follow(self, write: Write, handle: Handle[Any]) -> Json:
        """Send the turn's events, and return the one that ends the run."""
        translator = self._translator = Translator(self._front_end, handle.id)
        events, taken, interrupt_at = handle.events(), 0, math.inf
        while True:
            # A request may be answered by an event that is here already, so read those first.
            is_behind = taken < len(ticket_of(handle).events)
            if not is_behind and trio.current_time() >= interrupt_at:
                interrupt_at = math.inf
                if undecided := await self._undecided(translator):
                    return self._finished("interrupt", translator.interrupt(undecided))
            with trio.move_on_at(math.inf if is_behind else interrupt_at) as waiting:
                event = await anext(events, None)
            if waiting.cancelled_caught:
                continue
            if event is None:
                return await self._outcome(handle, translator)
            taken += 1
            translator.translate(event)
            await self._flush(write)
            if isinstance(event, ApprovalRequested) and event.request.approver == "user":
                if (decision := self._decisions.get(event.request.id)) is None:
                    interrupt_at = min(interrupt_at, trio.current_time() + GATHER_TIME)
                elif event.request.id in await self._open_to_user():
                    await self._s.decide(event.request.id, decision)

    async def _undecided(self, translator: Translator) -> set[str]:
        """The ids of the turn's requests to the user that nobody has decided, here or elsewhere."""
        ids = translator.user_approval_ids - self._decisions.keys()
        return ids & await self._open_to_user() if ids else ids

    async def _open_to_user(self) -> set[str]:
        """The ids of the waiting requests that are on record as ones that a user may decide."""
        return {request.id for request in await self._s.approvals() if request.approver == "user"}

    async def _outcome(self, handle: Handle[Any], translator: Translator) -> Json:
        """The last event of a run whose turn has settled, or is suspended."""
        usage = {"usage": token_usage(handle.usage)}
        if handle.state not in ("queued", "running"):  # A suspended turn is not over.
            translator.close()
        try:
            result = await handle.result()
        except AbortError as error:
            why = {"message": error.to_dict()["message"]}
            return self._finished("cancelled") | usage | {"metadata": why}
        except RetinueError as error:
            return _run_error(error) | usage
        if not isinstance(result, Ok):
            message, code = result.error.message, f"{result.error.kind.upper()}_FAILURE"
            return json_object(type="RUN_ERROR", message=message, code=code, **usage)
        stopped = result.stopped and {"stopped": result.stopped}
        answer = json_object(result=result.response, metadata=stopped)
        return self._finished("success") | usage | answer

    def _finished(self, how: str, interrupts: list[Json] | None = None) -> Json:
        outcome = json_object(type=how, interrupts=interrupts)
        return {"type": "RUN_FINISHED", "outcome": outcome, **self._ids}


def _front_end_with(messages: list[RunMessage]) -> FrontEnd:
    return FrontEnd(
        texts={m.id: m.content if isinstance(m.content, str) else "" for m in messages},
        call_ids={call.id for message in messages for call in message.tool_calls or ()},
    )


def _run_error(error: RetinueError) -> Json:
    return json_object(type="RUN_ERROR", message=error.to_dict()["message"], code=error.code)


OPERATIONS = [
    Operation(
        "POST",
        "/ag-ui/{kind}",
        ag_ui,
        body=RunAgentInput,
        response=dict[str, Any],
        media_type=EVENT_STREAM,
        refusals=UNKNOWN_KIND | FULL_INBOX | {409: "The message's id was used with other content."},
    )
]
