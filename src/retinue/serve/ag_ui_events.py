"""From a turn's events to AG-UI's, and from a stored conversation to AG-UI's messages. No I/O.

The id of each message derives from its turn's, so it is the same in every run and in every
process. A run therefore translates its turn from the start, and leaves out whatever the front end
says that it has. That is why a repeated or resumed run needs no state on the server.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from retinue.durable.transcripts import JournalTurn
from retinue.messages import events
from retinue.messages.parts import File, Message, Thinking, ToolCall, ToolResult
from retinue.messages.text import to_json
from retinue.messages.tools import ApprovalRequest
from retinue.messages.usage import Usage

Json: TypeAlias = dict[str, Any]

STORED_PREFIX = "retinue:"  # This begins the id of a user's message that came out of the store.
APPROVAL_ACTIVITY = "approval"  # An activity of this type shows a call waiting for an operator.

_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


def json_object(**fields: object) -> Json:
    """The fields that are not `None`. The protocol refuses `null` for one that is optional."""
    return {name: value for name, value in fields.items() if value is not None}


@attrs.define
class FrontEnd:
    """What the front end had when the run began, and the events that wait to be sent to it."""

    texts: dict[str, str]
    """The text of each of its messages, by id."""
    call_ids: set[str]
    outbox: list[Json] = attrs.field(factory=list)
    needs_snapshot: bool = False
    """Whether it shows text that the model's finished step does not begin with."""

    def has_result(self, call_id: str) -> bool:
        return _result_id(call_id) in self.texts


class Translator:
    """Puts the events for a turn, and for the turns of its subagents, in a front end's outbox."""

    def __init__(self, front_end: FrontEnd, turn_id: str) -> None:
        self._front_end = front_end
        self._turn_id = turn_id
        # The open turns go by their path and parent call, and the other two by a call's id.
        self._turns: dict[tuple[tuple[str, ...], str | None], _Turn] = {}
        self._callers: dict[str, _Turn] = {}
        self._user_approvals: dict[str, tuple[ApprovalRequest, _Turn]] = {}

    @property
    def waits_for_operator(self) -> bool:
        return any(turn.operator_approvals for turn in self._turns.values())

    @property
    def user_approval_ids(self) -> set[str]:
        """The requests to the user whose calls have not started, in turns that are still open."""
        return {request.id for request, _ in self._user_approvals.values()}

    def translate(self, event: events.Event) -> None:
        if isinstance(event, events.TurnStarted):
            self._begin(event)
        if (turn := self._turns.get((event.path, event.parent_call_id))) is None:
            return
        match event:
            case events.TextDelta(text=text):
                turn.delta(_TEXT, text)
            case events.ThinkingDelta(text=text):
                turn.delta(_REASONING, text)
            case events.StepCompleted(message=message):
                turn.step(message)
            case events.ApprovalRequested(request=request):
                call = ToolCall(_call_id(request), request.tool, request.arguments)
                turn.call(call)  # No step has announced it if it is an item of a batch.
                if request.approver == "user":
                    self._user_approvals[call.id] = request, turn
                else:
                    turn.begin_wait(request)
            case events.ToolStarted(call=call):
                self._user_approvals.pop(call.id, None)
                self._callers[call.id] = turn
                turn.end_wait(call.id)
                turn.call(call)
            case events.ToolProgress(call_id=call_id, progress=progress):
                turn.progress(call_id, progress)
            case events.ToolFinished(result=result):
                turn.result(result)
            case events.HandedOff(to=name):
                turn.name = name
            case events.TurnEnded(status=status):
                self._end(self._turns.pop((event.path, event.parent_call_id)), status)

    def interrupt(self, request_ids: set[str]) -> list[Json]:
        """Close all that is open so that the run can end, and give these requests as interrupts."""
        asked = [(r, turn) for r, turn in self._user_approvals.values() if r.id in request_ids]
        ids_by_turn: dict[_Turn, list[str]] = {}
        for request, turn in asked:
            ids_by_turn.setdefault(turn, []).append(request.id)
        for turn in reversed(self._turns.values()):
            turn.close_message()
            if turn.subagent_run_id:
                outcome = json_object(type="suspended", interruptIds=ids_by_turn.get(turn))
                turn.emit("SUBAGENT_FINISHED", outcome=outcome)
        return [
            json_object(
                id=request.id,
                reason="tool_call",
                message=f"Allow {request.tool}?",
                toolCallId=_call_id(request),
                responseSchema=_APPROVAL_SCHEMA,
                subagentRunId=turn.subagent_run_id,
                metadata={"tool": request.tool, "arguments": request.arguments},
            )
            for request, turn in asked
        ]

    def close(self) -> None:
        """End the turns that are still open. Not every agent can say so when it is aborted."""
        for turn in reversed(self._turns.values()):
            self._end(turn, "aborted")

    def _begin(self, event: events.TurnStarted) -> None:
        call_id, is_child = event.parent_call_id or "", event.turn_id != self._turn_id
        caller = self._callers.get(call_id)
        if is_child and (caller is None or self._front_end.has_result(call_id)):
            return  # An earlier run has shown all of this subagent's turn.
        name = event.path[-1].partition("/")[0].partition("#")[0]
        turn = _Turn(self._front_end, event.turn_id, name, is_child=is_child)
        self._turns[event.path, event.parent_call_id] = turn
        if caller is not None:
            parent = {"parentToolCallId": call_id, "parentSubagentRunId": caller.subagent_run_id}
            turn.emit("SUBAGENT_STARTED", name=name, **parent)

    def _end(self, turn: "_Turn", status: str) -> None:
        turn.close_message()
        # A call that never started has no event of its own, and still needs a result (G3).
        for call_id in list(turn.unanswered):
            self._user_approvals.pop(call_id, None)
            turn.result(ToolResult(call_id, "", "The turn ended before this call did.", True))
        if turn.subagent_run_id and status == "done":
            turn.emit("SUBAGENT_FINISHED")
        elif turn.subagent_run_id:
            what = "failed" if status == "failed" else "was aborted"
            turn.emit("SUBAGENT_ERROR", message=f"{turn.name} {what}.", code=status.upper())


