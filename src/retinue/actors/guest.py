"""trio as a guest of the caller's asyncio loop: one thread, and two schedulers that take turns.

A thread can have one trio run, so all its supervisors share a `Guest`. That begins with the first
call from asyncio into trio, and has ended when the last one returns. An open supervisor is such a
call, so nothing is left behind on the loop once it has closed.

Since there is one thread, asyncio code may call any sync method directly. Only waits cross, by way
of `crossings`. `loops` decides when they must, and imports this only then.
"""

from __future__ import annotations

import asyncio
import gc
import operator
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import Context
from functools import partial
from signal import SIGINT, default_int_handler, getsignal
from signal import signal as set_signal
from types import FrameType
from typing import Any, TypeVar, cast

import sniffio
import trio

from retinue.actors.crossings import AsyncioCall, Body, Call, until_done
from retinue.actors.portal import PORTAL, OwnerEndedError, Portal, nearest_portal, wrong_loop
from retinue.actors.tasks import Signal, current_variables
from retinue.actors.thread import HERE, in_trio
from retinue.errors import NotRunningError

T = TypeVar("T")

_ANOTHER_LOOP = (
    "A supervisor is open on another event loop, or this thread is running trio. Use a supervisor "
    "only on the loop that opened it, and close it before that loop ends. With pytest-asyncio, "
    "give the fixture and its tests the same loop_scope."
)


async def run_in_trio(work: Callable[[], Awaitable[T]], *, is_owned: bool = True) -> T:
    """Run `work` for an asyncio task. If `is_owned`, it is part of the call that task works for."""
    if _is_eager_step():
        await asyncio.sleep(0)  # If that call does not wait, it ends first, as on any other loop.
    guest = _guest_here()
    while not guest.is_open:
        await guest.wait_for_change()
        guest = _guest_here()
    return await guest.run(work, is_owned)


def _is_eager_step() -> bool:
    """Whether a task factory is running this task in the middle of the call that started it."""
    holder = (portal := PORTAL.get()) and portal.holder
    if not isinstance(holder, asyncio.Task) or holder is asyncio.current_task(holder.get_loop()):
        return False
    return bool(getattr(holder.get_coro(), "cr_running", False))


def _running_loop() -> asyncio.AbstractEventLoop:
    if (loop := asyncio._get_running_loop()) is None:
        raise wrong_loop("Retinue runs under asyncio or trio. From plain code, use a Bridge.")
    return loop


def _guest_here() -> Guest:
    loop, guest = _running_loop(), HERE.guest
    if guest is None and not trio.lowlevel.in_trio_run():
        return Guest(loop)
    if not isinstance(guest, Guest) or guest.loop is not loop:
        raise wrong_loop(_ANOTHER_LOOP)
    return guest


