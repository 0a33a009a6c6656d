"""The bridge's trio thread, and the calls that other threads make into it.

While the thread runs, only it may change Retinue's objects. Another thread hands it a function
with trio's `run_sync_soon`, and gets the outcome back in a `Future`. trio's own `from_thread.run`
does not serve, because it blocks an asyncio loop, and its caller cannot cancel the work.

Async work is a `Call`, which its waiter owns. If the waiter is cancelled or interrupted, it cancels
the work and waits until that has unwound (G2). The work runs in a `Portal`, which is a nursery for
such calls. An asyncio tool has a portal of its own, so that what it asks runs beneath its call.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

import trio

from retinue.actors.crossings import Call
from retinue.actors.mailbox import CALLER, Caller
from retinue.actors.portal import Portal, closed, nearest_portal, settle, wrong_loop
from retinue.tools.asyncio_loop import HOST_LOOP

T = TypeVar("T")


class TrioThread:
    """A trio run on a thread of its own. `host_loop` is where asyncio tools are to run."""

    def __init__(self, host_loop: asyncio.AbstractEventLoop | None) -> None:
        started: Future[Portal] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(host_loop, started), name="retinue-bridge", daemon=True
        )
        self._thread.start()
        self._portal = started.result()
        self._process = os.getpid()
        self._token = self._portal.token

    @property
    def is_lost(self) -> bool:
        """A fork or the interpreter's exit stops the thread dead, so a wait for it would hang."""
        return self._process != os.getpid() or sys.is_finalizing()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def is_in_sync_tool(self) -> bool:
        """Whether the caller is in a thread that trio started for one of this bridge's tools."""
        caller = CALLER.get()
        if not isinstance(caller, Caller) or caller.job.cell.root.token is not self._token:
            return False
        try:
            trio.from_thread.check_cancelled()
        except RuntimeError:  # This is not one of trio's threads.
            return False
        return True

    def run_sync(self, act: Callable[[], T]) -> T:
        """Call `act` in the thread, and wait. Once that has ended, `act` is safe to call here."""
        outcome: Future[T] = Future()
        if self.is_current or not self.call_soon(settle, outcome, act):
            return act()
        return outcome.result()

    def start(self, work: Callable[[], Awaitable[T]]) -> Call[T]:
        call: Call[T] = Call(self.call_soon)
        self._hand_over(work, call)
        return call

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Start the work and block until it ends.

        This is not `start` and then `block`, because Ctrl-C can come during the hand-over, when
        the work may or may not have begun.
        """
        call: Call[T] = Call(self.call_soon)
        try:
            self._hand_over(work, call)
            call.outcome.exception()
        except BaseException:
            if not call.outcome.cancel():  # The work has begun.
                call.cancel_and_block()
            raise
        return call.outcome.result()

    def call_soon(self, act: Callable[..., object], *arguments: object) -> bool:
        """Have the thread call `act` in the caller's context. `False` if the thread has ended."""
        if self.is_lost:
            raise wrong_loop(
                "The bridge's thread is gone, because this process has forked or is exiting. "
                "Open a bridge after the fork, and close it before the exit."
            )
        try:
            self._token.run_sync_soon(copy_context().run, act, *arguments)
        except trio.RunFinishedError:
            return False
        return True

    def stop(self, *, wait: bool) -> None:
        self.call_soon(self._stopping.set)
        if wait:
            self._thread.join()

    def _hand_over(self, work: Callable[[], Awaitable[T]], call: Call[T]) -> None:
        def begin() -> None:
            if call.outcome.set_running_or_notify_cancel():
                nearest_portal(self._portal).start(work, call.scope, call.outcome)

        if not self.call_soon(begin):
            call.outcome.set_exception(closed())

    def _run(self, host_loop: asyncio.AbstractEventLoop | None, started: Future[Portal]) -> None:
        async def main() -> None:
            HOST_LOOP.set(host_loop)
            self._stopping = trio.Event()
            async with trio.open_nursery() as nursery:
                started.set_result(portal := Portal(nursery))
                await self._stopping.wait()
                portal.close()

        try:
            trio.run(main)
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)
