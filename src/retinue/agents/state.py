"""An agent's state: what its records add up to."""

from collections.abc import Hashable
from typing import Any

import attrs

from retinue.agents import records
from retinue.messages.history import Snapshot
from retinue.messages.parts import Message, ToolCall, ToolResult


@attrs.define
class Progress:
    """How far the current turn has come."""

    added: list[Message] = attrs.Factory(list)
    steps: int = 0
    repairs: int = 0
    step: records.Stepped | None = None
    """The latest step."""
    answered: bool = False
    """Whether that step is the model's answer, with nothing after it."""
    waiting: dict[str, ToolCall] = attrs.Factory(dict)
    """Its calls that have no result yet."""
    started: set[str] = attrs.Factory(set)
    results: dict[str, ToolResult] = attrs.Factory(dict)


class Conversation:
    """A step joins `messages` only together with all of its results, so they are always valid."""

    __slots__ = ("_digests", "messages", "progress")

    progress: Progress

    def __init__(self, messages: tuple[Message, ...]) -> None:
        self._replace(messages)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.messages, self._digests)

    def apply(self, record: records.Record) -> None:
        match record:
            case records.CallStarted():
                self.progress.started.add(record.call_id)
            case records.CallAnswered():
                self._answer(record.result)
            case records.Stepped():
                self._step(record)
            case records.Began():
                self.progress = Progress()
                self._add(record.message)
            case records.Settled():
                del self.progress
            case records.Prompted():
                self.progress.repairs += 1
                self.progress.answered = False
                self._add(record.message)
            case records.Reset():
                self._replace(record.messages)

    def _step(self, step: records.Stepped) -> None:
        progress = self.progress
        progress.steps += 1
        progress.step = step
        progress.waiting = {call.id: call for call in step.message.calls}
        if not progress.waiting:
            progress.answered = step.finish != "pause"
            self._add(step.message)

    def _answer(self, result: ToolResult) -> None:
        progress = self.progress
        del progress.waiting[result.call_id]
        progress.started.discard(result.call_id)
        progress.results[result.call_id] = result
        if not progress.waiting:
            assert progress.step is not None
            message = progress.step.message
            self._add(message)
            self._add(Message("tool", tuple([progress.results.pop(c.id) for c in message.calls])))

    def _add(self, message: Message) -> None:
        self.messages.append(message)
        self.progress.added.append(message)

    def _replace(self, messages: tuple[Message, ...]) -> None:
        # A new list, because snapshots share the old one.
        self.messages = list(messages)
        self._digests: dict[Hashable, Any] = {}
