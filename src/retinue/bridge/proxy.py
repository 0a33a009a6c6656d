"""One set of proxies serves asyncio and plain code. Their mode says how a call waits."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar, final, overload

import trio

from retinue.actors.caller import CALLER, Caller
from retinue.actors.elsewhere import wrong_loop
from retinue.actors.portal import PORTAL, StandIn
from retinue.bridge.thread import TrioThread

P = ParamSpec("P")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)

Later: TypeAlias = Coroutine[Any, Any, R]


class _Mode(ABC):
    def __init__(self, thread: TrioThread) -> None:
        self._thread = thread

    @abstractmethod
    def _wait(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Run `work` in the trio thread."""

    @abstractmethod
    def _give(self, read: Callable[[], Any]) -> Any:
        """Like `_wait`, for what is there already."""


@final
class Async(_Mode):
    """The mode of `async with Bridge()`: a call that waits is awaited."""

    async def _wait(self, work: Callable[[], Awaitable[R]]) -> R:
        if self._thread.is_current:
            return await work()
        asyncio.get_running_loop()  # with none, fail before there is work that nobody owns
        return await self._thread.start(work).wait()

    async def _let_others_run(self) -> None:
        await (trio.lowlevel.checkpoint() if trio.lowlevel.in_trio_task() else asyncio.sleep(0))

    async def _give(self, read: Callable[[], R]) -> R:
        return read()


@final
class Blocking(_Mode):
    """The mode of `with Bridge()`: a call that waits blocks."""

    def _wait(self, work: Callable[[], Awaitable[R]]) -> R:
        if self._thread.is_current:
            raise wrong_loop(
                "A blocking call here would stop the bridge's own thread. Await the agent itself "
                "rather than its proxy, or make this tool a plain function."
            )
        if PORTAL.get() is not None and asyncio._get_running_loop() is not None:
            raise wrong_loop(
                "A blocking call here would stop the loop that all asyncio tools share. Use "
                "`await asyncio.to_thread(agent.ask, ...)`."
            )
        if self._is_sync_tool():
            return trio.from_thread.run(work)  # beneath the tool's call, which then owns the work
        return self._thread.run(work)

    def _give(self, read: Callable[[], R]) -> R:
        return read()

    def _is_sync_tool(self) -> bool:
        caller = CALLER.get()
        if not isinstance(caller, Caller) or caller.job.cell.root.token is not self._thread.token:
            return False
        try:
            trio.from_thread.check_cancelled()
        except RuntimeError:  # not one of trio's threads
            return False
        return True


Mode = TypeVar("Mode", bound=_Mode)


class Proxy(StandIn[T_co], Generic[Mode, T_co]):
    def __init__(self, mode: Mode, real: T_co) -> None:
        self._mode: Mode = mode
        self._real = real

    def _now(self, method: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._mode._thread.run_sync(partial(method, *args, **kwargs))

    def _use(self, act: Callable[[T_co], R]) -> R:
        return self._now(act, self._real)

    def __repr__(self) -> str:
        return f"<Proxy of {self._real!r}>"


class at_once(Generic[P, R]):
    """A proxy's copy of a sync method, with its signature and its docstring."""

    def __init__(self, method: Callable[Concatenate[Any, P], R]) -> None:
        self.__doc__ = method.__doc__
        self._name = method.__name__

    def __get__(self, proxy: Proxy[Any, Any], owner: object = None) -> Callable[P, R]:
        return self if proxy is None else partial(proxy._now, getattr(proxy._real, self._name))


class waits(Generic[P, R]):
    """A proxy's copy of an async method, to await or to block on."""

    def __init__(self, method: Callable[Concatenate[Any, P], Awaitable[R]]) -> None:
        self.__doc__ = method.__doc__
        self._name = method.__name__

    @overload
    def __get__(self, proxy: Proxy[Async, Any], owner: object = None) -> Callable[P, Later[R]]: ...
    @overload
    def __get__(self, proxy: Proxy[Blocking, Any], owner: object = None) -> Callable[P, R]: ...
    def __get__(self, proxy: Proxy[Any, Any], owner: object = None) -> Any:
        if proxy is None:
            return self
        method = getattr(proxy._real, self._name)
        return lambda *args, **kwargs: proxy._mode._wait(partial(method, *args, **kwargs))
