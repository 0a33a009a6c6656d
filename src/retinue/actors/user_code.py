"""The way into users' code: `receive`, models, tools, hooks, rules, factories and compactors.

Whatever must be true of such code is arranged here, once:

- It runs on the loop that opened the supervisor. Under trio that is in the current task, where
  Ctrl-C can stop it even if it never yields. Under asyncio it gets a task of its own.
- All that it raises comes out as an `Exception`, unless that asks us to stop.
- If it uses another loop's objects, that is a fatal `WRONG_LOOP`. As an ordinary error it would go
  to the model, and the turn would succeed with a connection half used.

`call` runs a function, `call_in_thread` runs a sync tool, and `tools.asyncio_loop` runs a tool on a
loop other than the supervisor's. Sync code in the middle of our own bookkeeping, such as
`on_event`, has `call_in_place`, and a validator has only `strays_as_errors`.
"""

import inspect
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

import outcome
import trio
from trio.lowlevel import RunVar, current_task, disable_ki_protection

from retinue.actors.loops import EitherLoop, from_asyncio, takes_either_loop
from retinue.actors.portal import PORTAL, Portal
from retinue.actors.tasks import AWAITED_ASYNCIO
from retinue.actors.thread import HERE
from retinue.errors import RetinueError, ToolFatalError, leaves, text_of

T = TypeVar("T")

_MAX_THREADS = 256

# This limit is separate from trio's own, so slow tools do not hold up DNS lookups and files.
_threads: RunVar[trio.Semaphore | None] = RunVar("retinue.threads", None)
_misplaced: RunVar[deque[object] | None] = RunVar("retinue.misplaced", None)

logger = logging.getLogger("retinue")


@disable_ki_protection
async def call(function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
    """Call a sync or async function on the user's loop."""
    try:
        if (guest := HERE.guest) is not None and not takes_either_loop(function):
            return await guest.call(partial(function, *arguments, **keywords))
        value = function(*arguments, **keywords)
        if type(value) is CoroutineType or inspect.isawaitable(value):
            value = await value
        if AWAITED_ASYNCIO.get() is not None and _has_awaited_asyncio():
            raise _note_misplaced(function, None)  # It has caught trio's own error.
        return value
    except BaseException as error:
        if _has_awaited_asyncio() and isinstance(error, Exception):
            raise _note_misplaced(function, error) from error
        with _StraysAsErrors(function):  # In this place it adds nothing to a call that succeeds.
            raise


def _has_awaited_asyncio() -> bool:
    if (task := AWAITED_ASYNCIO.get()) is None:
        return False
    AWAITED_ASYNCIO.set(None)
    return trio.lowlevel.in_trio_task() and task is current_task()


def _note_misplaced(function: object, cause: Exception | None) -> ToolFatalError:
    """This is logged too, since a pool that lost a connection hangs as the error closes it."""
    if (misplaced := _misplaced.get()) is None:
        _misplaced.set(misplaced := deque(maxlen=100))
    misplaced.append(function)
    error = _wrong_loop(function, _USES_ASYNCIO, cause)
    logger.error("%s It may have left a connection in use.", error.message)
    return error


def refuse_if_misplaced(function: object) -> None:
    """Stop a tool that has awaited asyncio from trio before.

    Each run would cost its pool another connection, and would race with the pool's own thread.
    """
    if function in (_misplaced.get() or ()):
        raise _wrong_loop(function, _USES_ASYNCIO, None)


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
        fatal = next((leaf for leaf in leaves(group) if isinstance(leaf, ToolFatalError)), None)
        if fatal is None:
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
        if _symptom_of(error) in (_USES_ASYNCIO, _USES_TRIO):
            raise _wrong_loop(function, _HAS_NO_LOOP, error) from error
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


# Errors

_USES_ASYNCIO = (
    "uses asyncio, but its supervisor runs on trio or in a Bridge. Open the Supervisor in your "
    "asyncio code, and all your code runs on that loop. For one tool, @tool(asyncio=True) will do."
)
_USES_TRIO = (
    "uses trio, but runs on asyncio, which is where its supervisor was opened or what "
    "asyncio=True asks for. Use asyncio or anyio in it, or open the Supervisor under trio.run()."
)
_USES_ANOTHER_LOOP = (
    "uses something that belongs to another asyncio loop. Make pools and clients on the loop that "
    "opens the Supervisor."
)
_HAS_NO_LOOP = "needs an event loop, but a sync tool runs in a thread. Define it with `async def`."

# These are the words in which asyncio and trio refuse each other's code.
_SYMPTOMS = {
    "no running event loop": _USES_ASYNCIO,
    "There is no current event loop in thread": _USES_ASYNCIO,
    "trio.run received unrecognized yield": _USES_ASYNCIO,
    "'NoneType' object has no attribute 'create_future'": _USES_ASYNCIO,  # A lock or a queue waits.
    "must be called from async context": _USES_TRIO,
    "Task got bad yield": _USES_TRIO,
    "attached to a different loop": _USES_ANOTHER_LOOP,
    "is bound to a different event loop": _USES_ANOTHER_LOOP,
    "Event loop is closed": _USES_ANOTHER_LOOP,
}


def _symptom_of(error: BaseException) -> str | None:
    """What is wrong, if this error or one that it was raised `from` is such a refusal."""
    pending, seen = leaves(error), set()
    while pending:
        if id(each := pending.pop()) in seen or isinstance(each, RetinueError):
            continue
        seen.add(id(each))
        is_plain = type(each) in (RuntimeError, TypeError, AttributeError)
        text = each.args[0] if is_plain and each.args else None
        for words, symptom in _SYMPTOMS.items():
            if isinstance(text, str) and words in text:
                return symptom
        pending += leaves(each.__cause__) if each.__cause__ else ()
    return None


def _wrong_loop(function: object, symptom: str, cause: BaseException | None) -> ToolFatalError:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", "<")
    who = "Your code" if name.startswith(("<", "_")) else f"{name}()"
    return ToolFatalError(f"{who} {symptom}", code="WRONG_LOOP", cause=cause)


class _StraysAsErrors:
    """Goes around users' code, so that all its failures come out as an `Exception`.

    A stray is any other exception that does not ask us to stop, such as asyncio's
    `CancelledError`. Left as it is, it would end the supervisor, and a caller that got it from a
    handle would think that it had been cancelled itself.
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
            ordinary = self._fatal_if_wrong_loop(ordinary)
        if ordinary is not error:
            raise ordinary from ordinary.__cause__

    def _fatal_if_wrong_loop(self, error: Exception) -> Exception:
        for leaf in leaves(error):
            if isinstance(leaf, RetinueError) and leaf.code == "WRONG_LOOP":
                if isinstance(leaf, ToolFatalError):
                    return leaf
                return ToolFatalError(leaf.message, code="WRONG_LOOP", cause=leaf)
        symptom = _symptom_of(error)
        return error if symptom is None else _wrong_loop(self._function, symptom, error)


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
