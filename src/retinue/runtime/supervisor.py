"""The public face of the supervision tree."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from retinue.actors.actor import Actor
from retinue.actors.branch import Branch
from retinue.actors.cell import DEFAULT_CAPACITY
from retinue.actors.node import TreeNode
from retinue.actors.restart import Restart, Strategy
from retinue.actors.root import Root
from retinue.agents.overrides import Overrides
from retinue.checks import check_type, invalid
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
        self, name: str, *, strategy: Strategy = "one_for_one", restart: Restart | None = None
    ) -> "Group":
        """Add a child supervisor. Its children follow `restart`, by default the same as here."""
        return Group(self._branch.group(name, strategy, restart))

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
    """

    def __init__(
        self,
        *,
        strategy: Strategy = "one_for_one",
        restart: Restart = _DEFAULT_RESTART,
        on_event: Callable[[Event], object] | None = None,
        drain_timeout: float | None = None,
    ) -> None:
        self._root = Root(strategy, restart, on_event, drain_timeout)
        super().__init__(self._root.top)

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
        await self._running.__aexit__(kind, error, traceback)