class Guest:
    """The trio run of a thread whose loop is asyncio's. `thread.Host` describes its methods."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.is_open = False
        self.keepers: set[asyncio.Task[None]] = set()
        """The tasks of the open blocks. Only what cancels every task on the loop cancels one."""
        self._portal: Portal
        self._users = 0
        self._outcomes: set[Future[Any]] = set()
        self._is_stopping = False
        self._awake = Signal()
        self._owes_step = True
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._take_sigint()
        variables = Context()  # If not, the first supervisor's variables would reach all the rest.
        Context().run(
            trio.lowlevel.start_guest_run,
            self._main,
            run_sync_soon_threadsafe=partial(self._call_soon_threadsafe, variables),
            run_sync_soon_not_threadsafe=partial(loop.call_soon, context=variables),
            done_callback=self._done,
            host_uses_signal_set_wakeup_fd=True,  # If not, asyncio's signal handlers never run.
        )
        HERE.guest = self

    # From asyncio into trio

    async def wait_for_change(self) -> None:
        """Wait until this guest has started or, if it is stopping, until it has ended."""
        if self._is_stopping:
            await until_done(self._ended)
            return
        self._users += 1
        try:
            await until_done(self._started)
        except asyncio.CancelledError:
            await self._leave()
            raise
        self._users -= 1

    async def run(self, work: Callable[[], Awaitable[T]], is_owned: bool) -> T:
        call: Call[T] = Call(operator.call)
        self._users += 1
        self._outcomes.add(call.outcome)
        portal = nearest_portal(self._portal) if is_owned else self._portal
        if portal is not self._portal and portal.holder is not asyncio.current_task():
            work = partial(_in_the_background, work)
        portal.start(partial(self._then_stay_awake, work), call.scope, call.outcome)
        try:
            return await call.wait()
        finally:
            self._outcomes.discard(call.outcome)
            del call  # An error's traceback holds this frame.
            if asyncio._get_running_loop() is self.loop:  # If not, this is the garbage collector.
                await self._leave()

    def takes_waits(self) -> bool:
        portal = PORTAL.get()
        return asyncio._get_running_loop() is self.loop and not (portal and portal.is_open)

    async def wait(self, signal: Signal, abort: Callable[[], object] | None = None) -> None:
        def wake() -> None:
            if not outcome.done():
                outcome.set_result(None)
                if abort is not None:  # One who asks is likely to ask again.
                    self._stay_awake()

        outcome: Future[None] = Future()
        signal[wake] = None
        self._outcomes.add(outcome)
        try:
            await until_done(outcome, abort or wake)
            outcome.result()
        finally:
            signal.pop(wake, None)
            self._outcomes.discard(outcome)

    async def _then_stay_awake(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        finally:
            self._stay_awake()

    async def _leave(self) -> None:
        self._users -= 1
        if not self._users and not self._ended.done():
            self.is_open, self._is_stopping = False, True
            self._awake.notify()
            await until_done(self._ended)

    # From trio into asyncio

    async def call(self, function: Callable[[], Any]) -> Any:
        call = AsyncioCall(self.loop, function, await current_variables(), self._is_closing)
        self._stay_awake()
        try:
            return await call.run()
        except asyncio.CancelledError:
            if self._is_closing():
                raise _LoopClosing from None
            raise

    def has_timer(self, is_ours: Callable[[Context], bool]) -> bool:
        return any(map(is_ours, _pending(self.loop, (list, set))))

    def has_callback(self, is_ours: Callable[[Context], bool]) -> bool:
        return any(map(is_ours, _pending(self.loop, (deque,))))

    def _is_closing(self) -> bool:
        return any(keeper.cancelling() for keeper in self.keepers)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        library, sniffio.thread_local.name = sniffio.thread_local.name, "asyncio"
        token = PORTAL.set(None)
        try:
            yield
        finally:
            PORTAL.reset(token)
            sniffio.thread_local.name = library

    def _stay_awake(self) -> None:
        """Give trio one more step, since the other side is likely to be back by then.

        With nothing to run, trio waits in a thread, and to wake it costs as much as a whole turn.
        """
        self._owes_step = not self._awake  # The main task may be due in this very step.
        self._awake.notify()

    # The run itself

    async def _main(self) -> None:
        async with trio.open_nursery() as nursery:
            self._portal, self.is_open = Portal(nursery), True
            self._started.set_result(None)
            while not self._is_stopping:
                owes_step, self._owes_step = self._owes_step, False
                await (trio.lowlevel.checkpoint() if owes_step else self._awake.wait())

    def _call_soon_threadsafe(self, variables: Context, step: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop was closed with a supervisor still open.
            self.loop.call_soon_threadsafe(step, context=variables)

    def _done(self, result: Any) -> None:
        """This comes early only if trio itself has failed. Even then, nobody is left waiting."""
        HERE.guest, self.is_open = None, False
        if getsignal(SIGINT) == self._on_sigint:
            set_signal(SIGINT, default_int_handler)
        for outcome in self._outcomes:
            if not outcome.done():
                outcome.set_exception(NotRunningError("The supervisor's trio run has failed."))
        for stage in (self._started, self._ended):
            if not stage.done():
                stage.set_result(None)
        result.unwrap()

    def _take_sigint(self) -> None:
        """Where Ctrl-C has no handler, trio would take it away from the program for itself."""
        is_default = getsignal(SIGINT) is default_int_handler
        if is_default and threading.current_thread() is threading.main_thread():
            set_signal(SIGINT, self._on_sigint)

    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        """Raise as Python does, but never in the middle of one of trio's steps."""
        if not in_trio():
            raise KeyboardInterrupt
        self.loop.call_soon_threadsafe(default_int_handler, number, frame)


