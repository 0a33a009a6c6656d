"""The interface of a store, and the one queue through which a process uses it.

A store holds what must outlive a process: inboxes, journals, leases and outcomes. It sees only
names and opaque bytes. `ops.py` lists what can be asked of it. Every store gives the same answers,
so no code above this package asks which store it has.

**Who calls what.** A supervisor has one `Store` and one `Link`, and runs a task for each. All other
code gives operations to the link. The link takes all that waits as one batch, and is the only
caller of `Store.execute`. One batch is one transaction, so many turns share one fsync, and a batch
grows with the load where a queue of single writes would fall behind.

**What always holds.**

- An answer is given only once its operation is durable, and a batch takes effect whole or not at
  all. So a crash leaves each turn as it was after one of its writes.
- Only one batch is under way at a time, so operations take effect in the order of their submission.
  Only renewals go ahead of the rest, or a backlog would cost live workers their leases. Where a
  batch can wait for a lock, they have a link and a connection of their own.
- An operation that has been submitted goes on if its caller is cancelled. A caller that must know
  what became of it passes a callback to `submit`.
- After `STORE_UNAVAILABLE`, nobody knows whether the batch took effect. The link tries it again
  under the same number, and the store makes it take effect once. When the link's patience ends, the
  callers get the error, and the outcome stays unknown. A pause of the loop uses up no patience.
- Processes exclude each other by leases alone. A turn's write shows its lease's token, which the
  store checks in the same transaction. So a worker that was paused can do no harm when it wakes.

**Notices** tell a process that something has changed, so that it need not keep asking. They are
only hints, and the truth is always in the store. A store that may have lost some sends `Missed`,
and the process then reads again all that it waits for.
"""

import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cache
from itertools import count
from typing import Any, Generic, TypeVar, cast, get_args

import attrs
import msgspec
import trio

from retinue.actors.root import logger
from retinue.actors.tasks import Signal, start_task
from retinue.errors import NotRunningError, RetinueError
from retinue.pauses import Patience, awake_time, noticing_pauses
from retinue.stores.format_1.reading import Reader, Upgrade
from retinue.stores.ops import BATCH_BYTES, Missed, Notice, Op, Renew

R = TypeVar("R")

FORMAT = 2
RETENTION = 7 * 24 * 3600
MAX_BATCH = 512

LATE_SECONDS = 3600.0
"""A store knows a batch that it has run for this long past the link's patience."""

LATER = object()
"""In place of the answer to a renewal, this has it tried again in a moment."""

_LATER_SECONDS = 0.005
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5

# Once a shutdown is out of time, each batch still gets this long, which a healthy store needs.
_LAST_SECONDS = 2.0
_LAST_BYTES_A_SECOND = 4_000_000


@attrs.frozen
class Timing:
    """In seconds: how long a lease lasts, a write is retried, and a settled handle is kept."""

    lease: float = 10.0
    patience: float = 30.0
    retention: float = RETENTION


class Store(ABC):
    """One process's connection. It runs one batch at a time."""

    durable = True
    """Whether its data outlives the process, and other processes can share it."""

    renews_apart = False
    """Whether renewals go to `renew`, even while a batch is under way."""

    max_send_mib = 200
    """The size of the largest send that it takes."""

    upgrade: Upgrade | None = None
    """With this, `run` migrates a store of format 1."""

    def __init__(self, timing: Timing, notify: Callable[[Notice], None]) -> None:
        self.timing = timing
        self.notify = notify
        # Notices are addressed to this name. It also tells others how long our leases last.
        self.process = f"{os.urandom(8).hex()}+{timing.lease}"

    @abstractmethod
    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Connect, check the format and the settings, and report that the task has started.

        Then pass on other processes' notices through any outage, and close when cancelled.
        """

    @abstractmethod
    async def exists(self) -> bool:
        """Whether `run` would find something there, and not make a new store."""

    def as_format_1(self) -> AbstractAsyncContextManager[Reader | None]:
        """In place of `run`, read a store that exists, if it has format 1."""
        return nullcontext()

    @abstractmethod
    async def execute(self, number: int, ops: Sequence[Op[Any]]) -> list[Any]:
        """Do the operations in order, atomically and durably, and return their answers.

        A store that is taking long may do and answer only the first few, but at least one.

        After `unavailable`, the same batch may be tried again under the same `number`. It then
        takes effect once, and never after a batch with a higher number.
        """

    async def renew(self, ops: Sequence[Renew]) -> list[Any]:
        """Answer each without waiting for a lock, or else with `LATER`."""
        raise NotImplementedError

    async def erase(self) -> None:  # noqa: B027
        """Remove from the store's own files every copy of what has been deleted so far."""


