"""What a front end posts. Fields that are not named here are passed over."""

import math
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import msgspec
import trio
from starlette.types import Receive, Scope, Send

from retinue.actors.handle import Handle
from retinue.agents.instruct import Instruct
from retinue.agents.results import Ok
from retinue.durable.address import Address
from retinue.durable.names import handle_for, readable
from retinue.durable.survey import JournalTurn, turns_of
from retinue.errors import AbortError, RetinueError
from retinue.messages.approvals import ApprovalRequest, Decision, Deny
from retinue.messages.events import ApprovalRequested
from retinue.messages.parts import File, Message
from retinue.messages.text import to_json
from retinue.serve.ag_ui_events import (
    APPROVAL,
    STORED,
    VERSION,
    Camel,
    Id,
    Json,
    RunMessage,
    RunPart,
    Screen,
    Translator,
    present,
    reasoning_id,
    reasoning_of,
    result_id,
    result_metadata,
    run_error,
    step_id,
    token_usage,
    typed,
)
from retinue.serve.operations import FULL_INBOX, UNKNOWN_KIND, Call, Operation
from retinue.serve.responses import EVENT_STREAM, EventStream, bad_request, checking, frame
from retinue.supervisor import Supervisor


class RunApproval(Camel, frozen=True, forbid_unknown_fields=True):
    """Whether the call may run. The model is told the `reason` of a denial."""

    approved: bool
    reason: str | None = None


class RunResolved(Camel, frozen=True, tag_field="status", tag="resolved"):
    """The answer to an interrupt."""

    interrupt_id: str
    payload: RunApproval

    def decision(self) -> Decision:
        return self.payload.approved or Deny(self.payload.reason or "")


class RunCancelled(Camel, frozen=True, tag_field="status", tag="cancelled"):
    """An interrupt that its user dismissed."""

    interrupt_id: str

    def decision(self) -> Decision:
        return Deny("the user dismissed the request.")


class RunAgentInput(Camel, frozen=True):
    """AG-UI's request. Of `messages`, only the last one from the user goes to the agent."""

    thread_id: Id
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
        """Whether nothing has come of that message yet."""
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


# FOLD: A stored conversation, as AG-UI's messages.


class Thread:
    def __init__(self, address: Address, messages: list[RunMessage]) -> None:
        self.address = address
        self._messages = messages

    def key(self, question: RunMessage) -> str:
        """Not the run's id, because a client that tries again makes up another."""
        return f"ag-ui:{sha256(question.id.encode()).hexdigest()}"

    def handle_id(self, question: RunMessage) -> str:
        if question.id.startswith(STORED):
            return question.id.removeprefix(STORED)
        return handle_for(self.address._agent, self.key(question))

    async def turns(self) -> list[JournalTurn]:
        return await turns_of(self.address._hosting.link, self.address.kind, self.address.id)

    def snapshot(self, turns: list[JournalTurn]) -> list[Json]:
        """A question keeps the id that the front end gave it, and with that its place."""
        given = {self.handle_id(each): each.id for each in self._messages if each.role == "user"}
        messages: list[Json] = []
        for turn in turns:
            turn_id = turn.handle or f"earlier-{len(messages)}"
            converted = list(_messages(turn, turn_id))
            if converted and converted[0]["role"] == "user":
                converted[0]["id"] = given.get(turn_id, STORED + turn_id)
            messages += converted
        return messages


def _messages(turn: JournalTurn, turn_id: str) -> Iterator[Json]:
    steps = 0
    for position, message in enumerate(turn.messages):
        if message.role == "user":
            yield _said(message, f"{STORED}{turn_id}-{position}")
        elif message.role == "assistant":
            steps += 1
            yield from _step(message, step_id(turn_id, steps))
        for result in message.results:
            yield present(
                id=result_id(result.call_id),
                role="tool",
                toolCallId=result.call_id,
                content=result.content,
                metadata=result_metadata(result),
            )


