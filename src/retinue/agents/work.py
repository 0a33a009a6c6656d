"""What an agent's job inherits from the jobs above it, with no forwarding code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from retinue.actors.job import Job
from retinue.agents.budgets import Meters
from retinue.agents.records import Record
from retinue.tools.context import TurnContext

if TYPE_CHECKING:
    from retinue.agents.base import BaseAgent


class Work:
    """The `work` of an agent's job: a turn, or a compaction between turns."""

    __slots__ = (
        "agent", "approving", "context", "conversation", "deps", "depth_left", "job", "meters",
    )  # fmt: skip

    def __init__(
        self, agent: BaseAgent, job: Job, context: dict[str, Any] | None, meters: Meters
    ) -> None:
        self.agent = agent
        self.job = job
        self.conversation = agent._conversation
        self.depth_left: int = agent._limits.max_depth
        self.approving: Job | None = job if agent._hooks.approve else None
        """The nearest job whose agent has an approver."""
        deps = agent._deps
        inherited: dict[str, Any] = {}

        # Plain actors in between pass everything on, and add their groups' budgets.
        link: Job | None = job
        while link is not None and not isinstance(link.work, Work):
            if link.cell.branch is not None:
                meters += link.cell.branch.tallies
            link = link.parent
        if link is not None:
            parent: Work = link.work
            self.depth_left = min(self.depth_left, parent.depth_left - agent._depth_cost)
            self.approving = self.approving or parent.approving
            deps = parent.context.deps if deps is None else deps
            inherited = parent.context.context
            meters += parent.meters

        self.meters: Meters = tuple(dict.fromkeys(meters)) if meters else ()
        self.deps: Any = deps
        self.context: TurnContext = TurnContext(job, deps, {**inherited, **(context or {})})
        job.tallies = self.meters

    def commit(self, record: Record) -> None:
        self.conversation.apply(record)


def nearest_work(job: Job) -> Work | None:
    return next((link.work for link in job.lineage() if isinstance(link.work, Work)), None)