@attrs.frozen
class _Channel:
    """One kind of streamed message. Its events' types begin with `prefix`, inside any `span`."""

    role: str
    prefix: str
    span: str | None = None


_TEXT = _Channel("assistant", "TEXT_MESSAGE")
_REASONING = _Channel("reasoning", "REASONING_MESSAGE", span="REASONING")


class _Turn:
    """One agent's turn as the front end sees it: its text, reasoning, calls and results."""

    def __init__(self, front_end: FrontEnd, turn_id: str, name: str, *, is_child: bool) -> None:
        self.name = name
        self.subagent_run_id = turn_id if is_child else None
        # Both of these go by a call's id. The first is a set that keeps its order.
        self.unanswered: dict[str, None] = {}
        self.operator_approvals: dict[str, ApprovalRequest] = {}
        self._front_end = front_end
        self._turn_id = turn_id
        self._steps = 0
        self._open: _Channel | None = None
        self._streamed: dict[_Channel, list[str]] = {}

    def emit(self, type: str, **fields: object) -> None:
        event = json_object(type=type, subagentRunId=self.subagent_run_id, **fields)
        self._front_end.outbox.append(event)

    def delta(self, channel: _Channel, text: str) -> None:
        # Deltas are not stored, so these may not continue what an earlier run has shown.
        if not self._front_end.texts.get(self._message_id(channel)):
            self._write(channel, text)

    def step(self, message: Message) -> None:
        """Send what the front end lacks of a finished step, and then the step's calls."""
        for channel, whole in (_REASONING, _reasoning(message)), (_TEXT, message.text):
            earlier = self._front_end.texts.get(self._message_id(channel))
            shown = earlier or "".join(self._streamed.get(channel, ()))
            if not whole.startswith(shown):
                self._front_end.needs_snapshot |= channel is _TEXT
            elif rest := whole[len(shown) :]:
                self._write(channel, rest)
        self.close_message()
        self._steps += 1
        self._streamed.clear()
        for call in message.calls:
            self.call(call)

    def call(self, call: ToolCall) -> None:
        self.unanswered[call.id] = None
        if call.id not in self._front_end.call_ids:
            self._front_end.call_ids.add(call.id)
            step = _step_id(self._turn_id, self._steps)
            about = {"toolCallName": call.name, "parentMessageId": step}
            self.emit("TOOL_CALL_START", toolCallId=call.id, **about)
            self.emit("TOOL_CALL_ARGS", toolCallId=call.id, delta=to_json(call.arguments))
            self.emit("TOOL_CALL_END", toolCallId=call.id)

    def progress(self, call_id: str, progress: object) -> None:
        if not self._front_end.has_result(call_id):
            self.emit(
                "ACTIVITY_SNAPSHOT",
                messageId=f"{call_id}-progress",
                activityType="tool_progress",
                content={"toolCallId": call_id, "progress": progress},
            )

    def begin_wait(self, request: ApprovalRequest) -> None:
        """Show that a call waits for an operator."""
        if not self._front_end.has_result(call_id := _call_id(request)):
            self.operator_approvals[call_id] = request
            self._show_wait(call_id, request.tool, waiting=True)

    def end_wait(self, call_id: str) -> None:
        if request := self.operator_approvals.pop(call_id, None):
            self._show_wait(call_id, request.tool, waiting=False)

    def result(self, result: ToolResult) -> None:
        self.end_wait(result.call_id)
        self.unanswered.pop(result.call_id, None)
        if not self._front_end.has_result(result.call_id):
            id = _result_id(result.call_id)
            self.emit("TOOL_CALL_RESULT", messageId=id, **_result_fields(result))

    def close_message(self) -> None:
        """End the message that is streaming, if there is one."""
        channel, self._open = self._open, None
        if channel is not None:
            self.emit(f"{channel.prefix}_END", messageId=self._message_id(channel))
            if channel.span:
                self.emit(f"{channel.span}_END", messageId=self._message_id(channel))

    def _write(self, channel: _Channel, text: str) -> None:
        id = self._message_id(channel)
        if self._open is not channel:
            self.close_message()
            self._open = channel
            if channel.span:
                self.emit(f"{channel.span}_START", messageId=id)
            name = self.name if channel is _TEXT else None
            self.emit(f"{channel.prefix}_START", messageId=id, role=channel.role, name=name)
        self._streamed.setdefault(channel, []).append(text)
        self.emit(f"{channel.prefix}_CONTENT", messageId=id, delta=text)

    def _show_wait(self, call_id: str, tool: str, *, waiting: bool) -> None:
        # The request's id is left out, since only operators need it.
        self.emit(
            "ACTIVITY_SNAPSHOT",
            messageId=f"{call_id}-wait",
            activityType=APPROVAL_ACTIVITY,
            content={"toolCallId": call_id, "tool": tool, "waiting": waiting},
        )

    def _message_id(self, channel: _Channel) -> str:
        step = _step_id(self._turn_id, self._steps + 1)
        return step if channel is _TEXT else _reasoning_id(step)


