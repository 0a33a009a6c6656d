"""Tools that run on an asyncio loop. Imported only when there is one."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Callable
from contextvars import copy_context

import trio

from retinue.actors.portal import PORTAL, Portal
from retinue.tools.tool import CallFailed

HOST_LOOP: trio.lowlevel.RunVar[asyncio.AbstractEventLoop | None]
HOST_LOOP = trio.lowlevel.RunVar("retinue.host_loop", None)

_making_loop = threading.Lock()


async def run_on_asyncio(call: Callable[[], object]) -> object:
    """A cancel passes to the asyncio task and waits for it (G2). One that finishes anyway wins."""
    with trio.CancelScope() as ending:
        async with trio.open_nursery() as nursery:
            portal = Portal(nursery)
            run = _Run(call, portal)
            try:
                await run.done.wait()
            except trio.Cancelled:
                run.cancel()
            ending.shield = True
            await run.done.wait()
            portal.close()
    if run.task is not None and not run.task.cancelled():
        return run.task.result()
    await trio.lowlevel.checkpoint_if_cancelled()
    raise CallFailed("The call was cancelled on its asyncio loop, or that loop is closed.")


class _Run:
    def __init__(self, call: Callable[[], object], portal: Portal) -> None:
        self.done = trio.Event()
        self.task: asyncio.Task[object] | None = None
        self._call = call
        self._token = portal.token
        with _making_loop:
            self._loop = HOST_LOOP.get() or _background_loop(os.getpid())
        self._context = copy_context()
        self._context.run(PORTAL.set, portal)
        self._on_loop(self._start)

    def cancel(self) -> None:
        self._on_loop(lambda: self.task and self.task.cancel())

    def _on_loop(self, act: Callable[[], object]) -> None:
        try:
            self._loop.call_soon_threadsafe(act)
        except RuntimeError:  # it is closed
            self.done.set()

    def _start(self) -> None:
        self.task = self._loop.create_task(self._work(), context=self._context)
        self.task.add_done_callback(lambda _: self._token.run_sync_soon(self.done.set))

    async def _work(self) -> object:
        try:
            value = self._call()
            return await value if inspect.isawaitable(value) else value
        except SystemExit as error:  # which would stop the loop, and all else that runs on it
            raise RuntimeError(f"The tool called sys.exit({error.code!r}).") from error


@functools.cache
def _background_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process's whole life, since a pool or client stays bound to its first loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="retinue-asyncio", daemon=True).start()
    return loop
