"""The one queue to a store. All that waits goes in one batch, so many writes share one fsync."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, Generic, TypeVar, cast

import trio

from retinue.actors.cell import logger
from retinue.actors.signal import Signal
from retinue.errors import NotRunningError, RetinueError
from retinue.stores.ops import BATCH_BYTES, Op
from retinue.stores.store import Store

R = TypeVar("R")

MAX_BATCH = 512


class Call(Generic[R]):
    """An operation on its way. It goes on whatever becomes of those who wait for it."""

    __slots__ = ("_signal", "_then", "answer", "deadline", "done", "error", "op")

    answer: R

    def __init__(self, op: Op[R], deadline: float, then: "Callable[[Call[R]], None] | None"):
        self.op = op
        self.deadline = deadline
        self.done = False
        self.error: RetinueError | None = None
        self._then = then
        self._signal = Signal()

    def finish(self, answer: Any, error: RetinueError | None) -> None:
        self.done, self.answer, self.error = True, cast(R, answer), error
        self._signal.notify()
        if self._then is not None:
            self._then(self)

    async def get(self) -> R:
        while not self.done:
            await self._signal.wait()
        if self.error is not None:
            raise RetinueError(self.error.message, code=self.error.code)
        return self.answer


class Link:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._queue: deque[Call[Any]] = deque()
        self._batch: list[Call[Any]] = []
        self._work = Signal()
        self._closed = False

    def submit(self, op: Op[R], then: Callable[[Call[R]], None] | None = None) -> Call[R]:
        """Operations take effect in the order of these calls."""
        if self._closed:
            raise NotRunningError("The supervisor has ended. Use it inside its `async with`.")
        call = Call(op, trio.current_time() + self.store.timing.patience, then)
        self._queue.append(call)
        self._work.notify()
        return call

    async def do(self, op: Op[R]) -> R:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self.submit(op).get()

    async def run(self) -> None:
        for number in count(1):
            while not self._queue:
                await self._work.wait()
            self._batch = batch = self._take()
            try:
                answers = await self._execute(number, batch)
            except RetinueError as error:
                self._fail(error)
            else:
                self._batch = []
                for call, answer in zip(batch, answers, strict=True):
                    call.finish(answer, None)

    def _take(self) -> list[Call[Any]]:
        batch: list[Call[Any]] = []
        size = 0
        while self._queue and len(batch) < MAX_BATCH and size < BATCH_BYTES:
            batch.append(call := self._queue.popleft())
            size += call.op.size
        return batch

    async def _execute(self, number: int, batch: list[Call[Any]]) -> list[Any]:
        ops = [call.op for call in batch]
        for attempt in count():
            try:
                return await self.store.execute(number, ops)
            except RetinueError as error:
                if attempt == 0:
                    logger.warning("%s", error.message)
                if error.code != "STORE_UNAVAILABLE" or trio.current_time() >= batch[-1].deadline:
                    raise
            await trio.sleep(min(0.02 * 2 ** min(attempt, 5), 0.5))
        raise AssertionError

    def _fail(self, error: RetinueError) -> None:
        """Fail the batch, and all that has waited as long as it may."""
        failed, self._batch, now = self._batch, [], trio.current_time()
        while self._queue and (self._closed or self._queue[0].deadline <= now):
            failed.append(self._queue.popleft())
        for call in failed:
            call.finish(None, error)

    async def flush(self) -> None:
        while calls := self._queue or self._batch:
            await calls[-1]._signal.wait()

    def close(self, error: RetinueError) -> None:
        """Call this once `run` has been cancelled."""
        self._closed = True
        self._fail(error)