def _said(message: Message, id: str) -> Json:
    """Files are only named, since clients refuse an event of more than a few megabytes."""
    files = [f"[Attached: {p.name or p.media_type}]" for p in message.parts if type(p) is File]
    return {"id": id, "role": "user", "content": "\n".join([message.text, *files])}


def _step(message: Message, id: str) -> Iterator[Json]:
    if reasoning := reasoning_of(message):
        yield {"id": reasoning_id(id), "role": "reasoning", "content": reasoning}
    calls = [
        typed("function", id=c.id, function={"name": c.name, "arguments": to_json(c.arguments)})
        for c in message.calls
    ]
    yield present(id=id, role="assistant", content=message.text or None, toolCalls=calls or None)


# FOLD: One run: a turn's events, until it ends or has a question for its user.

GATHERING = 0.1  # seconds for the other calls of a step to ask too, so that one form has them all


class Run:
    """A response. With no `handle`, it shows the stored thread and then any turn that is open."""

    def __init__(
        self, s: Supervisor, body: RunAgentInput, thread: Thread, handle: Handle[Any] | None
    ) -> None:
        self._s = s
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._decisions = body.decisions()
        self._thread = thread
        self._handle = handle
        self._owns_turn = handle is not None or bool(self._decisions)
        self._screen = Screen(body.messages)
        self._translator: Translator | None = None
        self._sender, self._frames = trio.open_memory_channel[bytes](0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = trio.CancelScope(shield=True)  # since a client that leaves cancels all the rest
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._abort_if_left, receive, watching)
            nursery.start_soon(self._produce)
            try:
                await EventStream(self._frames)(scope, receive, send)
            finally:
                watching.cancel()

    async def _abort_if_left(self, receive: Receive, watching: trio.CancelScope) -> None:
        """To hang up is the protocol's only way to say stop. A shutdown is not that.

        Nor is leaving while an operator is awaited, which may take longer than any tab stays open.
        """
        with watching:
            while (await receive())["type"] != "http.disconnect":
                pass
            is_held = self._translator is not None and self._translator.waits_for_operator
            if self._owns_turn and self._handle is not None and not is_held:
                self._handle.cancel("its client left")

    async def _produce(self) -> None:
        with self._sender:
            await self._flush(typed("RUN_STARTED", protocolVersion=VERSION, **self._ids))
            try:
                handle = self._handle or await self._show_thread()
                last = await self._follow(handle) if handle else self._finished("success")
                if self._screen.is_wrong:
                    await self._flush(self._snapshot(await self._thread.turns()))
            except RetinueError as error:
                last = run_error(error)
            self._owns_turn = False
            await self._flush(last)

    async def _flush(self, *more: Json) -> None:
        events, self._screen.outbox = [*self._screen.outbox, *more], []
        if events:
            await self._sender.send(b"".join(frame(to_json(e).encode()) for e in events))

    def _snapshot(self, turns: list[JournalTurn]) -> Json:
        return typed("MESSAGES_SNAPSHOT", messages=self._thread.snapshot(turns))

    async def _show_thread(self) -> Handle[Any] | None:
        turns = await self._thread.turns()
        # The client keeps its activities unless it is told not to, and a wait may be long over.
        renewed = {"@ag-ui/client": {"authoritativeActivityTypes": [APPROVAL]}}
        await self._flush(snapshot := self._snapshot(turns) | {"metadata": renewed})
        self._screen = Screen(msgspec.convert(snapshot["messages"], list[RunMessage]))
        if turns and turns[-1].handle and turns[-1].status is None:
            self._handle = await self._s.handle(turns[-1].handle)
        return self._handle

    async def _follow(self, handle: Handle[Any]) -> Json:
        """Send the turn's events, and return the one that ends the run."""
        translator = self._translator = Translator(self._screen, handle.id)
        events, taken, deadline = handle.events(), 0, math.inf
        while True:
            # A request may be answered by an event that is here already, so read those first.
            is_behind = taken < len(handle._job.events)
            if not is_behind and trio.current_time() >= deadline:
                deadline = math.inf
                if interrupts := await self._interrupts(translator):
                    return self._finished("interrupt", interrupts)
            with trio.move_on_at(math.inf if is_behind else deadline) as waiting:
                event = await anext(events, None)
            if waiting.cancelled_caught:
                continue
            if event is None:
                return await self._outcome(handle, translator)
            taken += 1
            translator.take(event)
            await self._flush()
            if isinstance(event, ApprovalRequested) and event.request.approver == "user":
                if (decision := self._decisions.get(event.request.id)) is None:
                    deadline = min(deadline, trio.current_time() + GATHERING)
                elif event.request.id in await self._open_to_user():
                    await self._s.decide(event.request.id, decision)

    async def _open_to_user(self) -> set[str]:
        """The ids of the waiting requests that are on record as ones that a user may decide."""
        return {request.id for request in await self._s.approvals() if request.approver == "user"}

    async def _interrupts(self, translator: Translator) -> list[Json]:
        """The user's requests that nobody has decided, here or elsewhere."""
        waiting = {request.id for request, _ in translator.asked.values()} - set(self._decisions)
        if waiting:
            waiting &= await self._open_to_user()
        return translator.interrupt(waiting) if waiting else []

    async def _outcome(self, handle: Handle[Any], translator: Translator) -> Json:
        usage = {"usage": token_usage(handle.usage)}
        if handle.state not in ("queued", "running"):  # or else it is only suspended
            translator.close()
        try:
            result = await handle.result()
        except AbortError as error:
            why = {"message": error.to_dict()["message"]}
            return self._finished("cancelled") | usage | {"metadata": why}
        except RetinueError as error:
            return run_error(error) | usage
        if not isinstance(result, Ok):
            message, code = result.error.message, f"{result.error.kind.upper()}_FAILURE"
            return typed("RUN_ERROR", message=message, code=code, **usage)
        stopped = result.stopped and {"stopped": result.stopped}
        answer = present(result=result.response, metadata=stopped)
        return self._finished("success") | usage | answer

    def _finished(self, outcome: str, interrupts: list[Json] | None = None) -> Json:
        return typed("RUN_FINISHED", outcome=typed(outcome, interrupts=interrupts), **self._ids)


