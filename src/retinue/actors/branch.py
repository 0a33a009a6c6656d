"""A branch is a supervisor or group: it holds children, and decides what a crash means."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, get_args

import trio
from trio.lowlevel import enable_ki_protection

from retinue.actors.cell import Cell
from retinue.actors.hold import Hold
from retinue.actors.node import NodeState, TreeNode, check_name
from retinue.actors.restart import Restart, Strategy
from retinue.checks import check_choice, check_count, check_type, invalid
from retinue.errors import NotRunningError, RestartLimitError

if TYPE_CHECKING:
    from retinue.actors.actor import Actor
    from retinue.actors.root import Root

_MAX_DOUBLINGS = 32


class Branch:
    def __init__(
        self, name: str, root: Root, branch: Branch | None, strategy: Strategy, restart: Restart
    ) -> None:
        check_choice("strategy", strategy, get_args(Strategy))
        check_type("restart", restart, Restart)
        self.name = name
        self.root = root
        self.branch = branch
        self.strategy = strategy
        self.restart = restart
        self.restarts = 0
        self.tallies: tuple[Any, ...] = branch.tallies if branch else ()  # budgets, to agents
        self.closed: str | None = None
        self._children: dict[Cell | Branch, Restart] = {}
        self._crashes: dict[Cell | Branch, deque[float]] = {}

    @enable_ki_protection
    def spawn(self, actor: Actor[Any, Any], restart: Restart | None, capacity: int) -> None:
        check_count("capacity", capacity)
        if restart is not None:
            check_type("restart", restart, Restart)
        actor._prepare(self.root)
        self._check_room(actor.name)
        cell = Cell(actor, self.root, branch=self, capacity=capacity)
        self._adopt(cell, restart or self.restart)
        cell.start()

    def group(self, name: str, strategy: Strategy, restart: Restart | None) -> Branch:
        check_name(name)
        self._check_room(name)
        child = Branch(
            name, self.root, self, strategy, self.restart if restart is None else restart
        )
        self._adopt(child, self.restart)
        return child

    def _check_room(self, name: str) -> None:
        self.root.check_thread()
        if not self.root.open:
            raise NotRunningError("The supervisor is not open. Use it inside its `async with`.")
        if self.closed is not None:
            raise NotRunningError(f"The group {self.name!r} is no longer running: {self.closed}.")
        if name in self.root.names:
            raise invalid(f"This supervisor already has a child named {name!r}. Choose another.")

    def _adopt(self, child: Cell | Branch, restart: Restart) -> None:
        self._children[child] = restart
        self.root.names.add(child.name)

    @enable_ki_protection
    async def remove(self, child: Cell | Branch) -> None:
        child.close("it was removed")
        try:
            for cell in reversed(child.cells()):
                if not cell.gone:
                    await cell.leave()
        finally:
            self.drop(child)

    def drop(self, child: Cell | Branch) -> None:
        """Forget a closed child, without waiting for it to leave."""
        for cell in child.cells():
            if not cell.gone:
                cell.dismiss()
                self.root.departing[cell] = None
        self._forget(child)

    def _forget(self, child: Cell | Branch) -> None:
        if self._children.pop(child, None) is not None:
            self._crashes.pop(child, None)
            self.root.names.remove(child.name)
            if isinstance(child, Branch):
                for grandchild in list(child._children):
                    child._forget(grandchild)

    def close(self, reason: str) -> None:
        self.closed = self.closed or reason
        for child in list(self._children):
            child.close(reason)

    def child_crashed(self, child: Cell | Branch, error: Exception, *, started: bool) -> None:
        """Restart the child, with the siblings that the strategy ties to it, or give up."""
        policy, now = self._children[child], trio.current_time()
        crashes = self._crashes.setdefault(child, deque())
        # Failed starts count however far apart, or a long backoff would retry them for ever.
        while started and crashes and crashes[0] <= now - policy.within:
            crashes.popleft()
        crashes.append(now)
        if len(crashes) > policy.max_restarts:
            self._give_up(child, policy, error, started)
            return
        cells = [cell for tied in self._tied_to(child) for cell in tied.begin_restart()]
        hold = Hold(cells, f"it was restarted because {child.name!r} crashed")
        delay = policy.backoff * 2 ** min(len(crashes) - 1, _MAX_DOUBLINGS)
        self.root.nursery.start_soon(hold.restart, delay)

    def _tied_to(self, child: Cell | Branch) -> list[Cell | Branch]:
        if self.strategy == "one_for_one":
            return [child]
        siblings = list(self._children)
        return siblings if self.strategy == "one_for_all" else siblings[siblings.index(child) :]

    def _give_up(
        self, child: Cell | Branch, policy: Restart, error: Exception, started: bool
    ) -> None:
        reason = (
            f"{child.name!r} crashed past its limit of {policy.max_restarts} restarts "
            f"in {policy.within:g} seconds"
        )
        if policy.then == "escalate" and self.branch is not None:
            for cell in child.cells():
                cell.clear(reason)
            self.branch.child_crashed(self, error, started=started)
            return
        child.close(reason)
        if policy.then == "stop":
            for cell in child.cells():
                cell.dismiss()
        else:
            self.root.fail(
                RestartLimitError(f"{reason}. The cause is the last crash.", cause=error)
            )

    def begin_restart(self) -> list[Cell]:
        """Count a restart of the whole group, and return its cells. They get a clean record."""
        if self.closed is None:
            self.restarts += 1
        self._crashes.clear()
        return [cell for child in self._children for cell in child.begin_restart()]

    def cells(self) -> list[Cell]:
        return [cell for child in self._children for cell in child.cells()]

    def node(self) -> TreeNode:
        children = tuple(child.node() for child in self._children)
        queued = sum(child.queued for child in children)
        state: NodeState = "running" if self.closed is None else "stopped"
        return TreeNode(self.name, state, queued, self.restarts, children)