async def _in_the_background(work: Callable[[], Awaitable[T]]) -> T:
    """The work of a task that users' code has started, which does not stand for that code."""
    PORTAL.set(None)
    return await work()


def _pending(loop: asyncio.AbstractEventLoop, kinds: tuple[type, ...]) -> Iterator[Context]:
    """The variables of the handles that a loop keeps in containers of these kinds.

    No loop offers that, and uvloop hides its fields from all but the garbage collector. Both have
    a deque of callbacks. The timers are in a list in asyncio, and in a set in uvloop.
    """
    for field in (*gc.get_referents(loop), *vars(loop).values()):
        for handle in list(field) if type(field) in kinds else ():
            if type(handle).__name__ in ("Handle", "TimerHandle") and not handle.cancelled():
                yield from (each for each in gc.get_referents(handle) if type(each) is Context)


class _LoopClosing(SystemExit):
    """Ends a call whose task the closing loop has cancelled.

    As after `sys.exit()`, that is no failure of the call, and a stored turn is handed on.
    """


class Block:
    """Lets asyncio code enter and leave a context manager of trio's, even in two different tasks.

    The whole `async with` is one call into trio, which a task of its own, the keeper, waits for. A
    closing loop cancels that task, so even a block that nobody leaves does not outlive its loop.
    """

    def __init__(self, manager: AbstractAsyncContextManager[object]) -> None:
        self._manager = manager
        self._scope = trio.CancelScope()
        self._leaving = trio.Event()
        self._opened: Future[None] = Future()
        self._outcome: Future[None] = Future()
        self._failure: BaseException | None = None

    async def __aenter__(self) -> None:
        loop = _running_loop()
        self._keeper = asyncio.Task(self._keep(), loop=loop, name="retinue-supervisor")
        self._keeper.add_done_callback(self._end)
        try:
            await until_done(self._opened, self._scope.cancel)
        except asyncio.CancelledError:
            self._scope.cancel()
            await until_done(self._outcome)
            raise
        if self._outcome.done():
            self._outcome.result()
            raise asyncio.CancelledError
        self._body = Body(self._outcome)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._body.leave()
        if isinstance(error, GeneratorExit) and asyncio._get_running_loop() is None:
            return  # The garbage collector is closing a task that will never run again.
        if not self._outcome.done():
            if _running_loop() is not self._keeper.get_loop():
                raise wrong_loop(_ANOTHER_LOOP)
            self._leaving.set() if error is None else self._scope.cancel()
        try:
            await until_done(self._outcome, self._scope.cancel)
        finally:
            # A generator that a tool drops is closed after its call has ended, and loses nothing.
            is_dropped = kind is GeneratorExit and isinstance(self._failure, OwnerEndedError)
            if self._outcome.done() and not is_dropped:
                self._outcome.result()  # As in a task group, a failure wins over a cancel.

    async def _keep(self) -> None:
        try:
            await run_in_trio(self._stay)
        except Exception as error:
            self._failure = self._failure or error

    async def _stay(self) -> None:
        keepers = cast(Guest, HERE.guest).keepers
        keepers.add(self._keeper)
        try:
            with self._scope, suppress(_LoopClosing):
                async with self._manager:
                    self._opened.set_result(None)
                    await self._leaving.wait()
        except trio.Cancelled:
            raise
        except BaseException as error:
            self._failure = error
        finally:
            keepers.remove(self._keeper)

    def _end(self, _: object) -> None:
        if self._failure is None:
            self._outcome.set_result(None)
        else:
            self._outcome.set_exception(self._failure)
        if not self._opened.done():
            self._opened.set_result(None)
