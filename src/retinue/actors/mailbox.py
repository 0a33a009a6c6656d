"""The mailbox, and the one loop that serves every kind of actor.

A `Cell` is a spawned actor. `Cell.post` makes a `Job` of a message and queues it, and the cell's
task takes one job at a time and awaits what its `Behaviour` makes of it. These rules hold:

- A job ends only through `Job.settle`, exactly once (G1). If it is queued, an abort settles it on
  the spot. If it runs, only the loop does, in a `finally`, so its work has unwound by then (G2).
- An abort wins over whatever the work gives, and never waits: it marks the job and cancels the
  job's scope.
- A job that is asked on behalf of another has it as `parent`. Events and usage flow up that chain,
  and a cancel flows down it, since an `ask` that is cancelled aborts its job and waits for it.
- The mailbox lasts until `Cell.close`. A crash ends only the current life, which is one stay in
  the `lifespan`, so queued jobs wait for the next. What a crash means is up to the cell's `Parent`.

All of this runs on the supervisor's thread, and no change of state has an `await` in the middle.
"""

from __future__ import annotations

import enum
import itertools
import math
import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import Context, ContextVar, copy_context
from types import TracebackType
from typing import Any, NoReturn, Protocol, cast

import trio
from trio.lowlevel import (
    Abort,
    Task,
    checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
    wait_task_rescheduled,
)

from retinue.actors.handle import JobState
from retinue.actors.portal import PORTAL
from retinue.actors.root import Root, logger
from retinue.actors.tasks import ReusedScope, Signal, cancel_cascading, is_within, run_in
from retinue.actors.traces import current_trace, within
from retinue.actors.user_code import run_within, strays_as_errors
from retinue.actors.waits import Hold, Wait, Waiter
from retinue.errors import AbortError, DeadlockError, RetinueError, describe, leaves
from retinue.messages.events import ActorCrashed, ActorStarted, ActorStopped, Event
from retinue.messages.usage import NO_USAGE, Usage

DEFAULT_CAPACITY = 65_536
CALLER_CANCELLED = "the caller was cancelled"

# A lifespan that never ended would hang each restart, removal and shutdown in silence.
_LEAVE_SECONDS = 60

# A trip through the scheduler costs as much as a small message, so this many queued ones share one.
_MESSAGES_PER_YIELD = 8

_UNSET = object()


class Tally(Protocol):
    """Something that counts what a job spends, such as a budget."""

    def add(self, usage: Usage, by: str) -> None: ...


