"""A handle, for another thread."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Generic, TypeVar, final, overload

from retinue.actors.handle import Handle
from retinue.actors.job import JobState
from retinue.bridge.proxy import Async, Blocking, Later, Mode, Proxy, at_once, waits
from retinue.messages.copies import copy_event
from retinue.messages.events import Event
from retinue.messages.usage import Usage

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

_BURST = 64  # how many waiting events an asyncio task takes before the loop's others get a turn


@final
class HandleProxy(Proxy[Mode, Handle[R_co]], Generic[Mode, R_co]):
    """Stands for a `Handle`. Once settled, it can be read even after the bridge has closed."""

    accepted = waits(Handle.accepted)
    cancel = at_once(Handle.cancel)

    @property
    def id(self) -> str:
        return self._real.id

    @property
    def state(self) -> JobState:
        return self._real.state

    @property
    def usage(self) -> Usage:
        return self._real.usage

    @overload
    def result(self: "HandleProxy[Async, R]") -> Later[R]: ...
    @overload
    def result(self: "HandleProxy[Blocking, R]") -> R: ...
    def result(self) -> Any:
        """Return the reply, or raise. Cancelling this wait does not cancel the work."""
        job = self._real._job
        return self._mode._give(job.outcome) if job.settled else self._mode._wait(self._real.result)

    @overload
    def events(self: "HandleProxy[Async, R]") -> AsyncIterator[Event]: ...
    @overload
    def events(self: "HandleProxy[Blocking, R]") -> Iterator[Event]: ...
    def events(self) -> Any:
        """Iterate over all of this handle's events and its children's, until it settles."""
        return (_AsyncEvents if isinstance(self._mode, Async) else _BlockingEvents)(self)


class _Events:
    """Events are only ever appended, so it crosses threads only when it has to wait."""

    def __init__(self, handle: HandleProxy[Any, Any]) -> None:
        self._mode = handle._mode
        self._job = handle._real._job
        self._position = 0

    def _must_wait(self) -> bool:
        return not self._job.settled and self._position == len(self._job.events)

    async def _change(self) -> None:
        if self._must_wait():
            await self._job.wait(self._job.changed)

    def _take(self, end: type[Exception]) -> Event:
        if self._position == len(self._job.events):
            raise end
        self._position += 1
        return copy_event(self._job.events[self._position - 1])


class _AsyncEvents(_Events, AsyncIterator[Event]):
    _mode: Async

    async def __anext__(self) -> Event:
        if self._position % _BURST == 0:
            await self._mode._let_others_run()
        while self._must_wait():
            await self._mode._wait(self._change)
        return self._take(StopAsyncIteration)


class _BlockingEvents(_Events, Iterator[Event]):
    def __next__(self) -> Event:
        while self._must_wait():
            self._mode._wait(self._change)
        return self._take(StopIteration)


def handle_now(
    mode: Mode, make: Callable[..., Handle[R]], /, *args: Any, **kwargs: Any
) -> HandleProxy[Mode, R]:
    """Call a sync method that gives a handle."""
    return mode._thread.run_sync(lambda: HandleProxy(mode, make(*args, **kwargs)))


def handle_later(
    mode: Mode, find: Callable[..., Awaitable[Handle[R]]], /, *args: Any, **kwargs: Any
) -> Any:
    """Call an async method that gives a handle."""

    async def work() -> object:
        return HandleProxy(mode, await find(*args, **kwargs))

    return mode._wait(work)
