"""Sync tools run in threads, which cannot be interrupted."""

import math
from collections.abc import Callable

import trio

from retinue.tools.tool import CallFailed

MAX_THREADS = 256

# Apart from trio's own pool, so that slow tools do not hold up DNS lookups and file access.
_room: trio.lowlevel.RunVar[trio.Semaphore | None] = trio.lowlevel.RunVar("retinue.threads", None)


async def run_in_thread(call: Callable[[], object], timeout: float) -> object:
    """A cancel waits for the thread and keeps its result (G2). Only `timeout` abandons it."""
    if (room := _room.get()) is None:
        _room.set(room := trio.Semaphore(MAX_THREADS))
    async with room:
        timed = timeout < math.inf
        with trio.CancelScope(relative_deadline=timeout, shield=timed):
            unlimited = trio.CapacityLimiter(1)
            # In a tuple, because trio refuses the coroutine that a sync wrapper may hand back.
            (value,) = await trio.to_thread.run_sync(
                lambda: (call(),), abandon_on_cancel=timed, limiter=unlimited
            )
            return value
    raise CallFailed(
        f"The call timed out after {timeout:g} seconds. It could not be stopped, so its outcome "
        "is unknown: it may still take effect."
    )
