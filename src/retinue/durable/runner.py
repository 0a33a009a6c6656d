"""One claimed turn: start or resume it, store what it does, and settle or suspend it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from retinue.actors.caller import run_in
from retinue.actors.cell import logger
from retinue.actors.job import Job
from retinue.actors.signal import Signal
from retinue.actors.stalls import stalled_jobs
from retinue.actors.traces import trace_in
from retinue.agents import records
from retinue.agents.approvals import Approvals
from retinue.agents.base import BaseAgent
from retinue.agents.budgets import Meters
from retinue.agents.results import Ok
from retinue.agents.sends import Send
from retinue.durable.controls import Controls
from retinue.durable.formats import (
    Done,
    EarlierTry,
    Order,
    Outcome,
    Raised,
    TurnOrder,
    decode,
)
from retinue.durable.journal import TurnJournal
from retinue.durable.names import readable
from retinue.durable.notes import excuse
from retinue.durable.outputs import HostedOutput, hosted_output
from retinue.durable.packing import pack
from retinue.durable.residents import Kind, LeaseLost, Resident
from retinue.durable.tenure import Tenure
from retinue.durable.writer import DELTAS, Unwritable, Writer, fail_unwritten
from retinue.errors import AgentAbortError, RetinueError
from retinue.messages.events import TurnEnded
from retinue.messages.failures import Failure, is_retryable
from retinue.messages.turn import TurnStatus
from retinue.stores.ops import Backlog, Claimed, GiveUp, State

if TYPE_CHECKING:
    from retinue.durable.worker import Worker

FAIL_AFTER = 3  # resumes without progress, the last of which runs alone

# Text is passed on at most this often, so that a stream does not cost a write for each delta.
_DELTA_SECONDS = 0.03

# The last part of a turn can come to rest with no sign, so one that may be near it is looked at.
_FIRST_LOOK_SECONDS = 0.05
_LAST_LOOK_SECONDS = 60.0

_SUSPENDED = "the turn was suspended"

Ending = tuple[State, Outcome]


class _Parked:
    """The tasks that wait for something outside the turn. A spawned agent's have no journal."""

    def __init__(self, journal: TurnJournal, approvals: Approvals) -> None:
        self._journal = journal
        self._approvals = approvals

    def __contains__(self, task: object) -> bool:
        return task in self._journal.parked or task in self._approvals