@cache
def answer_decoder(operation: Any) -> msgspec.msgpack.Decoder[Any]:
    """A decoder for the answer's type, which is the `R` of the operation's base, `Op[R]`."""
    return msgspec.msgpack.Decoder(get_args(operation.__orig_bases__[0])[0])


def read_notice(data: bytes) -> Notice:
    """A notice is only a hint, so one that cannot be read is made up for by reading the store."""
    try:
        notice: Notice = msgspec.msgpack.decode(data, type=Notice)
    except (ValueError, TypeError, RecursionError):
        return Missed()
    return notice


def unavailable(store: str, cause: object) -> RetinueError:
    """A fault that may pass. Whether the write took effect is unknown."""
    return RetinueError(f"The store {store} is unavailable: {cause}", code="STORE_UNAVAILABLE")


def unreadable(store: str, cause: object) -> RetinueError:
    return RetinueError(
        f"The store {store} is corrupt, or is not Retinue's: {cause}. Restore a backup, or name "
        "another store.",
        code="STORE_CORRUPT",
    )


def too_new(store: str, version: object) -> RetinueError:
    return RetinueError(
        f"The store {store} has format {version}, and this Retinue reads {FORMAT}. Nothing was "
        "changed. Upgrade Retinue.",
        code="STORE_FORMAT",
    )


class Call(Generic[R]):
    """An operation on its way. It goes on whatever becomes of those who wait for it."""

    __slots__ = (
        "_signal", "_then", "answer", "deadline", "done", "error", "op", "sent_at", "sent_awake",
    )  # fmt: skip

    answer: R
    sent_at: float
    """When it left the queue, which is before the store saw it."""
    sent_awake: float
    """The same moment in awake time, which is also the clock of `deadline`."""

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
        """Wait for the answer. A whole batch shares one error, so each caller raises a copy."""
        while not self.done:
            await self._signal.wait()
        if self.error is not None:
            raise RetinueError(self.error.message, code=self.error.code)
        return self.answer


