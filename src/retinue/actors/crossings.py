"""Calls between asyncio and trio, in both directions, on one thread or across two.

Either way the caller owns the work. If the caller is cancelled, it cancels the work at once, and
waits until that has unwound (G2). On one thread the cancel passes without a trip through either
loop, so an abort reaches a child beneath any number of crossings before anything else can run.

This is imported only by programs that use asyncio or a bridge.
"""

import asyncio
import inspect
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import Context
from typing import Any, Generic, NoReturn, TypeVar

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from retinue.actors.portal import PORTAL, Portal

T = TypeVar("T")

Loop = asyncio.AbstractEventLoop


def on_loop(loop: Loop, act: Callable[[], object]) -> None:
    """Call `act` in the loop's thread: now if this is it, and never if the loop is closed."""
    if asyncio._get_running_loop() is loop:
        act()
    else:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(act)


# asyncio waits for trio


class Call(Generic[T]):
    """Work in a portal. `in_trio` calls a function in the thread where that runs."""

    def __init__(self, in_trio: Callable[[Callable[[], None]], object]) -> None:
        self.scope = trio.CancelScope()
        self.outcome: Future[T] = _Outcome()
        self._in_trio = in_trio

    def cancel(self) -> None:
        self._in_trio(self.scope.cancel)

    async def wait(self) -> T:
        await until_done(self.outcome, self.cancel)
        return self.outcome.result()

    def block(self) -> T:
        try:
            self.outcome.exception()
        except BaseException:
            self.cancel_and_block()
            raise
        return self.outcome.result()

    def cancel_and_block(self) -> None:
        """What follows Ctrl-C. A second Ctrl-C ends this wait too."""
        self.cancel()
        self.outcome.exception()


class _Outcome(Future[T]):
    def result(self, timeout: float | None = None) -> T:
        """`Future` gives `None` for an error that is false, such as one with a length of zero."""
        if (error := self.exception(timeout)) is None:
            return super().result()
        try:
            raise error
        finally:
            del self, error  # Its traceback holds this frame.


async def until_done(outcome: Future[Any], on_cancel: Callable[[], object] = lambda: None) -> None:
    """Wait in an asyncio task. A cancel calls `on_cancel`, and is held back until the end."""
    try:
        await _Waiter(outcome, on_cancel)
    except asyncio.CancelledError:
        # anyio's scopes cancel anew on every pass of the loop, which would spin without a shield.
        anyio = sys.modules.get("anyio")
        with anyio.CancelScope(shield=True) if anyio else nullcontext():
            while not outcome.done():
                with suppress(asyncio.CancelledError):
                    await _Waiter(outcome, on_cancel)
        raise


class _Waiter(asyncio.Future[None]):
    """A task's `cancel` calls that of the future which it awaits, so this hears of it at once."""

    def __init__(self, outcome: Future[Any], on_cancel: Callable[[], object]) -> None:
        super().__init__()
        self._on_cancel = on_cancel
        outcome.add_done_callback(lambda _: on_loop(self.get_loop(), self._wake))

    def cancel(self, msg: object = None) -> bool:
        if is_cancelled := super().cancel(msg):
            self._on_cancel()
        return is_cancelled

    def _wake(self) -> None:
        if not self.done():
            self.set_result(None)


class Body:
    """The asyncio task inside an `async with`, which is cancelled if `outcome` is a failure."""

    def __init__(self, outcome: Future[Any]) -> None:
        self._task, self._is_cancelled = asyncio.current_task(), False
        self._outcome, loop = outcome, asyncio.get_running_loop()
        outcome.add_done_callback(lambda _: on_loop(loop, self._cancel))

    def leave(self) -> None:
        task, self._task = self._task, None
        if task is not None and self._is_cancelled:
            task.uncancel()

    def _cancel(self) -> None:
        if self._task is not None and self._outcome.exception() is not None:
            self._is_cancelled = self._task.cancel()


# trio waits for asyncio