# FOLD: Finds the turn that a run is about, or starts it.


async def ag_ui(call: Call) -> Run:
    """Run a turn by the AG-UI protocol, 1.0. The thread's id is the conversation's."""
    s, kind, body = call.supervisor, call.kind(), await call.body(RunAgentInput)
    thread = Thread(s.address(kind, body.thread_id), body.messages)
    question, handle = body.question(), None
    if question is not None and not question.id.startswith(STORED):
        if body.is_asking():
            handle = await _ask(s, thread, body, question)
        else:
            handle = await _earlier(s, thread.handle_id(question))
    return Run(s, body, thread, handle)


async def _ask(
    s: Supervisor, thread: Thread, body: RunAgentInput, question: RunMessage
) -> Handle[Any]:
    prompt, name = body.prompt(question), readable(thread.address._agent)
    waiting = [request for request in await s.approvals() if name in request.path]
    if waiting and not any(each.id.startswith(thread.handle_id(question)) for each in waiting):
        raise _blocked(waiting)
    with checking("body"):
        handle = thread.address.send(prompt, key=thread.key(question), context=body.turn_context())
    try:
        await handle.accepted()
    except trio.Cancelled:
        handle.cancel("its client left")
        raise
    return handle


def _blocked(waiting: list[ApprovalRequest]) -> RetinueError:
    """A new message would queue behind a request that its user may not have seen."""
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


async def _earlier(s: Supervisor, id: str) -> Handle[Any] | None:
    try:
        return await s.handle(id)
    except RetinueError as error:
        if error.code != "NOT_FOUND":
            raise
    return None


OPERATIONS = [
    Operation(
        "POST",
        "/ag-ui/{kind}",
        ag_ui,
        body=RunAgentInput,
        reply=dict[str, Any],
        media_type=EVENT_STREAM,
        refusals=UNKNOWN_KIND | FULL_INBOX | {409: "The message's id was used with other content."},
    )
]
