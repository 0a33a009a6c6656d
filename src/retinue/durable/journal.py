"""One hosted turn's records, from their commit until the next write takes them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from trio.lowlevel import Task, current_task

from retinue.actors.signal import Signal
from retinue.agents import records
from retinue.agents.budgets import Budget, Meter, Meters
from retinue.agents.fatal import FatalCall
from retinue.durable.formats import (
    Asked,
    Charged,
    ChildRecord,
    Doomed,
    Named,
    Note,
    Resumes,
    Spent,
    encode,
)
from retinue.durable.notes import Notes
from retinue.durable.packing import pack, unpack
from retinue.errors import ToolFatalError
from retinue.messages.approvals import ApprovalRequest, Decision
from retinue.messages.failures import Failure
from retinue.messages.parts import ToolResult
from retinue.messages.usage import Usage
from retinue.stores.ops import Claimed, Control


class Batch:
    """What the next write will store."""

    def __init__(self) -> None:
        self.records: list[records.Record] = []
        self.notes: list[Note] = []
        self.asked: list[Control] = []
        self.withdrawn: list[str] = []
        self.absorbed: list[Control] = []
        self.stored = False

    def __bool__(self) -> bool:
        return any((self.records, self.notes, self.asked, self.withdrawn, self.absorbed))


class Host(Protocol):
    """What a journal needs of whoever runs its turn."""

    def wake(self) -> None:
        """There is something to store, or the turn has begun or ended a wait."""

    def apply_controls(self) -> None: ...

    async def take_slot(self) -> None: ...

    async def outlasts(self, failure: Failure) -> bool: ...


class TurnJournal:
    """Implements `agents.journal.Journal`, which says what its methods do."""

    def __init__(self, claimed: Claimed, host: Host) -> None:
        self.lease = claimed.lease
        self.nonce = ""
        self.detached = False
        self.draining = False
        self.decisions: dict[str, Decision] = {}
        self.parked: set[Task] = set()  # they wait for something outside the turn
        self.rejoined: set[str] = set()  # the sends that were found again by their numbers
        self.asking = 0  # how many of them wait for an address
        self.steps = 0  # the responses that the hosted agent has had under this lease
        self._host = host
        self._wake = host.wake
        self._notes = Notes(claimed.notes)
        self._taken_names = set(self._notes.names.values())
        self._asks: Counter[tuple[str, str]] = Counter()
        self._batch = Batch()
        self._writing: Batch | None = None
        self._written = Signal()
        self._resting = False
        stored, self._excused = self._notes.resumes, self._notes.count_excuses()
        self.resumes: int = max(0, stored.count + claimed.crashed + stored.excused - self._excused)
        if claimed.crashed:
            self._batch.notes.append(Resumes(self.resumes, self._excused))

    # Writing

    @property
    def pending(self) -> Batch:
        """The batch to add to. That of a suspended turn is thrown away."""
        self._wake()
        return Batch() if self.detached else self._batch

    @property
    def is_dirty(self) -> bool:
        return bool(self._batch)

    def take(self) -> Batch:
        self._writing, self._batch = self._batch, Batch()
        return self._writing

    def mark_stored(self, batch: Batch) -> None:
        batch.stored = True
        self._written.notify()

    def die(self) -> None:
        """Drop what is not stored yet, and count this as a crash."""
        self.detached, self._batch = True, Batch()
        self._batch.notes.append(Resumes(self.resumes + (not self._resting), self._excused))

    async def sync(self) -> None:
        batch = self._batch or self._writing
        while self.detached or (batch is not None and not batch.stored):
            await self._written.wait()

    # Records

    def append(self, turn_id: str, record: records.Record) -> None:
        if isinstance(record, records.CallAnswered):
            self._answered(record.result)
        batch = self.pending
        if isinstance(record, records.CallStarted) and record.never_ran:
            batch = self._batch  # The next owner needs this one, though it comes of the unwinding.
        if turn_id == self.lease.handle:
            self.steps += type(record) is records.Stepped
            batch.records.append(record)
        else:
            batch.notes.append(ChildRecord(turn_id, record))

    def _answered(self, result: ToolResult) -> None:
        # Today's code may answer a call without coming to the approval that it waited for.
        self.pending.withdrawn += self._notes.pop_asked(result.call_id)
        if self.resumes and not result.is_error:
            self.resumes = 0
            self.pending.notes.append(Resumes(0, self._excused))

    def replay(self, turn_id: str) -> Iterable[records.Record]:
        return self._notes.children.pop(turn_id, ())

    def name_child(self, call_id: str, fresh: Iterator[str]) -> str:
        if (name := self._notes.names.get(call_id)) is None:
            name = next(each for each in fresh if each not in self._taken_names)
            self.pending.notes.append(Named(call_id, name))
        return name

    @property
    def place(self) -> str | None:
        """What an earlier worker has tied the turn to."""
        return self._notes.names.get(self.lease.handle)

    def tie(self, place: str) -> None:
        self.pending.notes.append(Named(self.lease.handle, place))

    def doom(self, turn_id: str, error: Exception) -> None:
        if isinstance(error, FatalCall):
            self.pending.notes.append(Doomed(turn_id, pack(error.error), error.tool_name))
        else:
            self.pending.notes.append(Doomed(turn_id, pack(error)))

    async def catch_up(self, turn_id: str) -> None:
        self._host.apply_controls()
        await self.sync()
        if note := self._notes.doomed.get(turn_id):
            error = unpack(note.chain)
            if note.tool_name is not None and isinstance(error, ToolFatalError):
                raise FatalCall(error, note.tool_name)
            raise error

    # Waiting

    async def proceed(self) -> None:
        if not (self.draining or self.detached):
            await self._host.take_slot()
        if self.draining or self.detached:
            with self.parking():
                await Signal().wait()

    async def outlasts(self, turn_id: str, failure: Failure) -> bool:
        return turn_id == self.lease.handle and await self._host.outlasts(failure)

    @contextmanager
    def parking(self, *, for_address: bool = False) -> Iterator[None]:
        self.parked.add(task := current_task())
        self.asking += for_address
        self._wake()
        try:
            yield
        finally:
            self.parked.discard(task)
            self.asking -= for_address
            self.rest(False)
            self._wake()

    def rest(self, resting: bool) -> None:
        """While a turn only waits, a crash is not its fault, and so is not counted against it."""
        if resting != self._resting:
            self._resting = resting
            self.pending.notes.append(Resumes(max(0, self.resumes - resting), self._excused))

    def asked(self, id: str) -> ApprovalRequest | None:
        return self._notes.asked.get(id)

    async def ask(self, request: ApprovalRequest) -> Decision | None:
        if request.id not in self._notes.asked:
            self.pending.notes.append(Asked(request))
            self.pending.asked.append(Control(request.id, encode(request)))
            await self.sync()
        return self.decisions.get(request.id)

    def withdraw(self, request: ApprovalRequest) -> None:
        if request.id not in self.decisions:
            self.pending.withdrawn.append(request.id)

    # Spending

    def meters(self, key: str, *budgets: Budget | None) -> Meters:
        return (*self.limits(key, *budgets), Account(self, key))

    def limits(self, key: str, *budgets: Budget | None) -> Meters:
        """Meters for what is left of these budgets after the spending under `key`."""
        before = self._notes.spent(key)
        meters = tuple(Meter(budget) for budget in budgets if budget is not None)
        for meter in meters:
            meter.add(before.usage)
            meter.add_calls(before.tool_calls)
        return meters

    def spent(self, key: str) -> Usage:
        return self._notes.spent(key).usage

    @property
    def total(self) -> Spent:
        return self._notes.spent(self.lease.handle)

    def spend(self, spent: Spent) -> None:
        """Kept even by a suspended turn, since a request that was cut short has been paid for."""
        self._notes.count(spent)
        self._batch.notes.append(spent)
        self._wake()

    # Asking addresses

    def name_ask(self, call_id: str, what: str) -> str:
        """A name for a call's send. A rerun finds it by `what` it asks, in any order."""
        self._asks[call_id, what] += 1
        return f"{call_id}-{what}-{self._asks[call_id, what]}-{self.nonce}"

    def answer_to(self, handle: str) -> Charged | None:
        """How a send had ended before a resume. By now the store may have forgotten it."""
        return self._notes.answers.pop(handle, None)

    def charges_once(self, mark: Charged) -> bool:
        """Whether what `mark` stands for has yet to be counted. From now, it has."""
        if mark.handle in self._notes.charged and not mark.anew:
            return False
        self._notes.mark(mark)
        self._batch.notes.append(mark)
        return True


class Account(Meter):
    """A meter with no limit, which records. Work inherits it like any other."""

    __slots__ = ("_journal", "_key")

    def __init__(self, journal: TurnJournal, key: str) -> None:
        self.requests = self.tokens = self.tool_calls = self.usd = math.inf
        self._journal = journal
        self._key = key

    def add(self, usage: Usage) -> None:
        self._journal.spend(Spent(self._key, usage))

    def add_calls(self, count: int) -> None:
        self._journal.spend(Spent(self._key, tool_calls=count))
