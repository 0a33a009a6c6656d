"""One claimed turn: start or resume it, store what it does, and settle or suspend it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from retinue.actors.cell import logger
from retinue.actors.job import Job
from retinue.actors.signal import Signal
from retinue.agents import records
from retinue.agents.output import output_for_stored
from retinue.agents.sends import Send
from retinue.errors import AgentAbortError, RetinueError
from retinue.messages.parts import ToolResult
from retinue.runtime.hosted.controls import Controls
from retinue.runtime.hosted.formats import Done, Order, Outcome, Raised, TurnOrder, decode
from retinue.runtime.hosted.journal import TurnJournal
from retinue.runtime.hosted.packing import pack
from retinue.runtime.hosted.residents import Kind, Resident
from retinue.runtime.hosted.writer import LeaseLost, Writer
from retinue.stores.ops import Claimed, State

if TYPE_CHECKING:
    from retinue.runtime.hosted.worker import Worker

ALONE_AFTER = 2
FAIL_AFTER = 3

# Text is passed on at most this often, so that a stream does not cost a write for each delta.
_DELTA_SECONDS = 0.03


class Runner:
    def __init__(self, worker: Worker, kind: Kind, claimed: Claimed, leased_at: float) -> None:
        self.kind = kind
        self.lease = claimed.lease
        self.renewed_at = leased_at
        self.job: Job | None = None
        self.has_ended = False
        self.journal = TurnJournal(claimed, self._wake)
        self.controls = Controls(self.journal, claimed.controls, self._wake)
        self._worker = worker
        self._claimed = claimed
        self._urgent = Signal()
        self._writer: Writer | None = None
        if claimed.crashed:
            self.journal.count_resumes(self.journal.resumes + 1)

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what kills its workers, and so must run alone."""
        return self.journal.resumes > ALONE_AFTER

    def suspend(self) -> None:
        """Unwind the turn without a record of that, and leave it to the next owner."""
        if self.journal.detached or (self.job is not None and self.job.settled):
            return
        self.journal.detached = True
        if self._writer is not None:
            self._writer.events = list(self._writer.events)
        if self.job is not None:
            self.job.abort("the turn was suspended")
        self._wake()

    def _wake(self) -> None:
        self._urgent.notify()
        self._worker.reconsider(self)
        if self.job is not None:
            self.job.changed.notify()

    async def run(self) -> None:
        resident = None
        try:
            resident = await self._worker.residents.load(self._claimed)
            self._writer = Writer(self._worker.link, self.journal, resident)
            if ending := await self._work(resident, self._writer):
                await self._writer.settle(*ending)
                self._worker.residents.keep(resident)
                return
            await self._unwind()
            await self._writer.write(release=True)
        except (LeaseLost, RetinueError) as error:
            logger.warning("Gave up a turn of %s: %s", self.lease.agent, str(error) or "lease lost")
            await self._unwind()
        if resident is not None:
            resident.dismiss()

    async def _unwind(self) -> None:
        self.suspend()
        while self.job is not None and not self.job.settled:
            await self.job.finished.wait()

    async def _work(self, resident: Resident, writer: Writer) -> tuple[State, Outcome] | None:
        """How the turn ended, or `None` if it is suspended."""
        order = decode(self._claimed.payload, Order)
        if not isinstance(order, TurnOrder):
            writer.commit(records.Reset(order.history))
            return "done", Outcome(Done())
        if self.journal.resumes > FAIL_AFTER:
            return self._abandon(resident, writer, _resume_limit())
        if self.journal.resumes:
            await self._worker.admit(self)
            await writer.write()  # counted before it can kill us again
        if self.journal.detached:
            return None
        try:
            job = await self._start(order, resident, writer)
        except Exception as error:
            logger.error("Could not start %s", resident.name, exc_info=error)
            return self._abandon(resident, writer, error)
        await self._follow(job, writer)
        if self.journal.detached:
            return None
        if resident.conversation.turn_id is not None:  # it was aborted before it could resume
            return self._abandon(resident, writer, job.error or AgentAbortError())
        result = job.outcome() if job.error is None else Raised(pack(job.error))
        return job.state, Outcome(result, job.usage, self.journal.tool_calls)

    async def _start(self, order: TurnOrder, resident: Resident, writer: Writer) -> Job:
        agent = await resident.embody(self.kind)
        if resident.length == 0 and agent._seed:
            writer.commit(records.Reset(agent._seed))
        # A sender in this process lends its own meters, which keeps its budgets exact.
        lent = self._worker.tracker.lend_meters(self.lease.handle)
        allowance = self.journal.meters("allowance", order.allowance) if order.allowance else ()
        output = output_for_stored(order.schema)
        meters = allowance if lent is None else lent
        send = Send(
            order.message, output, order.context, order.budget, order.options, meters,
            order.depth_left, self.journal,
        )  # fmt: skip
        self.journal.nonce = order.nonce
        self.job = job = agent._send(send)
        job.id, job.path, job.call_id = self.lease.handle, (*order.path, agent.name), order.call_id
        writer.events = job.events
        if self.journal.detached:
            job.abort("the turn was suspended")
        return job

    async def _follow(self, job: Job, writer: Writer) -> None:
        while True:
            if self._worker.root.has_failed and self._worker.link.store.durable:
                # Ctrl-C aborts the job that it lands in, but a shutdown must not store an abort.
                raise LeaseLost("the supervisor was interrupted")
            if self.journal.detached or job.settled:
                return
            self.controls.apply(job)
            if not writer.is_behind:
                await job.changed.wait()
                continue
            only_events = not self.journal.is_dirty
            await writer.write()
            if only_events and self._worker.link.store.durable and not self.journal.is_dirty:
                with trio.move_on_after(_DELTA_SECONDS):
                    await self._urgent.wait()

    def _abandon(
        self, resident: Resident, writer: Writer, error: BaseException
    ) -> tuple[State, Outcome]:
        """End the turn without its agent, and leave a valid history (G3)."""
        conversation = resident.conversation
        state: State = "aborted" if isinstance(error, AgentAbortError) else "failed"
        if conversation.turn_id is not None:
            for call in list(conversation.progress.waiting.values()):
                ran = call.id in conversation.progress.running
                text = "its outcome is unknown" if ran else "this call did not run"
                result = ToolResult(call.id, call.name, f"The turn ended, and {text}.", True)
                writer.commit(records.CallAnswered(result))
            writer.commit(records.Settled("aborted" if state == "aborted" else "failed"))
        spent = self.journal.spent(self.lease.handle)
        return state, Outcome(Raised(pack(error)), spent, self.journal.tool_calls)


def _resume_limit() -> RetinueError:
    return RetinueError(
        f"The turn was resumed {FAIL_AFTER} times without progress, and its worker died each time. "
        "Look for a tool that ends the process or uses up its memory.",
        code="RESUME_LIMIT",
    )
