"""Steer, stop, abort and decide: the stored messages that pass the queue, applied to their turn."""

from collections.abc import Callable

from retinue.actors.job import Job
from retinue.agents.agent import Agent
from retinue.agents.approvals import Approvals
from retinue.durable.formats import (
    Decided,
    Done,
    Outcome,
    Raised,
    Steer,
    Stop,
    decode,
    encode,
)
from retinue.durable.journal import TurnJournal
from retinue.durable.packing import pack, unpack
from retinue.errors import AgentAbortError
from retinue.messages.approvals import Deny
from retinue.stores.ops import Abort, Control


def abort_outcome(reason: object) -> bytes:
    """What a queued handle settles with, and what a running one is told."""
    return encode(Outcome(Raised(pack(AgentAbortError(reason=reason)))))


def read_outcome(data: bytes) -> Outcome:
    outcome: Outcome = decode(data or abort_outcome("its caller or its agent is gone"), Outcome)
    return outcome


def _reason(abort: Control) -> object:
    raised = read_outcome(abort.data).result
    return vars(unpack(raised.chain)).get("reason") if isinstance(raised, Raised) else None


class Controls:
    """A control stays in the store until the turn settles, so it is read many times."""

    def __init__(self, journal: TurnJournal, first: list[Control], wake: Callable[[], None]):
        self._journal = journal
        self._wake = wake
        self._seen = {control.id for control in first}
        self._new = list(first)

    @property
    def has_abort(self) -> bool:
        return Abort.ABORT in self._seen

    def abort_error(self) -> AgentAbortError:
        """For a turn that ends before it has a job to apply its abort to."""
        abort = next((control for control in self._new if control.id == Abort.ABORT), None)
        return AgentAbortError(reason=None if abort is None else _reason(abort))

    def add(self, controls: list[Control]) -> None:
        if new := [control for control in controls if control.id not in self._seen]:
            self._seen.update(control.id for control in new)
            self._new += new
            self._wake()

    def apply(self, job: Job) -> None:
        if job.state == "running":
            new, self._new = self._new, []
            for control in new:
                self._apply(control, job)

    def _apply(self, control: Control, job: Job) -> None:
        if control.id == Abort.ABORT:
            job.abort(_reason(control))
            return
        agent = job.cell.actor
        match decode(control.data, Steer | Stop | Decided):
            case Decided(allow, reason):
                decision = self._journal.decisions[control.id] = allow or Deny(reason)
                job.cell.root.service(Approvals).resolve(control.id, decision)
            case Stop() if isinstance(agent, Agent):
                agent.stop()
            case Steer(text, interrupt) if isinstance(agent, Agent) and not job.aborted:
                # A steer is also a queued send, which runs by itself unless a turn takes it here.
                agent.steer(text, interrupt=interrupt)
                taken = encode(Outcome(Done(job.id)))
                self._journal.pending.absorbed.append(Control(control.id, taken))
