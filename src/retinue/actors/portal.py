"""How other threads run code in trio, with cancellation kept."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio

from retinue.errors import NotRunningError

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

PORTAL: ContextVar[Portal | None] = ContextVar("retinue.portal", default=None)
"""Set for an asyncio tool, so that what it asks runs beneath its call (G2, G5, G6)."""


class Portal:
    """A nursery for calls from other threads. Only their callers, or `close`, cancel them."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.token = trio.lowlevel.current_trio_token()
        self.is_open = True
        self._nursery = nursery
        self._scopes: set[trio.CancelScope] = set()

    def start(
        self, work: Callable[[], Awaitable[T]], scope: trio.CancelScope, outcome: Future[T]
    ) -> None:
        if self.is_open:
            self._scopes.add(scope)
            self._nursery.start_soon(self._run, work, scope, outcome)
        else:
            outcome.set_exception(closed())

    def close(self) -> None:
        self.is_open = False
        for scope in self._scopes:
            scope.cancel()

    async def _run(
        self, work: Callable[[], Awaitable[T]], scope: trio.CancelScope, outcome: Future[T]
    ) -> None:
        scope.shield = True
        try:
            with scope:
                return outcome.set_result(await work())
            outcome.set_exception(NotRunningError("The bridge, or the tool that asked, has ended."))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            self._scopes.remove(scope)


def settle(outcome: Future[T], act: Callable[[], T]) -> None:
    """Give another thread what `act` returns or raises."""
    try:
        outcome.set_result(act())
    except BaseException as error:
        outcome.set_exception(error)


def closed() -> NotRunningError:
    return NotRunningError("The bridge is closed. Use it inside its `with` or `async with`.")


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