def stored_messages(turns: list[JournalTurn], question_ids: Mapping[str, str]) -> list[Json]:
    """A conversation, as the messages of a snapshot.

    `question_ids` has the front end's id for the message that began a turn, by the turn's id. The
    message keeps that id, and so keeps its place on the screen.
    """
    messages: list[Json] = []
    for turn in turns:
        turn_id = turn.handle or f"earlier-{len(messages)}"
        converted = list(_messages_of(turn, turn_id))
        if converted and converted[0]["role"] == "user":
            converted[0]["id"] = question_ids.get(turn_id, STORED_PREFIX + turn_id)
        messages += converted
    return messages


def _messages_of(turn: JournalTurn, turn_id: str) -> Iterator[Json]:
    steps = 0
    for position, message in enumerate(turn.messages):
        if message.role == "user":
            yield _user_message(message, f"{STORED_PREFIX}{turn_id}-{position}")
        elif message.role == "assistant":
            steps += 1
            yield from _step_messages(message, _step_id(turn_id, steps))
        for result in message.results:
            yield json_object(id=_result_id(result.call_id), role="tool", **_result_fields(result))


def _user_message(message: Message, id: str) -> Json:
    # Files are only named, since clients refuse an event of more than a few megabytes.
    files = [f"[Attached: {p.name or p.media_type}]" for p in message.parts if type(p) is File]
    return {"id": id, "role": "user", "content": "\n".join([message.text, *files])}


def _step_messages(message: Message, id: str) -> Iterator[Json]:
    if reasoning := _reasoning(message):
        yield {"id": _reasoning_id(id), "role": "reasoning", "content": reasoning}
    calls = [
        {
            "type": "function",
            "id": call.id,
            "function": {"name": call.name, "arguments": to_json(call.arguments)},
        }
        for call in message.calls
    ]
    yield json_object(
        id=id, role="assistant", content=message.text or None, toolCalls=calls or None
    )


def token_usage(usage: Usage) -> list[Json]:
    return [
        json_object(
            model=model or None,
            inputTokens=each.input_tokens,
            outputTokens=each.output_tokens,
            totalTokens=each.total_tokens,
            reasoningTokens=each.reasoning_tokens,
            cachedInputTokens=each.cache_read_tokens,
            cacheWriteInputTokens=each.cache_write_tokens,
        )
        for model, each in (usage.by_model or {"": usage}).items()
    ]


def _result_fields(result: ToolResult) -> Json:
    metadata = {"isError": True} if result.is_error else None
    return {"toolCallId": result.call_id, "content": result.content, "metadata": metadata}


def _reasoning(message: Message) -> str:
    return "".join(part.text for part in message.parts if type(part) is Thinking)


def _step_id(turn_id: str, number: int) -> str:
    return f"{turn_id}-step-{number}"


def _reasoning_id(step_id: str) -> str:
    return f"{step_id}-reasoning"


def _result_id(call_id: str) -> str:
    return f"{call_id}-result"


def _call_id(request: ApprovalRequest) -> str:
    return request.id.removesuffix("-approval")
