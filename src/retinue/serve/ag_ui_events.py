"""AG-UI's objects, and the ids that Retinue gives them.

Ids derive from a turn's, so a message has the same one in every run and in every process.
"""

from typing import Annotated, Any, Literal, TypeAlias

import attrs
import msgspec

from retinue.durable.names import MAX_LENGTH
from retinue.errors import RetinueError
from retinue.messages import events
from retinue.messages.approvals import ApprovalRequest
from retinue.messages.parts import Message, Thinking, ToolCall, ToolResult
from retinue.messages.text import to_json
from retinue.messages.usage import Usage

Json: TypeAlias = dict[str, Any]

VERSION = "1.0"
STORED = "retinue:"  # begins the id of a user's message that came out of the store
APPROVAL = "approval"  # the type of the activity that shows a call waiting for an operator

_ANSWER = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


Id = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_LENGTH)]


class Camel(msgspec.Struct, frozen=True, rename="camel"):
    pass


class RunSource(Camel, frozen=True):
    """Only `data`, whose `value` is base64, can be sent to an agent."""

    type: Literal["data", "url", "file"]
    value: str
    mime_type: str = "application/octet-stream"


class RunPart(Camel, frozen=True):
    """A piece of a message: `text`, or a file with a `source`."""

    type: str
    text: str = ""
    source: RunSource | None = None


class RunCall(Camel, frozen=True):
    """A tool call that the front end has been shown."""

    id: str


class RunMessage(Camel, frozen=True):
    """One message of the front end's copy of the conversation."""

    id: Id
    role: Literal["developer", "system", "assistant", "user", "tool", "activity", "reasoning"]
    content: str | list[RunPart] | dict[str, Any] | None = None
    tool_calls: list[RunCall] | None = None


def typed(type: str, **fields: object) -> Json:
    return present(type=type, **fields)


def present(**fields: object) -> Json:
    """The protocol refuses `null` for a field that is optional."""
    return {name: value for name, value in fields.items() if value is not None}


def step_id(turn_id: str, number: int) -> str:
    return f"{turn_id}-step-{number}"


def reasoning_id(step: str) -> str:
    return f"{step}-reasoning"


def result_id(call_id: str) -> str:
    return f"{call_id}-result"


def reasoning_of(message: Message) -> str:
    return "".join(part.text for part in message.parts if type(part) is Thinking)


def call_of(request: ApprovalRequest) -> str:
    return request.id.removesuffix("-approval")


def interrupt(request: ApprovalRequest, subagent: str | None) -> Json:
    return present(
        id=request.id,
        reason="tool_call",
        message=f"Allow {request.tool}?",
        toolCallId=call_of(request),
        responseSchema=_ANSWER,
        subagentRunId=subagent,
        metadata={"tool": request.tool, "arguments": request.arguments},
    )


def waiting_for_operator(request: ApprovalRequest, waiting: bool) -> Json:
    """The fields of an activity. The id is not the request's, which only operators need."""
    content = {"toolCallId": call_of(request), "tool": request.tool, "waiting": waiting}
    return {"messageId": f"{call_of(request)}-wait", "activityType": APPROVAL, "content": content}


def run_error(error: RetinueError) -> Json:
    return typed("RUN_ERROR", message=error.to_dict()["message"], code=error.code)


def result_metadata(result: ToolResult) -> Json | None:
    return {"isError": True} if result.is_error else None