class AsyncioCall:
    """A sync or async function in an asyncio task of its own, with a portal for what it asks.

    The task runs in `variables`. `is_closing` says whether the loop has cancelled all its tasks.
    """

    def __init__(
        self,
        loop: Loop,
        function: Callable[[], Any],
        variables: Context,
        is_closing: Callable[[], bool] = lambda: False,
    ) -> None:
        self._variables = variables
        self._loop = loop
        self._function = function
        self._is_closing = is_closing
        self._task: asyncio.Task[None] | None = None
        self._has_begun = self._is_cancelled = False
        self._waiter: Task | None = None
        self._raise_cancel: Callable[[], NoReturn] | None = None
        self._value: Any = None
        self._error: BaseException | None = None

    async def run(self) -> Any:
        """What the function returns or raises, even after a cancel.

        If anyone but this trio task cancels it, that raises asyncio's `CancelledError`.
        """
        self._portal = portal = Portal(None, self._wake)
        on_loop(self._loop, self._start)
        await self._wait()
        if portal.early:
            async with trio.open_nursery() as nursery:
                portal.attach(nursery)
                if portal.is_open:
                    await self._wait()
                nursery.cancel_scope.shield = True
        error, self._error = self._error, None
        if error is None:
            return self._value
        if isinstance(error, asyncio.CancelledError):
            if self._raise_cancel is not None:
                self._raise_cancel()
            # A closing loop cancels all its tasks. This lets the supervisor hear of that first.
            await trio.lowlevel.checkpoint()
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.

    def abandon(self) -> None:
        """Stop waiting, because the loop is closed."""
        self._end(None, asyncio.CancelledError())

    def _start(self) -> None:
        # The loop's task factory may be eager, and would then run the first step inside trio.
        self._task = asyncio.Task(self._work(), loop=self._loop, context=self._variables)
        self._task.add_done_callback(self._never_began)
        self._portal.holder = self._task

    async def _work(self) -> None:
        assert self._task is not None
        self._task.remove_done_callback(self._never_began)
        self._has_begun = True
        if self._is_cancelled:
            self._task.cancel()
        token = PORTAL.set(self._portal)
        try:
            value = self._function()
            if inspect.isawaitable(value):
                value = await _watching(value, self._loop)
        except BaseException as error:  # Out of a task, `SystemExit` would stop the loop itself.
            if asyncio._get_running_loop() is not self._loop:
                raise  # The garbage collector is closing a task that will never run again.
            PORTAL.reset(token)
            self._in_trio(None, error)
        else:
            PORTAL.reset(token)
            self._in_trio(value, None)

    def _never_began(self, _: object) -> None:
        self._in_trio(None, asyncio.CancelledError())

    def _in_trio(self, value: Any, error: BaseException | None) -> None:
        token = self._portal.token
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
            self._end(value, error)
        else:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(self._end, value, error)

    def _end(self, value: Any, error: BaseException | None) -> None:
        if self._portal.is_open:
            self._value, self._error = value, error
            self._portal.close()
            self._wake()

    def _wait(self) -> Awaitable[object]:
        self._waiter = current_task()
        return wait_task_rescheduled(self._abort)

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            reschedule(waiter)

    def _abort(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        if self._raise_cancel is None:  # asyncio code expects one cancel, and then to clean up.
            self._raise_cancel = raise_cancel
            on_loop(self._loop, self._cancel)
        return Abort.FAILED

    def _cancel(self) -> None:
        """The call is counted by now. So as under trio, it begins, and stops at its first wait."""
        self._is_cancelled, task = True, self._task
        if task and self._has_begun and not (task.cancelling() and self._is_closing()):
            task.cancel()


@types.coroutine
def _watching(work: Awaitable[T], loop: Loop) -> Generator[Any, Any, T]:
    """Await `work`. If asyncio refuses what that awaits, raise the refusal even if it is caught."""
    steps = _awaiting(work)
    error: BaseException | None = None
    refusal: BaseException | None = None
    while True:
        try:
            request = steps.send(None) if error is None else steps.throw(error)
        except Exception as end:
            if refusal is not None:
                raise refusal from None
            if not isinstance(end, StopIteration):
                raise
            value: T = end.value
            return value
        finally:
            error = None  # Its traceback holds this frame.
        is_own = request is None or (asyncio.isfuture(request) and request.get_loop() is loop)
        try:
            yield request
        except BaseException as thrown:
            error = thrown
            if not is_own and isinstance(thrown, RuntimeError):
                refusal = thrown


async def _awaiting(work: Awaitable[T]) -> T:
    return await work
