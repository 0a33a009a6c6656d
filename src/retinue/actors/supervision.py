"""The supervision tree: what a crash means, and how a supervisor shuts down.

A `Branch` is a supervisor or a group. When a child crashes, the branch holds that child and the
siblings that its strategy ties to it, stops them last first, and starts them again in order. Past
the child's `Restart` limit it stops the child, or passes the crash up.

A `Tree` is the top. Its actors run in a shielded nursery, so a cancel from outside never reaches
them directly. The tree sees it, aborts their jobs and stops them in order.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterator
from contextlib import asynccontextmanager, contextmanager
from threading import get_ident
from typing import Any, Literal, TypeAlias, cast, get_args

import attrs
import msgspec
import trio
from trio.lowlevel import Task, checkpoint, enable_ki_protection

from retinue.actors.actor import Actor, check_name, new_cell, prepare
from retinue.actors.mailbox import Cell, Job, State, Tally, current_cell
from retinue.actors.root import Root
from retinue.actors.tasks import start_task
from retinue.actors.waits import Hold, Wait
from retinue.checks import check_amount, check_choice, check_count, check_type, invalid
from retinue.errors import NotRunningError, RestartLimitError
from retinue.messages.events import Event

Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]
NodeState: TypeAlias = Literal["starting", "idle", "running", "restarting", "stopped"]

# Lifespans get this many seconds to clean up when a supervisor is left by an error or a cancel.
GRACE = 5.0

_MAX_DOUBLINGS = 32
_SHUTDOWN = "the supervisor shut down"


@attrs.frozen
class Restart:
    """Restart a child up to `max_restarts` times `within` so many seconds, and `then` give up.

    The first restart waits `backoff` seconds, and each further one in the window twice as long.
    `"stop"` ends the child alone. `"escalate"` crashes its group, or ends the supervisor.
    """

    max_restarts: int = 3
    within: float = 5.0
    backoff: float = 0.1
    then: Literal["escalate", "stop"] = "escalate"

    def __attrs_post_init__(self) -> None:
        check_count("max_restarts", self.max_restarts, 0)
        check_amount("within", self.within, zero=False)
        check_amount("backoff", self.backoff)
        check_choice("then", self.then, ("escalate", "stop"))


class TreeNode(msgspec.Struct, frozen=True):
    """A supervisor, group or actor at one moment. An actor's children are its subagents."""

    name: str
    state: NodeState
    queued: int
    restarts: int
    children: tuple[TreeNode, ...]


class Branch:
    """A supervisor or a group. It holds children, and decides what their crashes mean."""

    def __init__(
        self, name: str, root: Tree, parent: Branch | None, strategy: Strategy, restart: Restart
    ) -> None:
        check_choice("strategy", strategy, get_args(Strategy))
        check_type("restart", restart, Restart)
        self.name = name
        self.root = root
        self.parent = parent
        self.tallies: tuple[Tally, ...] = parent.tallies if parent else ()
        """The budgets of this group and of those above it."""
        self.closed: str | None = None
        self._strategy = strategy
        self._restart = restart
        self._restarts = 0
        self._children: dict[Cell | Branch, Restart] = {}
        self._crashes: dict[Cell | Branch, deque[float]] = {}

    def cells(self) -> list[Cell]:
        return [cell for child in self._children for cell in _cells(child)]

    def node(self) -> TreeNode:
        children = tuple(map(_node, self._children))
        queued = sum(child.queued for child in children)
        state: NodeState = "running" if self.closed is None else "stopped"
        return TreeNode(self.name, state, queued, self._restarts, children)

    # Adding and removing

    @enable_ki_protection
    def spawn(self, actor: Actor[Any, Any], restart: Restart | None, capacity: int) -> None:
        check_count("capacity", capacity)
        if restart is not None:
            check_type("restart", restart, Restart)
        prepare(actor, self.root)
        self._check_can_add(actor.name)
        cell = new_cell(actor, self.root, parent=self, capacity=capacity)
        self._add(cell, restart or self._restart)
        cell.start()

    def group(self, name: str, strategy: Strategy, restart: Restart | None) -> Branch:
        check_name(name)
        self._check_can_add(name)
        inherited = self._restart if restart is None else restart
        self._add(child := Branch(name, self.root, self, strategy, inherited), self._restart)
        return child

    def _check_can_add(self, name: str) -> None:
        self.root.check_open()
        if self.closed is not None:
            raise NotRunningError(f"The group {self.name!r} is no longer running: {self.closed}.")
        if name in self.root.names:
            raise invalid(f"This supervisor already has a child named {name!r}. Choose another.")

    def _add(self, child: Cell | Branch, restart: Restart) -> None:
        self._children[child] = restart
        self.root.names.add(child.name)

    @enable_ki_protection
    async def remove(self, child: Cell | Branch) -> None:
        child.close("it was removed")
        try:
            for cell in reversed(_cells(child)):
                if not cell.gone:
                    await cell.leave()
        finally:
            self.drop(child)

    def drop(self, child: Cell | Branch) -> None:
        """Forget a closed child, without waiting for it to leave."""
        for cell in _cells(child):
            if not cell.gone:
                cell.dismiss()
                self.root.departing[cell] = None
        self._forget(child)

    def child_left(self, child: Cell) -> None:
        self.root.departing.pop(child, None)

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

    # Restarting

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
        tied, hold = self._tied_to(child), Hold()
        for each in tied:
            self._count_restart(each)
        cells = [cell for each in tied for cell in _cells(each)]
        for cell in cells:
            cell.hold(hold, f"it was restarted because {child.name!r} crashed")
        delay = policy.backoff * 2 ** min(len(crashes) - 1, _MAX_DOUBLINGS)
        start_task(self.root.nursery, _restart, cells, hold, delay)

    def _tied_to(self, child: Cell | Branch) -> list[Cell | Branch]:
        if self._strategy == "one_for_one":
            return [child]
        siblings = list(self._children)
        return siblings if self._strategy == "one_for_all" else siblings[siblings.index(child) :]

    def _count_restart(self, child: Cell | Branch) -> None:
        """Count it for `tree()`. A group that restarts whole forgets its children's crashes."""
        if isinstance(child, Cell):
            child.restarts += not child.holds and child.closed is None
            return
        child._restarts += child.closed is None
        child._crashes.clear()
        for grandchild in child._children:
            child._count_restart(grandchild)

    def _give_up(
        self, child: Cell | Branch, policy: Restart, error: Exception, started: bool
    ) -> None:
        reason = (
            f"{child.name!r} crashed past its limit of {policy.max_restarts} restarts "
            f"in {policy.within:g} seconds"
        )
        if policy.then == "escalate" and self.parent is not None:
            for cell in _cells(child):
                cell.clear(reason)
            self.parent.child_crashed(self, error, started=started)
            return
        child.close(reason)
        if policy.then == "stop":
            for cell in _cells(child):
                cell.dismiss()
        else:
            message = f"{reason}. The cause is the last crash."
            self.root.fail(RestartLimitError(message, cause=error))