class Job:
    """One message on its way from `send` to its outcome. A `Handle` is its public face."""

    __slots__ = (
        "_changed", "_listeners", "_traceback", "_value", "aborted", "call_id", "cell", "error",
        "events", "finished", "id", "message", "parent", "path", "reason", "scope", "settled",
        "shielded", "state", "tallies", "trace", "usage", "variables", "work",
    )  # fmt: skip

    def __init__(self, cell: Cell, message: Any, caller: Caller | None) -> None:
        self.cell = cell
        self.message = message
        self.state: JobState = "queued"
        self.settled = False
        self.aborted = False
        self.reason: object = None
        self.scope: trio.CancelScope | None = None
        self.shielded: Collection[trio.CancelScope] = ()  # An abort reaches these behind a shield.
        self.work: Any = None  # The behaviour keeps its state for this job here, such as the turn.
        self.usage = NO_USAGE
        self.tallies: tuple[Tally, ...] = ()
        self.events: list[Event] = []
        self._changed: Signal | None = None
        self.finished = Signal()
        self._value: Any = None
        self.error: BaseException | None = None
        self._traceback: TracebackType | None = None
        self.parent: Job | None = None
        self.call_id: str | None = None
        self.path: tuple[str, ...] = cell.path
        self.id: str = (caller and caller.next_id()) or f"{_process}{next(_serials):x}"
        self.variables = copy_context()  # The work runs in a copy of its sender's context.
        self.trace = current_trace()
        self._listeners: tuple[Root, ...] = () if cell.root.on_event is None else (cell.root,)
        if caller is not None:
            if above := caller.job._listeners:
                self._listeners = tuple(dict.fromkeys(self._listeners + above))
            self.parent = caller.job
            self.call_id = caller.call_id or caller.job.call_id
            self.path = (*caller.job.path, cell.name)

    @property
    def changed(self) -> Signal:
        """Signals each event, and the end. It is made on first use, as few jobs need it."""
        if self._changed is None:
            self._changed = Signal()
        return self._changed

    def lineage(self) -> Iterator[Job]:
        """This job, then each one above it."""
        job: Job | None = self
        while job is not None:
            yield job
            job = job.parent

    async def accepted(self) -> None:
        await checkpoint()

    refresh = accepted

    def check_thread(self) -> None:
        self.cell.root.check_thread()

    async def wait(self, signal: Signal) -> None:
        with Wait(current_cell(), self, signal):
            await signal.wait()

    def needs(self) -> tuple[Cell, ...]:
        return () if self.settled else (self.cell,)

    def new_scope(self, deadline: float = math.inf) -> trio.CancelScope:
        """The scope for the job's work, which an abort cancels. Enter it before any `await`."""
        self.scope = trio.CancelScope(deadline=deadline)
        return self.scope

    def emit(self, event: Event) -> None:
        """Give an event to this job, to each job above it, and once to each one's supervisor."""
        job: Job | None = self
        while job is not None:
            job.events.append(event)
            if job._changed:
                job._changed.notify()
            job = job.parent
        for root in self._listeners:
            root.publish(event)

    def spend(self, usage: Usage, by: str) -> None:
        """Count what the agent named `by` has used, once here and once in each job above (G5)."""
        for tally in self.tallies:
            tally.add(usage, by)
        job: Job | None = self
        while job is not None:
            job.usage = usage if job.usage is NO_USAGE else job.usage + usage
            job = job.parent

    @enable_ki_protection
    def abort(self, reason: object) -> bool:
        """A queued job settles now, and a running one when its work has unwound (G2)."""
        if self.settled or self.aborted:
            return False
        self.cell.root.check_thread()
        self.aborted, self.reason = True, reason
        if self.state == "queued":
            del self.cell.mailbox[self]
            self.settle(None, None)
        elif self.scope is not None:
            for scope in (self.scope, *self.shielded):
                cancel_cascading(scope)
        return True

    def settle(self, value: Any, error: BaseException | None) -> None:
        """The only way for a job to end (G1). An abort wins over whatever the work gave."""
        if self.aborted:
            self.state, self.error = "aborted", self.cell.behaviour.abort_error(self)
        elif error is not None:
            self.state, self.error, self._traceback = "failed", error, error.__traceback__
        else:
            self.state, self._value = "done", value
        self.settled = True
        self.message = self.scope = self.work = self.trace = None
        del self.variables
        self.finished.notify()
        if self._changed:
            self._changed.notify()
        self.cell.root.job_settled()

    def outcome(self) -> Any:
        if self.error is not None:
            # Each waiter starts from the original traceback, not from the last waiter's.
            raise self.error.with_traceback(self._traceback)
        return self._value


