"""A turn while it runs: what it inherits, how it commits records, and how it is closed."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from retinue.actors.job import Job
from retinue.agents import records
from retinue.agents.sends import Send
from retinue.messages.events import ToolFinished, TurnEnded, TurnStarted
from retinue.messages.parts import Message, ToolResult
from retinue.messages.turn import Turn, TurnStatus
from retinue.tools.context import TurnContext

if TYPE_CHECKING:
    from retinue.agents.base import BaseAgent

_NO_CONTEXT: Mapping[str, Any] = MappingProxyType({})


class ActiveTurn:
    """The `work` of an agent's job. Nothing here is needed to resume: that is in `progress`."""

    __slots__ = (
        "agent", "context", "depth_left", "job", "partial", "progress", "send", "stopping",
        "summary",
    )  # fmt: skip

    summary: Turn

    def __init__(self, agent: BaseAgent, job: Job, send: Send) -> None:
        self.agent = agent
        self.job = job
        self.send = send
        self.stopping = False
        self.partial: Message | None = None
        self.depth_left: int = agent._limits.max_depth
        deps, context = agent._deps, _NO_CONTEXT
        if parent := nearest_turn(job.parent):
            self.depth_left = min(self.depth_left, parent.depth_left - 1)
            deps = parent.context.deps if deps is None else deps
            context = parent.context.context
        if send.context:
            context = MappingProxyType({**context, **send.context})
        self.context: TurnContext = TurnContext(job, deps, context)

    def commit(self, record: records.Record) -> None:
        self.agent._conversation.apply(record)

    def begin(self) -> None:
        job = self.job
        self.commit(records.Began(job.id, self.send.message))
        self.progress = self.agent._conversation.progress
        job.emit(TurnStarted(job.path, job.call_id, job.id))

    def answer(self, result: ToolResult) -> None:
        announced = result.call_id in self.progress.running
        self.commit(records.CallAnswered(result))
        if announced:
            self.job.emit(ToolFinished(self.job.path, self.job.call_id, result))

    def close(self, status: TurnStatus) -> Turn:
        """End the turn with a valid history, wherever it was (G3)."""
        job, progress = self.job, self.progress
        why = "The turn was aborted" if status == "aborted" else "The turn failed"
        for call in list(progress.waiting.values()):
            when = "while this call ran" if call.id in progress.running else "before this call ran"
            self.answer(ToolResult(call.id, call.name, f"{why} {when}.", True))
        self.commit(records.Settled(status))
        self.summary = Turn(job.id, status, tuple(progress.added))
        job.emit(TurnEnded(job.path, job.call_id, job.id, status, job.usage))
        return self.summary


def nearest_turn(job: Job | None) -> ActiveTurn | None:
    """The turn that `job` is, or works for. Plain actors in between are passed over."""
    while job is not None and not isinstance(job.work, ActiveTurn):
        job = job.parent
    return job.work if job else None
