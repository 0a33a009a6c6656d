"""Tools that run on an asyncio loop in another thread. Only such a tool imports this."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Callable
from contextvars import copy_context

import trio

from retinue.actors.crossings import AsyncioCall
from retinue.tools.tool import CallFailed

HOST_LOOP: trio.lowlevel.RunVar[asyncio.AbstractEventLoop | None]
HOST_LOOP = trio.lowlevel.RunVar("retinue.host_loop", None)

_making_loop = threading.Lock()


async def run_on_asyncio(function: Callable[[], object]) -> object:
    """A cancel passes to the asyncio task and waits for it (G2). A late result is kept."""
    with _making_loop:
        loop = HOST_LOOP.get() or _background_loop(os.getpid())
    call = AsyncioCall(loop, functools.partial(_work, function), copy_context())
    watching = trio.CancelScope()
    if HOST_LOOP.get():
        trio.lowlevel.spawn_system_task(_watch, loop, call, watching)
    try:
        return await call.run()
    except asyncio.CancelledError:
        raise CallFailed(
            "The call was cancelled on its asyncio loop, or that loop is closed. It may have had "
            "some of its effects."
        ) from None
    finally:
        watching.cancel()


async def _work(function: Callable[[], object]) -> object:
    try:
        value = function()
        return await value if inspect.isawaitable(value) else value
    except SystemExit as error:
        raise RuntimeError(f"The tool called sys.exit({error.code!r}).") from error


async def _watch(
    loop: asyncio.AbstractEventLoop, call: AsyncioCall, watching: trio.CancelScope
) -> None:
    """Only polling can tell that a host has closed its loop."""
    with watching:
        while not loop.is_closed():
            await trio.sleep(1)
        call.abandon()


@functools.cache
def _background_loop(process: int) -> asyncio.AbstractEventLoop:
    """A process keeps one loop for life, since a pool or client stays bound to its first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="retinue-asyncio", daemon=True).start()
    return loop
