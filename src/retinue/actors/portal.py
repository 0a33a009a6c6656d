"""How code outside trio runs work in it, with cancellation kept: other threads, and asyncio."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio
from trio.lowlevel import Task

from retinue.errors import NotRunningError, RetinueError

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

PORTAL: ContextVar[Portal | None] = ContextVar("retinue.portal", default=None)
"""Set for users' code outside trio, so that what it asks runs beneath its call (G2, G5, G6)."""


class OwnerEndedError(NotRunningError):
    """A portal was closed while this work ran in it."""


def _nothing() -> None:
    pass


class Portal:
    """A nursery for calls from outside trio, which their callers or `close` cancel.

    If it `is_shielded`, nothing else does. Then an asyncio task can still ask as it cleans up.

    Most users' functions ask nothing, and a nursery would double the cost of calling them. So the
    first call may come before there is one, and `on_demand` is then told to `attach` it.
    """

    __slots__ = (
        "_is_shielded", "_nursery", "_on_demand", "_scopes", "early", "holder", "is_open", "token",
    )  # fmt: skip

    def __init__(
        self,
        nursery: trio.Nursery | None,
        on_demand: Callable[[], None] = _nothing,
        *,
        is_shielded: bool = True,
    ) -> None:
        self.token = trio.lowlevel.current_trio_token()
        self.is_open = True
        self.holder: object = None
        """The asyncio task that the nursery's own task waits for, if any."""
        self.early: list[Callable[[], None]] = []
        """The calls that wait for the nursery."""
        self._nursery = nursery
        self._on_demand = on_demand
        self._is_shielded = is_shielded
        self._scopes: set[trio.CancelScope] = set()

    def start(
        self, work: Callable[[], Awaitable[T]], scope: trio.CancelScope, outcome: Future[T]
    ) -> None:
        if not self.is_open:
            outcome.set_exception(closed())
            return
        self._scopes.add(scope)
        if self._nursery is not None:
            self._spawn(work, scope, outcome)
        else:
            self.early.append(partial(copy_context().run, self._spawn, work, scope, outcome))
            self._on_demand()

    def attach(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        for spawn in self.early:
            spawn()
        self.early.clear()

    def close(self) -> None:
        self.is_open, self.holder, self._on_demand = False, None, _nothing
        for scope in self._scopes:
            scope.cancel()

    def owner_of(self, task: Task) -> Task:
        """The task that opened this portal if `task` is one of its calls, and otherwise `task`."""
        nursery = self._nursery
        return nursery.parent_task if nursery and task.parent_nursery is nursery else task

    def _spawn(
        self, work: Callable[[], Awaitable[T]], scope: trio.CancelScope, outcome: Future[T]
    ) -> None:
        assert self._nursery is not None
        self._nursery.start_soon(self._run, work, scope, outcome, name="retinue.portal")

    async def _run(
        self, work: Callable[[], Awaitable[T]], scope: trio.CancelScope, outcome: Future[T]
    ) -> None:
        scope.shield = self._is_shielded
        try:
            with scope:
                return outcome.set_result(await work())
            outcome.set_exception(OwnerEndedError(_OWNER_ENDED))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            self._scopes.remove(scope)


_OWNER_ENDED = (
    "This was aborted, because the bridge, tool or other call that started it has ended. For work "
    "that should outlive a call, use send(), or start its task with context=contextvars.Context()."
)


def nearest_portal(default: Portal) -> Portal:
    """The portal of the call that the current code works for, if it is in `default`'s run."""
    portal = PORTAL.get()
    return portal if portal and portal.is_open and portal.token is default.token else default


def settle(outcome: Future[T], act: Callable[[], T]) -> None:
    """Give another thread what `act` returns or raises."""
    try:
        outcome.set_result(act())
    except BaseException as error:
        outcome.set_exception(error)


def closed() -> NotRunningError:
    return NotRunningError("The bridge is closed. Use it inside its `with` or `async with`.")


def wrong_loop(message: str) -> RetinueError:
    return RetinueError(message, code="WRONG_LOOP")


class StandIn(Generic[T_co]):
    """What another thread holds in place of `_real`."""

    _real: T_co

    def _use(self, act: Callable[[T_co], T]) -> T:
        """Call `act` with the real one, in its own thread."""
        raise NotImplementedError


def real(thing: object) -> Any:
    """What a stand-in stands for, or else `thing`. Call its methods only on its own thread."""
    return thing._real if isinstance(thing, StandIn) else thing


def with_real(thing: T | StandIn[T], act: Callable[[T], object]) -> None:
    thing._use(act) if isinstance(thing, StandIn) else act(thing)
