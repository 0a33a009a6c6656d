"""The bridge's trio thread, and the calls that are made into it."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Generic, TypeVar

import trio

from retinue.actors.elsewhere import wrong_loop
from retinue.actors.portal import PORTAL, Portal, closed, settle
from retinue.tools.loops import HOST_LOOP

T = TypeVar("T")


class TrioThread:
    def __init__(self, host_loop: asyncio.AbstractEventLoop | None) -> None:
        started: Future[Portal] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(host_loop, started), name="retinue-bridge", daemon=True
        )
        self._thread.start()
        self._portal = started.result()
        self._process = os.getpid()
        self.token = self._portal.token

    @property
    def is_lost(self) -> bool:
        """A fork or the interpreter's exit stops the thread dead, so a wait for it would hang."""
        return self._process != os.getpid() or sys.is_finalizing()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def run_sync(self, act: Callable[[], T]) -> T:
        """With the thread gone, nothing else touches its objects, so `act` runs right here."""
        outcome: Future[T] = Future()
        if self.is_current or not self.soon(settle, outcome, act):
            return act()
        return outcome.result()

    def start(self, work: Callable[[], Awaitable[T]]) -> "Call[T]":
        call: Call[T] = Call(self)
        self._hand_over(work, call)
        return call

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Start and block. The work can begin, and Ctrl-C come, before the hand-over returns."""
        call: Call[T] = Call(self)
        try:
            self._hand_over(work, call)
            call.outcome.exception()
        except BaseException:
            if not call.outcome.cancel():  # too late: it has begun
                call.cancel_and_block()
            raise
        return call.outcome.result()

    def soon(self, act: Callable[..., object], *arguments: object) -> bool:
        """Have the thread call `act`, with the caller's context variables."""
        if self.is_lost:
            raise wrong_loop(
                "The bridge's thread is gone, because this process has forked or is exiting. "
                "Open a bridge after the fork, and close it before the exit."
            )
        try:
            self.token.run_sync_soon(copy_context().run, act, *arguments)
        except trio.RunFinishedError:
            return False
        return True

    def stop(self, *, wait: bool) -> None:
        self.soon(self._stopping.set)
        if wait:
            self._thread.join()

    def _hand_over(self, work: Callable[[], Awaitable[T]], call: "Call[T]") -> None:
        def begin() -> None:
            if call.outcome.set_running_or_notify_cancel():
                self._nearest_portal().start(work, call.scope, call.outcome)

        if not self.soon(begin):
            call.outcome.set_exception(closed())

    def _nearest_portal(self) -> Portal:
        """That of the asyncio tool which is asking, or else the bridge's own."""
        portal = PORTAL.get()
        return portal if portal and portal.is_open and portal.token is self.token else self._portal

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


class Call(Generic[T]):
    """Work in the trio thread. Its waiter owns it: interrupted, it cancels it and waits on."""

    def __init__(self, thread: TrioThread) -> None:
        self.scope = trio.CancelScope()
        self.outcome: Future[T] = Future()
        self._thread = thread

    def cancel(self) -> None:
        self._thread.soon(self.scope.cancel)

    async def wait(self) -> T:
        done = asyncio.Event()
        self.when_done(asyncio.get_running_loop(), done.set)
        try:
            await done.wait()
        except asyncio.CancelledError:
            self.cancel()
            while not done.is_set():
                with suppress(asyncio.CancelledError):
                    await done.wait()
            raise
        return self.outcome.result()

    def block(self) -> T:
        try:
            self.outcome.exception()
        except BaseException:
            self.cancel_and_block()
            raise
        return self.outcome.result()

    def cancel_and_block(self) -> None:
        """After Ctrl-C. A second one does not wait."""
        self.cancel()
        self.outcome.exception()

    def when_done(self, loop: asyncio.AbstractEventLoop, act: Callable[[], object]) -> None:
        def tell(_: object) -> None:
            with suppress(RuntimeError):  # the loop is closed, so nobody waits
                loop.call_soon_threadsafe(act)

        self.outcome.add_done_callback(tell)