class Link:
    """The queue of operations to one store, which `run` sends in batches."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._queue: deque[Call[Any]] = deque()
        self._renewals: deque[Call[Any]] = deque()
        self._batch: list[Call[Any]] = []
        self._work = Signal()
        self._closed = False
        self._hurry_at = math.inf
        self._attempts: Patience | None = None  # It surrounds all attempts at the current batch.
        self._apart = self._link_for_renewals()

    def _link_for_renewals(self) -> "Link | None":
        return _Renewals(self.store) if self.store.renews_apart else None

    @property
    def is_closed(self) -> bool:
        return self._closed

    def submit(self, op: Op[R], then: Callable[[Call[R]], None] | None = None) -> Call[R]:
        """Queue an operation. `then` is called as soon as it has its answer or its error."""
        if self._closed:
            raise NotRunningError("The supervisor has ended. Use it inside its `async with`.")
        call = Call(op, awake_time() + self.store.timing.patience, then)
        link = self._apart if self._apart is not None and type(op) is Renew else self
        link._queue_for(op).append(call)
        link._work.notify()
        return call

    def _queue_for(self, op: Op[Any]) -> deque[Call[Any]]:
        return self._renewals if type(op) is Renew else self._queue

    def insist(self, op: Op[Any]) -> None:
        """Submit an operation that nobody awaits, and retry it through an outage of any length."""

        def retry(call: Call[Any]) -> None:
            if call.error is not None and call.error.code == "STORE_UNAVAILABLE":
                self.insist(op)

        if not self._closed:
            self.submit(op, retry)

    async def do(self, op: Op[R]) -> R:
        """Submit an operation and wait for its answer."""
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self.submit(op).get()

    def hurry(self, deadline: float) -> None:
        """Past `deadline`, `run` returns as soon as the store keeps a batch waiting."""
        self._hurry_at = min(self._hurry_at, deadline)
        if self._batch and self._attempts:
            self._attempts.restart(self._time_left())

    def _time_left(self) -> float:
        """How long it is until a shutdown gives up on the current batch."""
        if self._hurry_at == math.inf:
            return math.inf
        size = sum(call.op.size for call in self._batch)
        last = self._batch[0].sent_awake + _LAST_SECONDS + size / _LAST_BYTES_A_SECOND
        return max(self._hurry_at - trio.current_time(), last - awake_time(), 0)

    async def run(self) -> None:
        """Send batches until cancelled, or until `hurry` ends it."""
        timing = self.store.timing
        with noticing_pauses(
            min(timing.patience, timing.lease) if self.store.durable else math.inf
        ):
            async with trio.open_nursery() as nursery:
                if self._apart is not None:
                    start_task(nursery, self._apart._send_batches)
                await self._send_batches()
                nursery.cancel_scope.cancel()

    async def _send_batches(self) -> None:
        for number in count(1):
            while not (self._queue or self._renewals):
                await self._work.wait()
                await trio.lowlevel.checkpoint()  # Tasks that woke with us may add to the batch.
            self._batch = batch = self._take()
            try:
                with Patience(self._time_left()) as self._attempts:
                    answers = await self._execute(number, batch)
            except RetinueError as error:
                self._fail(error)
            else:
                if self._attempts.scope.cancelled_caught:
                    return
                self._batch = []
                # What a slow store left undone goes first in the next batch.
                for call in reversed(batch[len(answers) :]):
                    self._queue_for(call.op).appendleft(call)
                for call, answer in zip(batch, answers, strict=False):
                    if answer is LATER:
                        self._renewals.append(call)
                    else:
                        call.finish(answer, None)

    def _take(self) -> list[Call[Any]]:
        batch: list[Call[Any]] = []
        size, now, awake = 0, trio.current_time(), awake_time()
        for queue in (self._renewals, self._queue):  # Each has a share, so neither starves.
            for _ in range(min(len(queue), MAX_BATCH)):
                if size < BATCH_BYTES:
                    batch.append(call := queue.popleft())
                    size, call.sent_at, call.sent_awake = size + call.op.size, now, awake
        return batch

    async def _execute(self, number: int, batch: list[Call[Any]]) -> list[Any]:
        """Try the batch until it is answered, or until its last call has waited long enough."""
        ops, logged, pause = [call.op for call in batch], set(), _FIRST_PAUSE_SECONDS
        forgotten_at = batch[0].sent_at + self.store.timing.patience + LATE_SECONDS
        while True:
            try:
                return await self._attempt(number, ops)
            except RetinueError as error:
                if error.message not in logged:
                    logged.add(error.message)
                    logger.warning("%s", error.message)
                if error.code != "STORE_UNAVAILABLE" or awake_time() >= batch[-1].deadline:
                    raise
                await trio.sleep(pause)
                if trio.current_time() > forgotten_at:  # Another try might take effect twice.
                    raise
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _attempt(self, number: int, ops: list[Any]) -> list[Any]:
        return await self.store.execute(number, ops)

    def _fail(self, error: RetinueError) -> None:
        """Fail the batch, and all that has waited as long as it may."""
        failed, self._batch, now = self._batch, [], awake_time()
        for queue in (self._renewals, self._queue):
            while queue and (self._closed or queue[0].deadline <= now):
                failed.append(queue.popleft())
        for call in failed:
            call.finish(None, error)

    async def flush(self) -> None:
        """Wait until all that has been submitted so far is answered, or has failed."""
        if calls := self._queue or self._batch:
            await calls[-1]._signal.wait()

    def close(self, error: RetinueError) -> None:
        """Fail all that still waits, and refuse more. Call this once `run` has ended."""
        self._closed = True
        self._fail(error)
        if self._apart is not None:
            self._apart.close(error)


class _Renewals(Link):
    """The queue of renewals to a store that takes them apart."""

    _was_put_off = False

    def _link_for_renewals(self) -> None:
        return None

    async def _attempt(self, number: int, ops: list[Any]) -> list[Any]:
        if self._was_put_off:
            await trio.sleep(_LATER_SECONDS)
        answers = await self.store.renew(ops)
        self._was_put_off = any(answer is LATER for answer in answers)
        return answers
