"""What a turn that asks an address passes on as data, and what comes back to it."""

import math

import msgspec

from retinue.actors.caller import Caller
from retinue.actors.job import Job
from retinue.agents.budgets import Budget, Meter, Meters
from retinue.agents.turn import ActiveTurn
from retinue.agents.work import Work, nearest_work
from retinue.errors import RetinueError
from retinue.messages.events import Event
from retinue.runtime.hosted.formats import Outcome, TurnOrder
from retinue.runtime.hosted.journal import Account, TurnJournal


class Asker:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._journal = journal_above(caller.job)
        meters = _meters_above(caller.job)
        self._budgets = tuple(meter for meter in meters if not isinstance(meter, Account))
        self._accounts = tuple(meter for meter in meters if isinstance(meter, Account))

    @property
    def will_resume(self) -> bool:
        """Whether it works for a suspended turn, which will come back for the answer."""
        return self._journal is not None and self._journal.detached

    def next_id(self) -> str | None:
        """For a hosted turn, an id by which the same call finds its send again after a resume."""
        if self._journal is None or (derived := self._caller.next_id()) is None:
            return None
        return f"{derived}-{self._journal.nonce}"

    def bequeath(self, order: TurnOrder) -> TurnOrder:
        """The order, with what its turn inherits from the caller's."""
        job = self._caller.job
        work = nearest_work(job)
        return msgspec.structs.replace(
            order,
            path=job.path,
            call_id=self._caller.call_id or job.call_id,
            context={**(work.context.context if work else {}), **(order.context or {})},
            depth_left=work.depth_left - 1 if work else None,
            allowance=self._allowance(),
        )

    def _allowance(self) -> Budget | None:
        """What is left now of the tightest budgets above."""
        if not self._budgets:
            return None
        left = {
            name: max(0, min(getattr(meter, name) for meter in self._budgets))
            for name in ("requests", "tokens", "tool_calls", "usd")
        }
        return Budget(**{name: amount for name, amount in left.items() if amount < math.inf})

    def lend_meters(self) -> Meters:
        """The callee runs in this process, and will draw on the budgets itself."""
        lent, self._budgets = self._budgets, ()
        return lent

    def is_first_sender(self, handle: str, is_new: bool) -> bool:
        """Only the first to use a key counts what its send spends (G5), after a resume too."""
        sent_before = not self._is_news(f"{handle}#sent")
        if is_new or sent_before:
            return True
        self._is_news(handle)  # so that it is not counted after a resume either
        return False

    def relay(self, handle: str, number: int | None, event: Event) -> None:
        """Pass a callee's event up. `number` is `None` for a delta."""
        if self.will_resume or (number is not None and not self._is_news(f"{handle}#{number}")):
            return
        for job in self._caller.job.lineage():
            job.events.append(event)
            job.changed.notify()

    def charge(self, handle: str, outcome: Outcome) -> None:
        """Count what a callee spent at every level above it, once (G5)."""
        if not self._is_news(handle):
            return
        for meter in self._budgets + self._accounts:
            meter.add(outcome.usage)
            meter.add_calls(outcome.tool_calls)
        for job in self._caller.job.lineage():
            job.usage += outcome.usage

    def _is_news(self, mark: str) -> bool:
        """A resumed turn hears its callee from the start, so what it has taken is on record."""
        return self._journal is None or self._journal.charges_once(mark)

    def note_failure(self, name: str, error: RetinueError) -> None:
        """The model is told of a crash as such."""
        if error.code == "REMOTE_ERROR":
            self._caller.crash = error, name


def journal_above(job: Job) -> TurnJournal | None:
    """That of the hosted turn which `job` works for, if any."""
    for link in job.lineage():
        if isinstance(link.work, ActiveTurn) and isinstance(link.work.journal, TurnJournal):
            return link.work.journal
    return None


def journal_of(job: Job | None) -> TurnJournal | None:
    """That of `job`, if it is a hosted turn itself."""
    return journal_above(job) if job is not None and job.parent is None else None


def _meters_above(job: Job) -> Meters:
    """The nearest turn's, and those of the groups of the plain actors in between."""
    meters: list[Meter] = []
    for link in job.lineage():
        if isinstance(link.work, Work):
            meters += link.work.meters
            break
        if link.cell.branch is not None:
            meters += link.cell.branch.tallies
    return tuple(dict.fromkeys(meters))
