"""Tells when users' code has used another loop's objects, and words the fatal `WRONG_LOOP`.

As an ordinary error it would go to the model, and the turn would succeed with a connection half
used. There are two signs. One is the error with which a loop refuses such code. The other is the
`await` itself, which shows even if the code catches that error: `tasks.run_in` sees it under trio,
and `crossings.AsyncioCall` under asyncio.

An error that comes before any `await` and is caught leaves no sign. To see it would take a trace
function, or a false asyncio loop in trio's thread, and either changes how other code runs.
"""

import logging
import re
from collections import deque
from functools import partial
from inspect import CO_COROUTINE
from traceback import walk_tb

from trio.lowlevel import RunVar, current_task, in_trio_task

from retinue.actors.tasks import AWAITED_ASYNCIO
from retinue.errors import RetinueError, ToolFatalError, leaves

logger = logging.getLogger("retinue")

_misplaced: RunVar[deque[object] | None] = RunVar("retinue.misplaced", None)
has_misplaced = False
"""Whether any run has such a function. It spares every other tool call the search."""

_USES_ASYNCIO = (
    "uses asyncio, but its supervisor runs on trio or in a Bridge. Open the Supervisor in your "
    "asyncio code, and all your code runs on that loop. For one tool, @tool(asyncio=True) will do. "
    "So it will for a function that is given to flow.run(), if its parameters could be a tool's."
)
_USES_TRIO = (
    "uses trio, but runs on asyncio, which is where its supervisor was opened or what "
    "asyncio=True asks for. Use asyncio or anyio in it, or open the Supervisor under trio.run()."
)
_USES_ANOTHER_LOOP = (
    "uses something that belongs to another asyncio loop. Make pools and clients on the loop that "
    "opens the Supervisor."
)
_HAS_NO_LOOP = (
    "needs an event loop, but a sync tool or action runs in a thread. Define it with `async def`."
)

# These are how the refusals begin. An error that only quotes one, as from a script, is ordinary.
_SYMPTOMS = {
    "no running event loop": _USES_ASYNCIO,
    "There is no current event loop in thread": _USES_ASYNCIO,
    "trio.run received unrecognized yield": _USES_ASYNCIO,
    "'NoneType' object has no attribute 'create_future'": _USES_ASYNCIO,  # A lock or a queue waits.
    "must be called from async context": _USES_TRIO,
    "Task got bad yield": _USES_TRIO,
    "Task <.* attached to a different loop": _USES_ANOTHER_LOOP,
    "<.* is bound to a different event loop": _USES_ANOTHER_LOOP,
    "The future belongs to a different loop": _USES_ANOTHER_LOOP,
    "Event loop is closed": _USES_ANOTHER_LOOP,
    "Non-thread-safe operation invoked on an event loop": _USES_ANOTHER_LOOP,
    "Timeout context manager should be used inside a task": _USES_ANOTHER_LOOP,  # aiohttp says so.
}


# By the `await`, under trio


def has_awaited_asyncio() -> bool:
    """Whether the current trio task has done so since this was last asked."""
    if (task := AWAITED_ASYNCIO.get()) is None:
        return False
    AWAITED_ASYNCIO.set(None)
    return in_trio_task() and task is current_task()


def note_misplaced(function: object, cause: Exception | None) -> ToolFatalError:
    """This is logged too, since a pool that lost a connection hangs as the error closes it."""
    if (misplaced := _misplaced.get()) is None:
        _misplaced.set(misplaced := deque(maxlen=100))
    misplaced.append(function)
    global has_misplaced
    has_misplaced = True
    error = _fatal(function, _USES_ASYNCIO, cause)
    logger.error("%s It may have left a connection in use.", error.message)
    return error


def refuse_if_misplaced(function: object) -> None:
    """Stop a tool or an action that has awaited asyncio from trio before.

    Each run would cost its pool another connection, and would race with the pool's own thread. An
    action is known by the `partial` that holds its arguments.
    """
    known = _misplaced.get() or ()
    if any(function in (each, getattr(each, "func", None)) for each in known):
        raise _fatal(function, _USES_ASYNCIO, None)


# By the error


def fatal_if_wrong_loop(function: object, error: Exception) -> Exception:
    """What to raise for an error of `function`."""
    for leaf in leaves(error):
        if isinstance(leaf, RetinueError) and leaf.code == "WRONG_LOOP":
            if isinstance(leaf, ToolFatalError):
                return leaf
            return ToolFatalError(leaf.message, code="WRONG_LOOP", cause=leaf)
    symptom = _symptom_of(error)
    return error if symptom is None else _fatal(function, symptom, error)


def refuse_if_needs_a_loop(function: object, error: Exception) -> None:
    """The same for a sync tool, whose thread has no loop of either kind."""
    if _symptom_of(error) in (_USES_ASYNCIO, _USES_TRIO):
        raise _fatal(function, _HAS_NO_LOOP, error) from error


def _symptom_of(error: BaseException) -> str | None:
    """What is wrong, if this error or one that it stands for is such a refusal."""
    pending, seen = leaves(error), set()
    while pending:
        if id(each := pending.pop()) in seen or isinstance(each, ToolFatalError):
            continue
        seen.add(id(each))
        is_plain = type(each) in (RuntimeError, TypeError, AttributeError, ValueError)
        if is_plain and each.args and isinstance(text := each.args[0], str):
            for words, symptom in _SYMPTOMS.items():
                if re.match(words, text):
                    return symptom
        if (earlier := each.__cause__ or _failed_await_behind(each)) is not None:
            pending += leaves(earlier)
    return None


def _failed_await_behind(error: BaseException) -> BaseException | None:
    """The error of an `await` that was being handled where `error` was raised, if any.

    That leaves out a mere look for a running loop, and an `except` that the whole program runs in.
    """
    earlier = error.__context__
    if earlier is None or earlier.__traceback__ is None:
        return None
    catcher, *below = (frame for frame, _ in walk_tb(earlier.__traceback__))
    is_here = any(frame is catcher for frame, _ in walk_tb(error.__traceback__))
    return earlier if is_here and any(f.f_code.co_flags & CO_COROUTINE for f in below) else None


def _fatal(function: object, symptom: str, cause: BaseException | None) -> ToolFatalError:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", "<")
    who = "Your code" if name.startswith(("<", "_")) else f"{name}()"
    return ToolFatalError(f"{who} {symptom}", code="WRONG_LOOP", cause=cause)
