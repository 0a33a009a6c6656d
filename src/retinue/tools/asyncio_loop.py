"""Tools that run on an asyncio loop. This is imported only when there is such a tool."""

import asyncio
import functools
import inspect
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context

import trio

from retinue.actors.portal import PORTAL, Portal
from retinue.tools.tool import CallFailed

HOST_LOOP: trio.lowlevel.RunVar[asyncio.AbstractEventLoop | None]
HOST_LOOP = trio.lowlevel.RunVar("retinue.host_loop", None)

_making_loop = threading.Lock()


async def run_on_asyncio(call: Callable[[], object]) -> object:
    """A cancel passes to the asyncio task and waits for it (G2). A late result is kept."""
    with trio.CancelScope() as ending:
        async with trio.open_nursery() as nursery:
            portal = Portal(nursery)
            run = _Run(call, portal)
            try:
                await run.wait()
            except trio.Cancelled:
                run.cancel()
            ending.shield = True
            await run.wait()
            portal.close()
    if run.task is not None and run.task.done() and not run.task.cancelled():
        return run.task.result()
    await trio.lowlevel.checkpoint_if_cancelled()
    raise CallFailed(
        "The call was cancelled on its asyncio loop, or that loop is closed. It may have had some "
        "of its effects."
    )


class _Run:
    """One call, as a task on the asyncio loop."""

    def __init__(self, call: Callable[[], object], portal: Portal) -> None:
        self.task: asyncio.Task[object] | None = None
        self._call = call
        self._done = trio.Event()
        self._token = portal.token
        with _making_loop:
            self._loop = HOST_LOOP.get() or _background_loop(os.getpid())
        self._context = copy_context()
        self._context.run(PORTAL.set, portal)
        self._on_loop(self._start)

    async def wait(self) -> None:
        """Wait until the task ends, or a host closes its loop, which only polling can tell."""
        while not (self._done.is_set() or self._loop.is_closed()):
            with trio.move_on_after(1 if HOST_LOOP.get() else math.inf):
                await self._done.wait()

    def cancel(self) -> None:
        self._on_loop(lambda: self.task and self.task.cancel())

    def _on_loop(self, act: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(act)

    def _start(self) -> None:
        self.task = self._loop.create_task(self._work(), context=self._context)
        self.task.add_done_callback(lambda _: self._token.run_sync_soon(self._done.set))

    async def _work(self) -> object:
        try:
            value = self._call()
            return await value if inspect.isawaitable(value) else value
        except SystemExit as error:  # It would stop the loop, and all else that runs on it.
            raise RuntimeError(f"The tool called sys.exit({error.code!r}).") from error


@functools.cache
def _background_loop(process: int) -> asyncio.AbstractEventLoop:
    """A process keeps one loop for life, since a pool or client stays bound to its first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="retinue-asyncio", daemon=True).start()
    return loop
