"""An abort's way down a tree: each scope that is cancelled aborts the jobs asked from within it."""

import gc

import trio
from trio.lowlevel import RunVar

_under_way: RunVar[list[trio.CancelScope] | None] = RunVar("retinue.cascade", default=None)


def cancel(scope: trio.CancelScope) -> None:
    """The first call takes on those that it causes, so that no depth can overflow the stack."""
    if (scopes := _under_way.get()) is not None:
        scopes.append(scope)
        return
    scopes = [scope]
    _under_way.set(scopes)
    # Each cancelled task gets an exception, and none is garbage before the tasks have run. The
    # collector would walk the whole tree in vain, for a third of the time that clearing takes.
    if was_collecting := gc.isenabled():  # if not, another thread may be about to turn it on
        gc.disable()
    try:
        while scopes:
            scopes.pop().cancel()
    finally:
        _under_way.set(None)
        if was_collecting:
            gc.enable()