async def _restart(cells: list[Cell], hold: Hold, delay: float) -> None:
    for cell in reversed(cells):
        await cell.leave()
        hold.still_waiting.pop(cell, None)
    await trio.sleep(delay)
    for cell in cells:
        cell.release(hold)
        await checkpoint()  # This makes them start in order.


def _cells(child: Cell | Branch) -> list[Cell]:
    return [child] if isinstance(child, Cell) else child.cells()


def _node(child: Cell | Branch) -> TreeNode:
    if isinstance(child, Branch):
        return child.node()
    state: NodeState = "running" if child.running else "idle"
    if child.closed is not None:
        state = "stopped"
    elif child.holds:
        state = "restarting"
    elif child.state is State.STARTING:
        state = "starting"
    queued = min(len(child.mailbox), child.capacity)
    return TreeNode(child.name, state, queued, child.restarts, tuple(map(_node, child.children)))


class Tree(Root):
    """A root with its actors, which run for the length of `running`."""

    def __init__(
        self,
        restart: Restart,
        strategy: Strategy = "one_for_one",
        on_event: Callable[[Event], object] | None = None,
        drain_timeout: float | None = None,
    ) -> None:
        super().__init__(on_event)
        if drain_timeout is not None:
            check_amount("drain_timeout", drain_timeout)
        self.top = Branch("supervisor", self, None, strategy, restart)
        self.names: set[str] = set()
        self.departing: dict[Cell, None] = {}
        """The cells that were removed, but are still leaving their lifespans."""
        self.finish: Callable[[], Awaitable[None]] | None = None
        """What to do once the actors have stopped, while the nursery is still open."""
        self.has_ended = False
        self._drain_timeout = math.inf if drain_timeout is None else drain_timeout
        self._drain_deadline: float | None = None

    def needs(self) -> list[Cell]:
        """The cells that have work, which a shutdown waits for."""
        return [cell for cell in self.top.cells() if cell.running or cell.mailbox]

    @asynccontextmanager
    @enable_ki_protection
    async def running(self) -> AsyncIterator[None]:
        if hasattr(self, "nursery"):
            raise invalid("This Supervisor is already open. Close it first, or make a new one.")
        await trio.lowlevel.checkpoint_if_cancelled()
        async with trio.open_nursery() as outer:
            with trio.CancelScope(shield=True):
                self.nursery = await outer.start(_shielded_nursery)
            self.token, self.open = trio.lowlevel.current_trio_token(), True
            self._thread = get_ident()
            try:
                with self._body:
                    yield
                    await self._drain()
            except BaseException as error:
                # It is raised below, outside the nursery, which would wrap it in a group.
                if self._error is None:
                    self._error = error
                elif not isinstance(error, trio.Cancelled):
                    self._error.__context__ = error  # The first error may have caused this one.
            outer.cancel_scope.shield = True
            try:
                with trio.move_on_after(GRACE):
                    await self._stop(drain_until=-math.inf)
                if self.finish is not None:
                    await self.finish()
            except KeyboardInterrupt as error:
                self._error = error
            self.top.close(_SHUTDOWN)
            self.nursery.cancel_scope.cancel()
        self._thread = None
        await self._close_services()
        self.has_ended = True
        if self._error is not None:
            raise self._error

    def drain_time_left(self) -> float:
        """All the stages of a shutdown share one `drain_timeout`, which the first call starts."""
        if self._drain_deadline is None:
            self._drain_deadline = trio.current_time() + self._drain_timeout
        return max(0.0, self._drain_deadline - trio.current_time())

    async def _drain(self) -> None:
        deadline = trio.current_time() + self.drain_time_left()
        await checkpoint()
        await self._wait_until_idle(deadline)
        await self._stop(drain_until=deadline)

    async def _stop(self, drain_until: float) -> None:
        """Stop the last child first, so that its clean-up can still use the earlier ones."""
        self.open = False
        cells = [*self.top.cells(), *self.departing]
        for cell in cells:
            cell.clear(_SHUTDOWN)
        for cell in reversed(cells):
            await self._wait_until_idle(drain_until)
            cell.close(_SHUTDOWN)
            await cell.leave()

    async def _wait_until_idle(self, deadline: float) -> None:
        while self.unsettled and trio.current_time() < deadline:
            with trio.move_on_at(deadline), Wait(current_cell(), self, self._idle):
                await self._idle.wait()

    async def _close_services(self) -> None:
        with trio.CancelScope(shield=True, relative_deadline=GRACE):
            for service in self._services.values():
                if hasattr(service, "aclose"):
                    await service.aclose()


