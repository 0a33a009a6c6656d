"""Lets users await Retinue from asyncio as well as from trio.

All of Retinue's own code is trio code. Under asyncio it runs in `guest`, and two things cross:

- Users' calls into Retinue. Each public coroutine has `either_loop` or `either_loop_unowned`, and
  each public `async with` is an `EitherLoop`. Under trio these only test `in_trio`.
- Retinue's calls into users' code, which all pass `user_code`. Under asyncio, each is a task on the
  user's loop. So trio code may call back any function that it was given, such as an ASGI server's
  `send`, with `await user_code.call(send, message)`.
"""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from types import FunctionType, MethodType, TracebackType
from typing import Any, ParamSpec, TypeAlias, TypeVar

from trio.lowlevel import checkpoint, enable_ki_protection

from retinue.actors.portal import OwnerEndedError
from retinue.actors.thread import in_trio

P = ParamSpec("P")
T = TypeVar("T")

_Async: TypeAlias = Callable[P, Coroutine[Any, Any, T]]


def either_loop(function: _Async[P, T]) -> _Async[P, T]:
    """For work that belongs to the tool, hook or `receive` that awaits it, such as an `ask`.

    Usage, budgets and waits pass between the two. If that call ends first, because a task which it
    had started was the one to ask, the work is aborted (G2).
    """
    return _crossing(function, from_asyncio)


def either_loop_or_cancel(function: _Async[P, T]) -> _Async[P, T]:
    """Like `either_loop`, but if that call ends first, the task gets a cancel and no error.

    A workflow's function ends at each park. Its tasks must not take that for an action's failure.
    """
    return _crossing(function, _from_asyncio_or_cancel)


def either_loop_unowned(function: _Async[P, T]) -> _Async[P, T]:
    """For work that is the same whoever awaits it, such as a read of the store."""
    return _crossing(function, functools.partial(from_asyncio, is_owned=False))


def _crossing(function: _Async[P, T], cross: Callable[..., Awaitable[T]]) -> _Async[P, T]:
    @functools.wraps(function)
    async def either(*arguments: P.args, **keywords: P.kwargs) -> T:
        if in_trio():
            return await function(*arguments, **keywords)
        return await cross(functools.partial(function, *arguments, **keywords))

    return either


def from_asyncio(work: Callable[[], Awaitable[T]], is_owned: bool = True) -> Awaitable[T]:
    """What the decorators do, for the few functions where their frame would cost too much."""
    from retinue.actors.guest import run_in_trio

    return run_in_trio(work, is_owned=is_owned)


async def _from_asyncio_or_cancel(work: Callable[[], Awaitable[T]]) -> T:
    try:
        return await from_asyncio(work)
    except OwnerEndedError:
        from asyncio import CancelledError

        raise CancelledError from None


async def watch_from_asyncio(wait: Callable[[], Awaitable[object]]) -> None:
    """A wait that holds up the call which makes it (G6), and returns early if that call ends."""
    with suppress(OwnerEndedError):
        await from_asyncio(wait)


def either_checkpoint() -> Awaitable[None]:
    """Let the other tasks of the current loop run."""
    if in_trio():
        return checkpoint()
    import asyncio

    return asyncio.sleep(0)


_EITHER = _crossing(watch_from_asyncio, from_asyncio).__code__


def takes_either_loop(function: object) -> bool:
    """Whether this is a function of ours, which need not leave trio only to come back.

    A tracing library's proxy has the `__code__` of what it wraps, so this goes by the real type.
    """
    if type(function) is MethodType:
        function = function.__func__
    return type(function) is FunctionType and function.__code__ is _EITHER


class EitherLoop:
    """An `async with` of trio's, for code on either loop."""

    __slots__ = ("_manager",)

    def __init__(self, manager: AbstractAsyncContextManager[object]) -> None:
        self._manager = manager

    @enable_ki_protection
    async def __aenter__(self) -> None:
        if not in_trio():
            from retinue.actors.guest import Block

            self._manager = Block(self._manager)
        await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._manager.__aexit__(kind, error, traceback)
