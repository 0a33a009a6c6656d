"""What a turn that asks an address passes on as data, and what comes back to it."""

import math

from retinue.actors.caller import Caller
from retinue.actors.job import Job
from retinue.agents.budgets import Budget, Meters
from retinue.agents.turn import ActiveTurn
from retinue.agents.work import nearest_work
from retinue.messages.events import Event
from retinue.runtime.hosted.formats import Outcome
from retinue.runtime.hosted.journal import Account, TurnJournal


class Asker:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.work = nearest_work(caller.job)
        meters = self.work.meters if self.work else ()
        self._budgets = tuple(meter for meter in meters if not isinstance(meter, Account))
        self._accounts = tuple(meter for meter in meters if isinstance(meter, Account))

    def allowance(self) -> Budget | None:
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

    def relay(self, event: Event) -> None:
        for job in self.caller.job.lineage():
            job.events.append(event)
            job.changed.notify()

    def charge(self, outcome: Outcome) -> None:
        for meter in self._budgets + self._accounts:
            meter.add(outcome.usage)
            meter.add_calls(outcome.tool_calls)
        for job in self.caller.job.lineage():
            job.usage += outcome.usage


def journal_above(job: Job) -> TurnJournal | None:
    """That of the hosted turn which `job` works for, if any."""
    for link in job.lineage():
        if isinstance(link.work, ActiveTurn) and isinstance(link.work.journal, TurnJournal):
            return link.work.journal
    return None