@enable_ki_protection
async def _shielded_nursery(task_status: trio.TaskStatus[trio.Nursery]) -> None:
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.shield = True
        task_status.started(nursery)
        await trio.sleep_forever()


def top_of(root: Root) -> Branch:
    """The supervisor's own branch, for what adds actors of its own, such as MCP servers."""
    assert isinstance(root, Tree)
    return root.top


def stalled_jobs(cells: list[Cell], idle: Container[Task]) -> list[Job]:
    """The topmost jobs above the `idle` tasks, if all else in `cells` only waits for other jobs.

    An idle task waits for something outside the tree, such as a person. A shutdown need not wait
    for such jobs, and a worker need not keep a slot for them.
    """
    seen = set(cells)
    stalled: list[Job] = []
    for cell in cells:
        edges = [wait for wait in cell.waits if wait.task not in idle]
        waiting = {w.task: cast(list[Cell], needed) for w in edges if (needed := list(w.needs()))}
        if cell.running is None or (serving := cell.serving_task) is None:
            return []
        # The actors of a supervisor that a tool has opened are looked at as cells, not as tasks.
        hosts = {other.root.nursery.parent_task for needed in waiting.values() for other in needed}
        tasks = list(_innermost_tasks(serving, cell, hosts))
        if any(task not in idle and task not in waiting for task in tasks):
            return []
        if any(task in idle for task in tasks):
            stalled.append(cell.running)
        busy = [child for child in cell.children if child.running or child.mailbox]
        for other in (*busy, *(other for needed in waiting.values() for other in needed)):
            if other not in seen:
                seen.add(other)
                cells.append(other)
    return [_topmost(job, seen) for job in stalled]


def _topmost(job: Job, cells: Container[Cell]) -> Job:
    while job.parent is not None and job.parent.cell in cells:
        job = job.parent
    return job


_BESIDE: dict[Task, list[trio.Nursery]] = {}


@contextmanager
def beside_children() -> Iterator[None]:
    """Marks work in the body of a nursery. Elsewhere a task is taken to wait for its children."""
    task = trio.lowlevel.current_task()
    if task in _BESIDE or not (nurseries := task.child_nurseries):
        yield
        return
    _BESIDE[task] = nurseries
    try:
        yield
    finally:
        del _BESIDE[task]


def _innermost_tasks(task: Task, cell: Cell, hosts: Container[Task]) -> Iterator[Task]:
    nurseries = [n for n in task.child_nurseries if n not in cell.lifespan_nurseries]
    children = [
        child for nursery in nurseries for child in nursery.child_tasks if child not in hosts
    ]
    beside = _BESIDE.get(task, ())
    if all(child.parent_nursery in beside for child in children):
        yield task
    for child in children:
        yield from _innermost_tasks(child, cell, hosts)