class Runner:
    def __init__(self, worker: Worker, kind: Kind, claimed: Claimed, leased_at: float) -> None:
        self.kind = kind
        self.lease = claimed.lease
        self.job: Job | None = None
        self.has_ended = False
        self.woken = Signal()  # it has been given a slot, or an outage has let it go
        self.journal = TurnJournal(claimed, self)
        self.controls = Controls(self.journal, claimed.controls, self.wake)
        self.tenure = Tenure(worker.link, self.lease, leased_at, self.controls.add, self.suspend)
        self._worker = worker
        self._claimed = claimed
        self._outage = worker.outages[kind.name]
        self._wanting = 0  # how many of its tasks wait for a slot
        self._seen = 0, 0  # how many steps and events have been looked at for signs of the model
        self._output: HostedOutput | None = None
        self._urgent = Signal()
        self._making = trio.CancelScope()  # around the factory, which may never return
        self._writer = Writer(worker.link, self.journal, Resident(self.lease.agent, 0))

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what kills its workers, and so must run alone."""
        return self.journal.resumes >= FAIL_AFTER

    @property
    def only_waits(self) -> bool:
        """Whether all that is left of it waits for something outside, such as a person."""
        parked = _Parked(self.journal, self._worker.root.service(Approvals))
        return self.job is None or bool(stalled_jobs([self.job.cell], parked))

    def suspend(self) -> None:
        """Unwind the turn without a record of that, and leave it to the next owner."""
        if self.journal.detached or (self.job is not None and self.job.settled):
            return
        self._writer.detach()
        if self.job is not None:
            self.job.abort(_SUSPENDED)
        self.wake()

    def wake(self) -> None:
        self._urgent.notify()
        self._worker.reconsider(self)
        if self.journal.asking:  # Whatever else it does, the callee may need its slot.
            self._give_up_slot()
        if self.job is not None:
            self.job.changed.notify()
        else:
            self._stop_making()

    def _stop_making(self) -> None:
        if self.journal.detached or self.controls.has_abort:
            self._making.cancel()

    def apply_controls(self) -> None:
        if self.job is not None:
            self.controls.apply(self.job)

    async def take_slot(self) -> None:
        room = self._worker.room
        if room.take_slot(self):
            return
        self._wanting += 1
        try:
            with self.journal.parking():
                while not room.has_slot(self):
                    await self.woken.wait()
        finally:
            self._wanting -= 1

    def _give_up_slot(self) -> None:
        if not self._wanting and self._worker.room.leave(self):
            self._outage.step_aside(self)
            self._worker.nudge()

    async def outlasts(self, failure: Failure) -> bool:
        """Whether to try again, because the turn was a probe and has been held meanwhile."""
        outage = self._outage
        if not is_retryable(failure):
            self._end_outage()
            return False
        assert self.job is not None
        self._seen = self.journal.steps, len(self.job.events)  # which came before this failure
        outage.begin()
        if not outage.has_probed(self):
            return False
        if not (outage.held or await self._has_backlog()) or not outage.has_probed(self):
            return False
        logger.warning("Holding back the sends to %s: %s", self.kind.name, failure.message)
        outage.back_off(self)
        self._worker.nudge()
        if self not in outage.held:
            return False
        try:
            with self.journal.parking():
                while self in outage.held:
                    await self.woken.wait()
        finally:
            outage.held.pop(self, None)
        return True

    async def _has_backlog(self) -> bool:
        try:
            return await self._worker.link.do(Backlog(self.kind.queues, self.lease.agent))
        except RetinueError:
            return True

    def _end_outage(self) -> None:
        if self._outage.is_on:
            self._outage.end()
            self._worker.nudge()

    def _watch_the_model(self, job: Job) -> None:
        """Any sign of a response from the kind's model ends its outage."""
        (steps, events), self._seen = self._seen, (self.journal.steps, len(job.events))
        if self._outage.is_on:
            news = job.events[events:]
            is_streaming = any(type(each) in DELTAS and each.path == job.path for each in news)
            if is_streaming or self.journal.steps > steps:
                self._end_outage()

    async def run(self) -> None:
        """Never raises: whatever goes wrong here concerns this turn alone."""
        try:
            if ending := await self._work():
                await self._writer.settle(*ending)
                self._worker.residents.keep(self._writer.resident)
                return
            await self._unwind()
            await self._writer.write(release=True)
        except LeaseLost as error:
            logger.warning("Gave up a turn of %s: %s", self.lease.agent, error)
            await self._unwind()
            if not self.tenure.was_frozen:
                self._worker.link.insist(GiveUp(self.lease, excuse(self.lease.token)))
        except Unwritable as error:
            logger.error("Could not store a turn of %s: %s", self.lease.agent, error)
            await self._unwind()
            self._writer.count_as_crash()
        except Exception as error:
            await self._unwind()
            fail_unwritten(self._worker.link, self.lease, error, self.journal.total.usage)
        self._writer.resident.dismiss()

    async def _unwind(self) -> None:
        self.suspend()
        while self.job is not None and not self.job.settled:
            await self.job.finished.wait()

    async def _work(self) -> Ending | None:
        """How the turn ended, or `None` if it is suspended."""
        order, writer = decode(self._claimed.payload, Order), self._writer
        if not isinstance(order, TurnOrder):
            # It reads nothing, so it also mends a journal that is corrupt.
            self._worker.residents.evict(self.lease.agent)
            writer.commit(records.Reset(order.history))
            return None if self.journal.detached else ("done", Outcome(Done()))
        place = self.journal.place or order.place
        is_ours = self.kind.takes(place)
        if is_ours and self.kind.place and self.kind.place != place:
            self.journal.tie(place := self.kind.place)
        writer.queue = self.kind.queue_of(place)
        if not is_ours and not self.controls.has_abort:
            name = readable(self.lease.agent)
            logger.warning("A turn of %s waits for a process that runs %s", name, place)
            return None
        await self._count_resume()
        writer.resident = await self._worker.residents.load(self._claimed)
        if writer.resident.conversation.turn_id not in (None, self.lease.handle):
            writer.close_turn("failed")  # that of a handle which `fail_unwritten` ended
        if self.journal.resumes > FAIL_AFTER:
            return self._abandon(order, _resume_limit())
        if not is_ours:
            return self._abandon(order, self.controls.abort_error())
        return None if self.journal.detached else await self._take(order)

    async def _count_resume(self) -> None:
        """Store the count before anything can kill us again, be it only reading the history."""
        resumes = self.journal.resumes
        if resumes > FAIL_AFTER + 1:
            raise _resume_limit()  # even closing the turn killed a worker
        if resumes == FAIL_AFTER:
            if not self._claimed.crashed:
                self.journal.rest(True)  # the stored count includes a run that has yet to start
                await self._writer.write()
            await self._worker.admit(self)
            self.journal.rest(False)
        if resumes:
            await self._writer.write()

    async def _take(self, order: TurnOrder) -> Ending | None:
        try:
            job = await self._start(order)
        except Exception as error:
            if self._worker.root.open:
                logger.error("Could not start %s", self.lease.agent, exc_info=error)
            else:  # A shutdown has overtaken the turn, which is no failure of its own.
                self.suspend()
            return self._abandon(order, error)
        if job is None:
            return self._abandon(order, self.controls.abort_error())
        await self._follow(job)
        if self.journal.detached:
            return None
        if self._writer.resident.conversation.turn_id is not None:  # it never got to resume
            return self._abandon(order, job.error or AgentAbortError())
        result = job.outcome() if job.error is None else Raised(pack(job.error))
        if isinstance(result, Ok) and self._output is not None:
            result = replace(result, response=self._output.data)
        return job.state, Outcome(result, job.usage, self.journal.total.tool_calls)

    async def _start(self, order: TurnOrder) -> Job | None:
        """`None` if the turn was suspended or aborted while its factory ran."""
        resident = self._writer.resident
        self._stop_making()
        root = self._worker.root
        try:
            with self._making:
                agent = await run_in(root.shared_variables(), resident.embody(self.kind))
        except (KeyboardInterrupt, SystemExit) as error:  # It is meant for the program.
            root.fail(error)
            self.suspend()
            return None
        if self._making.cancelled_caught:
            return None
        if resident.length == 0 and agent._seed:
            self._writer.commit(records.Reset(agent._seed))
        self._output = self._output_for(order, agent)
        send = Send(
            order.message, self._output, order.context, order.budget, order.options,
            self._meters_above(order), order.depth_left, self.journal, order.wants_text,
            self._earlier_try(order),
        )  # fmt: skip
        self.journal.nonce = order.nonce
        self.job = job = agent._send(send)
        job.id, job.path, job.call_id = self.lease.handle, self._path(order), order.call_id
        job.trace = trace_in(order.trace)
        job.variables = job.cell.variables.copy()  # They are only what the factory has set.
        if self.journal.detached:
            job.abort(_SUSPENDED)
        else:
            self._writer.events = job.events
        return job

    def _output_for(self, order: TurnOrder, agent: BaseAgent) -> HostedOutput | None:
        default = None if order.wants_text else agent._output
        if order.schema is None:
            return None if default is None else HostedOutput(default.source, default)
        sent = self._worker.tracker.output_of(self.lease.handle)
        return hosted_output(order.schema, order.type_name, sent, default)

    def _earlier_try(self, order: TurnOrder) -> tuple[int, int] | None:
        if self._claimed.again is None:
            return None
        tried: EarlierTry = decode(self._claimed.again, EarlierTry)
        return tried.find(order.message, self._writer.resident.conversation.messages)

    def _path(self, order: TurnOrder) -> tuple[str, ...]:
        return (*order.path, readable(self.lease.agent))

    def _meters_above(self, order: TurnOrder) -> Meters:
        """A sender in this process lends a new turn its own, which keeps its budgets exact."""
        handle = self.lease.handle
        lent = None if self._claimed.notes else self._worker.tracker.lend_meters(handle)
        return self.journal.limits(handle, order.allowance) if lent is None else lent

    async def _follow(self, job: Job) -> None:
        """Store what the job does, until it settles or is suspended."""
        journal, writer, durable = self.journal, self._writer, self._worker.link.store.durable
        look_in = _FIRST_LOOK_SECONDS
        while True:
            self._watch_the_model(job)
            if durable and self._worker.root.has_failed:
                # Ctrl-C or sys.exit() aborts the job that it lands in, and that must not be stored.
                self.suspend()
                writer.discard()
            if journal.detached or job.settled:
                return
            self.controls.apply(job)
            may_rest = journal.parked and (journal.resumes or self._worker.room.holds(self))
            if may_rest and self.only_waits:
                self._give_up_slot()
                journal.rest(bool(journal.resumes))
                may_rest = False
            if not (writer.is_behind or may_rest):
                await job.changed.wait()
            elif not writer.is_behind:
                with trio.move_on_after(look_in):
                    await job.changed.wait()
                    look_in = _FIRST_LOOK_SECONDS / 2
                look_in = min(2 * look_in, _LAST_LOOK_SECONDS)
            elif journal.is_dirty or not durable:
                await writer.write()
            else:
                await self._pass_on_events(job)

    async def _pass_on_events(self, job: Job) -> None:
        await self._writer.write()
        if not (self.journal.is_dirty or job.settled):
            with trio.move_on_after(_DELTA_SECONDS):
                await self._urgent.wait()

    def _abandon(self, order: TurnOrder, error: BaseException) -> Ending | None:
        """End the turn without its agent."""
        if self.journal.detached:
            return None
        state: TurnStatus = "aborted" if isinstance(error, AgentAbortError) else "failed"
        turn, total = self._writer.close_turn(state), self.journal.total
        if turn is not None:
            ended = TurnEnded(self._path(order), order.call_id, turn.id, state, total.usage)
            self._writer.events.append(ended)
            if isinstance(error, AgentAbortError):
                error = AgentAbortError(
                    reason=error.reason, messages=turn.messages, usage=total.usage, turn=turn
                )
        return state, Outcome(Raised(pack(error)), total.usage, total.tool_calls)


def _resume_limit() -> RetinueError:
    return RetinueError(
        f"The turn was resumed {FAIL_AFTER} times without progress, and its worker died each time. "
        "Look for a tool that ends the process or uses up its memory.",
        code="RESUME_LIMIT",
    )
