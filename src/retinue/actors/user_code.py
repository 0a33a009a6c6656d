"""The way into users' code: `receive`, models, tools, hooks, rules, factories and compactors.

Whatever must be true of such code is arranged here, once. In a trio task, Ctrl-C can stop it even
if it never yields. All that it raises comes out as an `Exception`, unless that asks us to stop.

`call` runs a function in the current task, `call_in_thread` runs a sync tool, and
`tools.asyncio_loop` runs a tool on an asyncio loop. Code that runs in the middle of our own
bookkeeping, such as `on_event`, a validator or a `lifespan`, has only `strays_as_errors`.
"""

import inspect
import math
from collections.abc import Callable
from types import CoroutineType
from typing import Any, TypeVar

import trio
from trio.lowlevel import RunVar, disable_ki_protection

from retinue.errors import RetinueError, ToolFatalError, leaves, text_of

T = TypeVar("T")

_MAX_THREADS = 256

# This limit is separate from trio's own, so slow tools do not hold up DNS lookups and files.
_threads: RunVar[trio.Semaphore | None] = RunVar("retinue.threads", None)


@disable_ki_protection
async def call(function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
    """Call a sync or async function in the current task."""
    try:
        value = function(*arguments, **keywords)
        return await value if type(value) is CoroutineType or inspect.isawaitable(value) else value
    except BaseException:
        with strays_as_errors:  # In this place it adds nothing to a call that succeeds.
            raise


@disable_ki_protection
def call_sync(function: Callable[[], T]) -> T:
    """Like `call`, for a function that must be sync."""
    with strays_as_errors:
        return function()


async def call_back(function: Callable[..., Any], *arguments: object) -> Any:
    """Like `call`, for a hook, a factory or the like. It makes two kinds of error plainer."""
    try:
        return await call(function, *arguments)
    except (RuntimeError, TypeError) as error:
        if not is_asyncio_on_trio(error):
            raise
        raise RuntimeError(
            f"{getattr(function, '__name__', 'A callback')} uses asyncio, but only a tool with "
            'asyncio=True can. To approve from asyncio, use approve="defer" and decide().'
        ) from error
    except ExceptionGroup as group:  # The function's own nursery must not hide a fatal error.
        fatal = next((leaf for leaf in leaves(group) if isinstance(leaf, ToolFatalError)), None)
        if fatal is None:
            raise
    raise fatal


class ThreadAbandoned(Exception):
    """A function in a thread passed its timeout. It cannot be stopped, so it may still run."""


async def call_in_thread(function: Callable[[], T], timeout: float) -> T:
    """Call a sync tool. A cancel waits for it and keeps its result (G2). `timeout` abandons it."""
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


def wrong_loop(message: str) -> RetinueError:
    return RetinueError(message, code="WRONG_LOOP")


def is_asyncio_on_trio(error: BaseException) -> bool:
    """Whether this is how asyncio, or trio itself, refuses asyncio code in a trio task."""
    text = error.args[0] if error.args else None
    return (
        isinstance(error, RuntimeError | TypeError)
        and isinstance(text, str)
        and text.startswith(("no running event loop", "trio.run received unrecognized yield"))
    )


class _StraysAsErrors:
    """Goes around users' code, so that all its failures come out as an `Exception`.

    A stray is any other exception that does not ask us to stop, such as asyncio's
    `CancelledError`. Left as it is, it would end the supervisor, and a caller that got it from a
    handle would think that it had been cancelled itself.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (ordinary := _without_strays(error)) is not error:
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
