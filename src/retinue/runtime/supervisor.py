"""The public face of the supervision tree."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint,
    checkpoint_if_cancelled,
    enable_ki_protection,
)

from retinue.actors.actor import Actor
from retinue.actors.branch import Branch
from retinue.actors.cell import DEFAULT_CAPACITY
from retinue.actors.node import TreeNode
from retinue.actors.restart import Restart, Strategy
from retinue.actors.root import Root
from retinue.agents.approvals import Approvals
from retinue.agents.budgets import Budget, checked_budget, meters_for
from retinue.agents.overrides import Overrides
from retinue.checks import check_type, invalid
from retinue.messages.approvals import ApprovalRequest, Decision, Deny
from retinue.messages.events import Event

A = TypeVar("A", bound=Actor[Any, Any])

_DEFAULT_RESTART = Restart()


class Group:
    """A part of a supervision tree, with its own strategy. `Supervisor.group` makes one."""

    def __init__(self, branch: Branch) -> None:
        self._branch = branch

    def spawn(
        self, actor: A, *, restart: Restart | None = None, capacity: int = DEFAULT_CAPACITY
    ) -> A:
        """Start an actor and return it, ready for `send`."""
        check_type("What spawn() starts", actor, Actor)
        self._branch.spawn(actor, restart, capacity)
        return actor

    def group(
        self,
        name: str,
        *,
        strategy: Strategy = "one_for_one",
        restart: Restart | None = None,
        budget: Budget | None = None,
    ) -> "Group":
        """Add a child supervisor. Its children follow `restart`, by default the same as here."""
        meters = meters_for(checked_budget(budget))
        branch = self._branch.group(name, strategy, restart)
        branch.tallies += meters
        return Group(branch)

    async def remove(self, actor: "Actor[Any, Any] | Group") -> None:
        """Abort the handles of an actor or group, stop it and forget it."""
        await checkpoint_if_cancelled()
        if not isinstance(actor, Group):
            check_type("What remove() stops", actor, Actor)
        child = actor._branch if isinstance(actor, Group) else actor._cell
        if child is None or child.branch is None or child.root is not self._branch.root:
            raise invalid(f"{actor!r} was not spawned by this supervisor, so it cannot remove it.")
        await child.branch.remove(child)
        await cancel_shielded_checkpoint()

    def tree(self) -> TreeNode:
        """The state of everything below, at this moment."""
        return self._branch.node()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._branch.name!r}>"


class Supervisor(Group):
    """Runs actors for the length of an `async with`, and restarts those that crash.

    Leaving normally waits until every mailbox is idle, or for `drain_timeout` seconds. Leaving by
    an exception or a cancel aborts every handle. `on_event` sees each event in the tree.
    `budget` bounds all the work beneath, for the supervisor's lifetime.
    """

    def __init__(
        self,
        *,
        strategy: Strategy = "one_for_one",
        restart: Restart = _DEFAULT_RESTART,
        on_event: Callable[[Event], object] | None = None,
        drain_timeout: float | None = None,
        budget: Budget | None = None,
    ) -> None:
        self._root = Root(strategy, restart, on_event, drain_timeout)
        self._root.top.tallies = meters_for(checked_budget(budget))
        super().__init__(self._root.top)

    async def approvals(self) -> list[ApprovalRequest]:
        """The deferred requests that wait for a decision, oldest first."""
        await checkpoint()
        return self._root.service(Approvals).requests()

    async def decide(self, id: str, decision: Decision) -> bool:
        """Answer a request with `True`, `False` or `Deny(reason)`. `False` if it is not waiting."""
        if not isinstance(decision, bool | Deny):
            raise invalid(f"A decision is True, False or Deny(reason), not {decision!r}.")
        await checkpoint()
        return self._root.service(Approvals).decide(id, decision)

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        running = self._root.running()
        await running.__aenter__()
        self._running = running
        self._root.service(Overrides)  # made now, to see the `override` that we were opened in
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self._root.nursery.start_soon(self._root.service(Approvals).abort_stalled, self._root)
        await self._running.__aexit__(kind, error, traceback)