class OwnersWait(Wait):
    """The wait of an `ask`, whose caller owns the job (G2).

    A cancel aborts the job at once, but is held back from the caller until the job has settled.
    """

    __slots__ = ("raise_cancel",)

    _awaited: Job

    def __init__(self, job: Job) -> None:
        Wait.__init__(self, current_cell(), job, job.finished)
        self.raise_cancel: Callable[[], NoReturn] | None = None

    def settled(self) -> Awaitable[object]:
        self._signal[self.task] = None
        return wait_task_rescheduled(self._cancelled)

    def _cancelled(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        self.raise_cancel = raise_cancel
        self._awaited.abort(CALLER_CANCELLED)
        return Abort.FAILED


class Caller:
    """On whose behalf the current code runs: a running job, or one tool call within it.

    It is found through a context variable, which spares users all forwarding code.
    """

    __slots__ = ("_asks", "call_id", "crash", "job", "task")

    def __init__(self, job: Job, call_id: str | None = None) -> None:
        self.job = job
        self.call_id = call_id
        self.task = current_task()
        self._asks = 0
        self.crash: tuple[BaseException, str] | None = None
        """The last error that crashed an actor which this caller had asked, and that actor."""

    def crashed_by(self, error: BaseException) -> str | None:
        """The name of the actor that `error` crashed, if this caller got it from an `ask`."""
        return self.crash[1] if self.crash and self.crash[0] is error else None

    def next_id(self) -> str | None:
        """The id of a call's next child. It derives from the call's, so a resume finds it again."""
        if self.call_id is None:
            return None
        self._asks += 1
        return f"{self.call_id}-{self._asks}"


# Between jobs, and in a lifespan, this holds the cell itself.
CALLER: ContextVar[Caller | Cell | None] = ContextVar("retinue.caller", default=None)


def current_caller() -> Caller | None:
    """The caller that must wait for the current task to end, if any.

    A task that a job starts in someone else's nursery inherits the variable but can outlive the
    job, so it works for nobody.
    """
    caller = CALLER.get()
    if not isinstance(caller, Caller):
        return None
    task = current_task()
    while task is not caller.task:
        nursery = task.parent_nursery
        if nursery is None or nursery in caller.job.cell.lifespan_nurseries:
            return None
        task = nursery.parent_task
    return caller


def current_cell() -> Cell | None:
    """The cell that is held up while the current task waits: by a job, or by its lifespan."""
    current = CALLER.get()
    if isinstance(current, Caller):
        return current.job.cell if current_caller() else None
    if current is None:
        return None
    task = current_task()
    if (portal := PORTAL.get()) is not None:  # Under asyncio, a lifespan asks through a portal.
        task = portal.owner_of(task)
    return current if current.task is task else None


class Behaviour(Protocol):
    """What the loop needs of a kind of actor."""

    @property
    def actor(self) -> object:
        """The object that users hold."""

    @property
    def rests(self) -> bool:
        """Whether it has no lifespan, and so needs no task while its mailbox is empty."""

    def lifespan(self) -> AbstractAsyncContextManager[object]: ...

    def work(self, job: Job) -> Coroutine[Any, Any, Any]:
        """Do the job, in a scope that is set as `job.scope` before the first `await`."""

    def abort_error(self, job: Job) -> AbortError: ...


class Parent(Protocol):
    """What the loop needs of the group that supervises a cell."""

    tallies: tuple[Tally, ...]

    def child_crashed(self, child: Cell, error: Exception, *, started: bool) -> None: ...

    def child_left(self, child: Cell) -> None: ...


class State(enum.Enum):
    """Where a cell is in its life. It has a task in the last three states."""

    STOPPED = enum.auto()
    """It has no life: before its first, between two, or after its last."""
    RESTING = enum.auto()
    """It is alive with no mail and no task, which halves its memory. A message starts a task."""
    STARTING = enum.auto()
    """Its task is entering the lifespan."""
    SERVING = enum.auto()
    """Its task is in the loop."""
    LEAVING = enum.auto()
    """It was dismissed. Its task finishes the running job, if any, and leaves the lifespan."""


# The loop tests these for each message, and to look up a member of an enum is slow.
_STOPPED, _RESTING, _STARTING, _SERVING, _LEAVING = State


class _Lifespan:
    """What a cell keeps for one life of an actor that has a lifespan."""

    __slots__ = ("job_scope", "nurseries", "pinned", "scope", "task")

    job_scope: ReusedScope

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.task: Task | None = None
        """The task that takes the jobs. Under asyncio it is beneath the cell's own."""
        self.nurseries: tuple[trio.Nursery, ...] = ()
        self.pinned: tuple[tuple[ContextVar[Any], Any], ...] = ()
        """The context variables that the lifespan has set."""

    def entered(self, before: Context) -> None:
        self.task = current_task()
        self.nurseries = tuple(self.task.child_nurseries)
        self.pinned = tuple(
            (variable, value)
            for variable, value in copy_context().items()
            if variable not in (CALLER, PORTAL) and before.get(variable, _UNSET) is not value
        )
        self.job_scope = ReusedScope()

    def leaving(self) -> None:
        self.scope.relative_deadline = _LEAVE_SECONDS
        self.job_scope.close()


class Cell(Waiter):
    """A spawned actor: its mailbox and its current life.

    A cell belongs either to a `parent`, which restarts it, or to the tool call that is its
    `owner`, in which case it has a single life.
    """

    __slots__ = (
        "_lifespan", "_signal", "behaviour", "capacity", "children", "closed", "mailbox", "owner",
        "parent", "path", "restarts", "root", "running", "state", "task", "variables",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        behaviour: Behaviour,
        root: Root,
        parent: Parent | None,
        owner: Caller | None,
        capacity: int,
    ) -> None:
        Waiter.__init__(self, name)
        self.behaviour = behaviour
        self.root = root
        self.parent = parent
        self.owner = owner
        self.path: tuple[str, ...] = (*owner.job.path, name) if owner else (name,)
        self.capacity = capacity
        self.mailbox: OrderedDict[Job, None] = OrderedDict()  # This queue can drop any entry.
        self.running: Job | None = None
        self.children: dict[Cell, None] = {}
        self.restarts = 0
        self.state = _STOPPED
        self.closed: str | None = None
        """Why the mailbox takes no more messages."""
        self.task: Task | None = None
        # Each life starts from the spawner's variables, not from those of whoever crashed.
        self.variables = copy_context()
        self._lifespan: _Lifespan | None = None
        self._signal = Signal()  # There is work for the loop, or the life has ended.

    @property
    def has_task(self) -> bool:
        return self.state is not _STOPPED and self.state is not _RESTING

    @property
    def gone(self) -> bool:
        return self.closed is not None and not self.has_task

    @property
    def lifespan_nurseries(self) -> tuple[trio.Nursery, ...]:
        return () if self._lifespan is None else self._lifespan.nurseries

    @property
    def serving_task(self) -> Task | None:
        return self.task if self._lifespan is None else self._lifespan.task

    @property
    def job_scope(self) -> ReusedScope:
        """A cheap scope for a job, if the actor does not rest."""
        assert self._lifespan is not None
        return self._lifespan.job_scope

    def needs(self) -> tuple[Cell]:
        """In the wait graph, a wait for this cell to leave needs only this cell."""
        return (self,)

    # The mailbox

    @enable_ki_protection
    def post(self, message: Any, caller: Caller | None) -> Job:
        job = Job(self, message, caller or self.owner)
        self.mailbox[job] = None
        self.root.unsettled += 1
        if self.state is _RESTING:
            self._start_task(_SERVING)
        elif self._signal:
            self._signal.notify()
        return job

    def clear(self, reason: object, *, keep_running: bool = False) -> int:
        if not (self.mailbox or self.running):
            return 0
        jobs = list(self.mailbox)
        if self.running is not None and not keep_running:
            jobs.append(self.running)
        return sum([job.abort(reason) for job in jobs])

    @enable_ki_protection
    def close(self, reason: str) -> None:
        """Refuse all further messages, and abort those already here."""
        if self.closed is None:
            self.closed = reason
            self.clear(reason)
            if not self.has_task:
                self._end()

    # Lives

    def start(self) -> None:
        if not self.behaviour.rests or self.root.on_event is not None:
            self._start_task(_STARTING)  # There is a lifespan to enter, or a start to announce.
        elif self.mailbox:
            self._start_task(_SERVING)
        else:
            self.state = _RESTING

    def hold(self, hold: Hold, reason: str) -> None:
        """Abort the running message, and keep the rest for the next life."""
        self.holds += (hold,)
        if self.running is not None:
            self.running.abort(reason)

    def release(self, hold: Hold) -> None:
        self.holds = tuple(other for other in self.holds if other is not hold)
        if not self.holds and self.closed is None:
            self.start()

    def dismiss(self) -> None:
        """Have the current life end once no message is running."""
        was, self.state = self.state, _LEAVING if self.has_task else _STOPPED
        if was is _STARTING or was is _SERVING:
            self._signal.notify()
        if was is _STARTING and self._lifespan is not None:
            self._lifespan.scope.cancel()

    async def leave(self) -> None:
        """End the current life, and wait until it has ended, unless it is waiting for us."""
        while self.has_task and self.task is None:
            await checkpoint()  # Let it begin, so that what it does is not up to the scheduler.
        self.dismiss()
        task = self.task
        try:
            while task is not None and self.task is task and not is_within(task):
                with Wait(current_cell(), self, self._signal):
                    await self._signal.wait()
        except DeadlockError:
            pass

    def _start_task(self, state: State) -> None:
        self.state = state
        if not self.behaviour.rests:
            self._lifespan = _Lifespan()
        start_soon: Callable[..., None] = self.root.nursery.start_soon
        self.variables.run(start_soon, self._live, state is _STARTING, name=self.name)

    @enable_ki_protection  # `start_task` would add a frame to each resumption of every message.
    async def _live(self, is_new: bool) -> None:
        """The cell's task. It starts a life if `is_new`, and otherwise wakes a resting one."""
        self.task = current_task()
        CALLER.set(self)
        lifespan = self._lifespan
        try:
            with strays_as_errors:
                if lifespan is None:
                    await self._serve(is_new)
                else:
                    with lifespan.scope:
                        await run_within(self.behaviour.lifespan, self._serve)
                    self._check_left(lifespan)
        except Exception as error:
            errors = leaves(error)  # A background task's failure comes wrapped by its nursery.
            self._crash(cast(Exception, errors[0]) if len(errors) == 1 else error)
        except BaseException as error:
            self.root.interrupt(error)
            self.close("the supervisor was interrupted")
        finally:
            self.state = _RESTING if lifespan is None and self.state is _SERVING else _STOPPED
            self.task = self._lifespan = None
            if self._signal:
                self._signal.notify()
            if self.closed is not None:
                self._end()

    def _check_left(self, lifespan: _Lifespan) -> None:
        if self.state is not _LEAVING:
            raise RuntimeError(f"The lifespan of {self.name!r} cancelled its own actor.")
        if lifespan.scope.cancelled_caught and trio.current_time() >= lifespan.scope.deadline:
            raise TimeoutError(
                f"The lifespan of {self.name!r} had not ended after {_LEAVE_SECONDS} seconds, and "
                "was cancelled. If it has background tasks, cancel them after its `yield`."
            )

    def _end(self) -> None:
        self.state = _STOPPED
        if self.parent is not None:
            self.parent.child_left(self)
        self._announce(ActorStopped, self.closed)
        del self.behaviour  # Now neither a cycle nor an old handle keeps the actor in memory.

    # The loop

    async def _serve(self, is_new: bool = True) -> None:
        if (lifespan := self._lifespan) is not None:
            lifespan.entered(self.variables)
        try:
            if is_new:
                if self.state is _STARTING:
                    self.state = _SERVING
                self._announce(ActorStarted, self.restarts)
            handled = 0
            while self.state is _SERVING:
                if self.mailbox and not self.holds:
                    await checkpoint_if_cancelled()  # If the lifespan failed, the job stays queued.
                    await self._handle(self.mailbox.popitem(last=False)[0])
                    handled += 1
                    if self.mailbox and handled % _MESSAGES_PER_YIELD == 0:
                        await checkpoint()
                elif lifespan is None:
                    return
                else:
                    await self._signal.wait()
        finally:
            if lifespan is not None:
                lifespan.leaving()

    async def _handle(self, job: Job) -> None:
        self.running, job.state = job, "running"
        variables, value, failure = job.variables, None, None
        try:
            try:
                value = await run_in(variables, variables.run(self._begin, job))
            except BaseException:
                with strays_as_errors:
                    raise
        except Exception as error:
            failure = error
        except BaseException:
            job.abort("the actor was interrupted")
            raise
        finally:
            self.running = None
            job.settle(value, failure)
        if failure is not None and not isinstance(failure, RetinueError):
            variables.run(self._crash, failure)

    def _begin(self, job: Job) -> Coroutine[Any, Any, Any]:
        """Lay our own context variables over the sender's, and make the job's work."""
        own = () if self._lifespan is None else self._lifespan.pinned
        for variable, value in own + self.root.pinned:
            variable.set(value)
        if PORTAL.get() is not None:  # The sender runs outside trio, but this job does not.
            PORTAL.set(None)
        CALLER.set(Caller(job))
        work = self.behaviour.work(job)
        return work if job.trace is None else within(job.trace, work)

    def _crash(self, error: Exception) -> None:
        logger.error("Actor %s crashed", "/".join(self.path), exc_info=error)
        self._announce(ActorCrashed, describe(error))
        if self.parent is None:
            self.close(f"it crashed with {type(error).__name__}")
            self.dismiss()
        elif self.closed is None and not self.holds:  # A restart under way covers this crash.
            self.parent.child_crashed(self, error, started=self.state is not _STARTING)

    def _announce(self, kind: type[ActorStarted | ActorCrashed | ActorStopped], what: Any) -> None:
        if self.root.on_event is not None:
            self.root.publish(kind(self.path, self.owner.call_id if self.owner else None, what))


def _name_this_process() -> None:
    """A job's id is this random name and a serial number, so it is unique across processes."""
    global _process
    _process = os.urandom(10).hex()


_process = ""
_serials = itertools.count()
_name_this_process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_name_this_process)
