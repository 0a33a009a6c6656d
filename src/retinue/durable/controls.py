"""The controls of a claimed turn, which pass its queue: answers, arrivals, steers and the like.

Each stays in the store until the turn has acted on it or has settled, so it is read many times.
"""

from retinue.actors.mailbox import Job
from retinue.agents.actions import SIGNAL, TIMER, Arrived
from retinue.agents.answers import Decided, Expired, Resolved
from retinue.agents.journal import Steerable
from retinue.agents.requests import Requests
from retinue.durable.formats import Done, Outcome, Raised, Steer, Stop, decode, encode, read_outcome
from retinue.durable.journal import StoredJournal
from retinue.errors import AgentAbortError
from retinue.packing import unpack
from retinue.stores.ops import Abort, Control

_Read = Steer | Stop | Decided | Resolved | Arrived


class Controls:
    def __init__(self, journal: StoredJournal, first: list[Control]) -> None:
        self.unapplied = list(first)
        self._journal = journal
        self._seen = set(map(_identity, first))
        self._abort = next((control for control in first if control.id == Abort.ABORT), None)
        self._lasting: list[str] = []  # These were applied, and stay in the store.

    @property
    def has_abort(self) -> bool:
        return self._abort is not None

    @property
    def heard(self) -> list[str]:
        """The ids of those in the store that the turn need not be woken for."""
        return [*self._lasting, *self._journal.answers]

    def abort_error(self) -> AgentAbortError:
        """For a turn that ends before it has a job to apply its abort to."""
        return AgentAbortError(reason=self._abort and _reason(self._abort))

    def unread_signals(self) -> tuple[Arrived, ...]:
        """Those that came for a turn which has ended without them."""
        signals = (each for each in self.unapplied if each.id.startswith(SIGNAL))
        return tuple(decode(signal.data, Arrived) for signal in signals)

    def add(self, controls: list[Control]) -> None:
        if new := [control for control in controls if _identity(control) not in self._seen]:
            self._seen.update(map(_identity, new))
            self.unapplied += new
            self._abort = next((each for each in new if each.id == Abort.ABORT), self._abort)
            self._journal.wake()

    def apply_answers(self, requests: Requests) -> None:
        self.unapplied = [control for control, _ in self._take_answers(requests)]

    def _take_answers(self, requests: Requests) -> list[tuple[Control, _Read | None]]:
        """Returns the other controls. An abort is not read."""
        rest: list[tuple[Control, _Read | None]] = []
        for control in self.unapplied:
            read = None if control.id == Abort.ABORT else _read(control)
            if isinstance(read, Decided | Resolved | Expired):
                self._journal.add_answer(control.id, read)
                requests.wake(control.id)
            else:
                rest.append((control, read))
        return rest

    def apply(self, job: Job, agent: Steerable | None) -> None:
        """Answers go first, since the store took them while their calls still waited."""
        rest, self.unapplied = self._take_answers(job.cell.root.service(Requests)), []
        for control, read in rest:
            self._apply(control, read, job, agent)

    def _apply(
        self, control: Control, read: _Read | None, job: Job, agent: Steerable | None
    ) -> None:
        match read:
            case None:
                job.abort(_reason(control))
                return
            case Arrived():
                job.work.arrive(read)
                self._journal.pending.absorbed.append(Control(control.id, b""))
                self._seen.discard(_identity(control))  # Its key may bring it again.
                return
            case Steer(text, interrupt) if agent is not None and not job.aborted:
                # A steer is also a queued send, which runs by itself unless a turn takes it here.
                agent.steer(text, interrupt=interrupt)
                if interrupt:  # Once its sender hears that it was taken, no answer may win.
                    self._journal.withdraw_within(self._journal.stem(job.id))
                taken = encode(Outcome(Done(job.id)))
                self._journal.pending.absorbed.append(Control(control.id, taken))
                return
            case Stop() if agent is not None:
                agent.stop()
        self._lasting.append(control.id)


def _identity(control: Control) -> tuple[str, int]:
    """An early result that was refused is followed by another with the same id."""
    return control.id, hash(control.data)


def _read(control: Control) -> _Read | Expired:
    if not control.data:
        return Arrived(control.id) if control.id.endswith(TIMER) else Expired()
    read: _Read = decode(control.data, _Read)
    return read


def _reason(abort: Control) -> object:
    raised = read_outcome(abort.data).result
    return vars(unpack(raised.chain)).get("reason") if isinstance(raised, Raised) else None
