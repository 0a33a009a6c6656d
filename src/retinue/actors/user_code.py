"""The way into users' code: `receive`, models, tools, hooks, rules, factories and compactors.

Whatever must be true of such code is arranged here, once:

- It runs on the loop that opened the supervisor. Under trio that is in the current task, where
  Ctrl-C can stop it even if it never yields. Under asyncio it gets a task of its own.
- All that it raises comes out as an `Exception`, unless that asks us to stop.
- If it uses another loop's objects, that is a fatal `WRONG_LOOP`, which `wrong_loops` finds.

`call` runs a function, `call_in_thread` runs a sync tool, and `tools.asyncio_loop` runs a tool on a
loop other than the supervisor's. Sync code in the middle of our own bookkeeping, such as
`on_event`, has `call_in_place`, and a validator has only `strays_as_errors`.
"""

import inspect
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

import outcome
import trio
from trio.lowlevel import RunVar, disable_ki_protection

from retinue.actors import wrong_loops
from retinue.actors.loops import EitherLoop, from_asyncio, takes_either_loop
from retinue.actors.portal import PORTAL, Portal
from retinue.actors.tasks import AWAITED_ASYNCIO
from retinue.actors.thread import HERE
from retinue.errors import fatal_in, text_of

T = TypeVar("T")

_MAX_THREADS = 256

# This limit is separate from trio's own, so slow tools do not hold up DNS lookups and files.
_threads: RunVar[trio.Semaphore | None] = RunVar("retinue.threads", None)


@disable_ki_protection
async def call(function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
    """Call a sync or async function on the user's loop."""
    try:
        if (guest := HERE.guest) is not None and not takes_either_loop(function):
            return await guest.call(partial(function, *arguments, **keywords))
        value = function(*arguments, **keywords)
        if type(value) is CoroutineType or inspect.isawaitable(value):
            value = await value
        if AWAITED_ASYNCIO.get() is not None and wrong_loops.has_awaited_asyncio():
            raise wrong_loops.note_misplaced(function, None)  # It has caught trio's own error.
        return value
    except BaseException as error:
        if wrong_loops.has_awaited_asyncio() and isinstance(error, Exception):
            raise wrong_loops.note_misplaced(function, error) from error
        with _StraysAsErrors(function):
            raise


def call_in_place(function: Callable[..., T], *arguments: object) -> T:
    """Call a sync function with no pause, and so with no task of its own under asyncio."""
    with _StraysAsErrors(function):
        if (guest := HERE.guest) is None:
            return function(*arguments)
        with guest.in_place():
            return function(*arguments)


@disable_ki_protection
def call_sync(function: Callable[[], T]) -> T:
    """Like `call_in_place`, away from our bookkeeping, where Ctrl-C may stop the function."""
    return call_in_place(function)


def run_within(
    lifespan: Callable[[], AbstractAsyncContextManager[object]], work: Callable[[], Awaitable[None]]
) -> Awaitable[None]:
    """Run our `work` inside a user's `async with`, which one task of theirs enters and leaves."""
    manager = call_in_place(lifespan)
    if HERE.guest is None or isinstance(manager, nullcontext | EitherLoop):
        return _within(manager, work)
    return call(_within, manager, partial(from_asyncio, work))


async def _within(
    manager: AbstractAsyncContextManager[object], work: Callable[[], Awaitable[None]]
) -> None:
    async with manager:
        await work()


async def call_back(function: Callable[..., Any], *arguments: object) -> Any:
    """Like `call`, for a hook, a factory or the like, whose nursery must not hide a fatal error."""
    try:
        return await call(function, *arguments)
    except ExceptionGroup as group:
        if (fatal := fatal_in(group)) is None:
            raise
    raise fatal


class ThreadAbandoned(Exception):
    """A function in a thread passed its timeout. It cannot be stopped, so it may still run."""


async def call_in_thread(function: Callable[[], T], timeout: float) -> T:
    """Call a sync tool. A cancel waits for it and keeps its result (G2). `timeout` abandons it."""
    try:
        if HERE.guest is None:
            return await _in_thread(function, timeout)
        return await _with_portal(partial(_in_thread, function, timeout))
    except Exception as error:
        wrong_loops.refuse_if_needs_a_loop(function, error)
        raise


async def _in_thread(function: Callable[[], T], timeout: float) -> T:
    if (threads := _threads.get()) is None:
        _threads.set(threads := trio.Semaphore(_MAX_THREADS))
    async with threads:
        is_timed = timeout < math.inf
        with trio.CancelScope(relative_deadline=timeout, shield=is_timed):
            unlimited = trio.CapacityLimiter(1)
            # Trio refuses the coroutine that a sync wrapper may return, so it travels in a tuple.
            (value,) = await trio.to_thread.run_sync(
                lambda: (function(),), abandon_on_cancel=is_timed, limiter=unlimited
            )
            return value
    raise ThreadAbandoned


async def _with_portal(work: Callable[[], Awaitable[T]]) -> T:
    """What a thread asks with `asyncio.run_coroutine_threadsafe` then runs beneath its call."""
    async with trio.open_nursery() as nursery:
        token = PORTAL.set(portal := Portal(nursery, is_shielded=False))
        result = await outcome.acapture(work)
        PORTAL.reset(token)
        portal.close()
        nursery.cancel_scope.shield = True
    return result.unwrap()


class _StraysAsErrors:
    """Goes around users' code, so that all its failures come out as an `Exception`.

    A stray is any other exception that does not ask us to stop, such as asyncio's
    `CancelledError`. Left as it is, it would end the supervisor, and a caller that got it from a
    handle would think that it had been cancelled itself.

    On a busy path it goes around the `raise` of an `except`, where it adds nothing to a success.
    """

    __slots__ = ("_function",)

    def __init__(self, function: object = None) -> None:
        self._function = function

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        ordinary = _without_strays(error)
        if isinstance(ordinary, Exception):
            ordinary = wrong_loops.fatal_if_wrong_loop(self._function, ordinary)
        if ordinary is not error:
            raise ordinary from ordinary.__cause__


strays_as_errors = _StraysAsErrors()


def _without_strays(error: BaseException) -> BaseException:
    if isinstance(error, (Exception, trio.Cancelled, KeyboardInterrupt, SystemExit)):
        return error
    if isinstance(error, BaseExceptionGroup):
        inner = tuple(map(_without_strays, error.exceptions))
        return error if inner == error.exceptions else BaseExceptionGroup(error.message, inner)
    if isinstance(error, GeneratorExit) and not trio.lowlevel.in_trio_task():
        return error  # The garbage collector is closing a task that will never run again.
    name = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    text = text_of(error)
    ordinary = RuntimeError(
        f"The code raised {name}: {text}" if text else f"The code raised {name}."
    )
    ordinary.__cause__ = error
    return ordinary