def token_usage(usage: Usage) -> list[Json]:
    return [
        present(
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


# FOLD: One agent's part of a run: its text, reasoning, calls and results. No I/O.


class Screen:
    """What the front end has already, and the events that are waiting to go to it.

    Every run reads its turn from the start and leaves out what is here, so a repeated or resumed
    run needs no state on the server.
    """

    def __init__(self, messages: list[RunMessage]) -> None:
        self.texts = {m.id: m.content if isinstance(m.content, str) else "" for m in messages}
        self.calls = {call.id for message in messages for call in message.tool_calls or ()}
        self.outbox: list[Json] = []
        self.is_wrong = False  # it shows text that the model's finished step does not begin with

    def has_result(self, call_id: str) -> bool:
        return result_id(call_id) in self.texts


@attrs.frozen
class _Channel:
    """The events that open, extend and close one kind of streamed message."""

    role: str
    span: str | None
    prefix: str


TEXT = _Channel("assistant", None, "TEXT_MESSAGE")
REASONING = _Channel("reasoning", "REASONING", "REASONING_MESSAGE")


class Speaker:
    def __init__(self, screen: Screen, turn_id: str, name: str, *, is_child: bool) -> None:
        self.name = name
        self.subagent = turn_id if is_child else None
        self.unanswered: dict[str, None] = {}
        self.held: dict[str, ApprovalRequest] = {}  # the calls that wait for an operator, by id
        self._screen = screen
        self._turn_id = turn_id
        self._steps = 0
        self._open: _Channel | None = None
        self._streamed: dict[_Channel, list[str]] = {}

    def emit(self, type: str, **fields: object) -> None:
        self._screen.outbox.append(typed(type, subagentRunId=self.subagent, **fields))

    def delta(self, channel: _Channel, text: str) -> None:
        # Deltas are not stored, so these may not continue what an earlier run has shown.
        if not self._screen.texts.get(self._id(channel)):
            self._write(channel, text)

    def step(self, message: Message) -> None:
        for channel, whole in (REASONING, reasoning_of(message)), (TEXT, message.text):
            earlier = self._screen.texts.get(self._id(channel))
            shown = earlier or "".join(self._streamed.get(channel, ()))
            if not whole.startswith(shown):
                self._screen.is_wrong |= channel is TEXT
            elif rest := whole[len(shown) :]:
                self._write(channel, rest)
        self.pause()
        self._steps += 1
        self._streamed.clear()
        for call in message.calls:
            self.call(call)

    def call(self, call: ToolCall) -> None:
        self.unanswered[call.id] = None
        if call.id not in self._screen.calls:
            self._screen.calls.add(call.id)
            step = step_id(self._turn_id, self._steps)
            about = {"toolCallName": call.name, "parentMessageId": step}
            self.emit("TOOL_CALL_START", toolCallId=call.id, **about)
            self.emit("TOOL_CALL_ARGS", toolCallId=call.id, delta=to_json(call.arguments))
            self.emit("TOOL_CALL_END", toolCallId=call.id)

    def progress(self, call_id: str, progress: object) -> None:
        if not self._screen.has_result(call_id):
            self.emit(
                "ACTIVITY_SNAPSHOT",
                messageId=f"{call_id}-progress",
                activityType="tool_progress",
                content={"toolCallId": call_id, "progress": progress},
            )

    def hold(self, request: ApprovalRequest) -> None:
        if not self._screen.has_result(call_id := call_of(request)):
            self.held[call_id] = request
            self.emit("ACTIVITY_SNAPSHOT", **waiting_for_operator(request, True))

    def release(self, call_id: str) -> None:
        if request := self.held.pop(call_id, None):
            self.emit("ACTIVITY_SNAPSHOT", **waiting_for_operator(request, False))

    def result(self, result: ToolResult) -> None:
        self.release(result.call_id)
        self.unanswered.pop(result.call_id, None)
        if not self._screen.has_result(result.call_id):
            self.emit(
                "TOOL_CALL_RESULT",
                messageId=result_id(result.call_id),
                toolCallId=result.call_id,
                content=result.content,
                metadata=result_metadata(result),
            )

    def pause(self) -> None:
        """Close the message that is streaming, if any."""
        channel, self._open = self._open, None
        if channel is not None:
            self.emit(f"{channel.prefix}_END", messageId=self._id(channel))
            if channel.span:
                self.emit(f"{channel.span}_END", messageId=self._id(channel))

    def end(self) -> None:
        """A call that never started has no event of its own, yet needs a result (G3)."""
        self.pause()
        for call_id in list(self.unanswered):
            self.result(ToolResult(call_id, "", "The turn ended before this call did.", True))

    def _id(self, channel: _Channel) -> str:
        step = step_id(self._turn_id, self._steps + 1)
        return step if channel is TEXT else reasoning_id(step)

    def _write(self, channel: _Channel, text: str) -> None:
        id = self._id(channel)
        if self._open is not channel:
            self.pause()
            self._open = channel
            if channel.span:
                self.emit(f"{channel.span}_START", messageId=id)
            name = self.name if channel is TEXT else None
            self.emit(f"{channel.prefix}_START", messageId=id, role=channel.role, name=name)
        self._streamed.setdefault(channel, []).append(text)
        self.emit(f"{channel.prefix}_CONTENT", messageId=id, delta=text)


# FOLD: From a turn's events to AG-UI's. No I/O.


class Translator:
    def __init__(self, screen: Screen, turn_id: str) -> None:
        self._screen = screen
        self._turn_id = turn_id
        self._speakers: dict[tuple[tuple[str, ...], str | None], Speaker] = {}
        self._callers: dict[str, Speaker] = {}  # by the id of a call that has started
        self.asked: dict[str, tuple[ApprovalRequest, Speaker]] = {}  # of the user, by the call's id

    @property
    def waits_for_operator(self) -> bool:
        return any(speaker.held for speaker in self._speakers.values())

    def take(self, event: events.Event) -> None:
        if isinstance(event, events.TurnStarted):
            self._begin(event)
        if (speaker := self._speakers.get((event.path, event.parent_call_id))) is None:
            return
        match event:
            case events.TextDelta(text=text):
                speaker.delta(TEXT, text)
            case events.ThinkingDelta(text=text):
                speaker.delta(REASONING, text)
            case events.StepCompleted(message=message):
                speaker.step(message)
            case events.ApprovalRequested(request=request):
                call = ToolCall(call_of(request), request.tool, request.arguments)
                speaker.call(call)  # no step has announced the item of a batch
                if request.approver == "user":
                    self.asked[call.id] = request, speaker
                else:
                    speaker.hold(request)
            case events.ToolStarted(call=call):
                self.asked.pop(call.id, None)
                self._callers[call.id] = speaker
                speaker.release(call.id)
                speaker.call(call)
            case events.ToolProgress(call_id=call_id, progress=progress):
                speaker.progress(call_id, progress)
            case events.ToolFinished(result=result):
                speaker.result(result)
            case events.HandedOff(to=name):
                speaker.name = name
            case events.TurnEnded(status=status):
                self._end(self._speakers.pop((event.path, event.parent_call_id)), status)

    def interrupt(self, waiting: set[str]) -> list[Json]:
        """Leave off for the requests with these ids, and return them as interrupts."""
        asked = [(r, speaker) for r, speaker in self.asked.values() if r.id in waiting]
        own: dict[Speaker, list[str]] = {}
        for request, speaker in asked:
            own.setdefault(speaker, []).append(request.id)
        for speaker in reversed(self._speakers.values()):
            speaker.pause()
            if speaker.subagent:
                outcome = typed("suspended", interruptIds=own.get(speaker))
                speaker.emit("SUBAGENT_FINISHED", outcome=outcome)
        return [interrupt(request, speaker.subagent) for request, speaker in asked]

    def close(self) -> None:
        """The turn is over, though not every agent may have been able to say so."""
        for speaker in reversed(self._speakers.values()):
            self._end(speaker, "aborted")

    def _begin(self, event: events.TurnStarted) -> None:
        call_id, is_child = event.parent_call_id or "", event.turn_id != self._turn_id
        caller = self._callers.get(call_id)
        if is_child and (caller is None or self._screen.has_result(call_id)):
            return  # an earlier run has shown all of it
        name = event.path[-1].partition("/")[0].partition("#")[0]
        speaker = Speaker(self._screen, event.turn_id, name, is_child=is_child)
        self._speakers[event.path, event.parent_call_id] = speaker
        if caller is not None:
            above = {"parentToolCallId": call_id, "parentSubagentRunId": caller.subagent}
            speaker.emit("SUBAGENT_STARTED", name=name, **above)

    def _end(self, speaker: Speaker, status: str) -> None:
        for call_id in speaker.unanswered:
            self.asked.pop(call_id, None)
        speaker.end()
        if speaker.subagent and status == "done":
            speaker.emit("SUBAGENT_FINISHED")
        elif speaker.subagent:
            what = "failed" if status == "failed" else "was aborted"
            speaker.emit("SUBAGENT_ERROR", message=f"{speaker.name} {what}.", code=status.upper())
