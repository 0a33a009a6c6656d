"""One hosted turn's records, from their commit until the next write takes them."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from trio.lowlevel import Task, current_task

from retinue.actors.signal import Signal
from retinue.agents import records
from retinue.agents.budgets import Budget, Meter, Meters
from retinue.agents.fatal import FatalCall
from retinue.errors import ToolFatalError
from retinue.messages.approvals import ApprovalRequest, Decision, Deny
from retinue.messages.parts import ToolResult
from retinue.messages.usage import Usage
from retinue.runtime.hosted.formats import (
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
from retinue.runtime.hosted.notes import Notes
from retinue.runtime.hosted.packing import pack, unpack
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


class TurnJournal:
    """Implements `agents.journal.Journal`, which says what its methods do."""

    def __init__(
        self, claimed: Claimed, wake: Callable[[], None], apply_controls: Callable[[], None]
    ) -> None:
        self.lease = claimed.lease
        self.nonce = ""
        self.detached = False
        self.draining = False
        self.decisions: dict[str, Decision] = {}
        self.parked: set[Task] = set()  # they wait for a person, an address or the next owner
        self._wake = wake
        self._apply_controls = apply_controls
        self._notes = Notes(claimed.notes)
        self._taken_names = set(self._notes.names.values())
        self._batch = Batch()
        self._writing: Batch | None = None
        self._written = Signal()
        self._resting = False
        self.resumes: int = self._notes.resumes + claimed.crashed
        if claimed.crashed:
            self._batch.notes.append(Resumes(self.resumes))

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
        self._batch.notes.append(Resumes(self.resumes + (not self._resting)))

    async def sync(self) -> None:
        batch = self._batch or self._writing
        while self.detached or (batch is not None and not batch.stored):
            await self._written.wait()

    # Records

    def append(self, turn_id: str, record: records.Record) -> None:
        if isinstance(record, records.CallAnswered):
            self._answered(record.result)
        if turn_id == self.lease.handle:
            self.pending.records.append(record)
        else:
            self.pending.notes.append(ChildRecord(turn_id, record))

    def _answered(self, result: ToolResult) -> None:
        # Today's code may answer a call without coming to the approval that it waited for.
        self.pending.withdrawn += self._notes.pop_asked(result.call_id)
        if self.resumes and not result.is_error:
            self.resumes = 0
            self.pending.notes.append(Resumes(0))

    def replay(self, turn_id: str) -> Iterable[records.Record]:
        return self._notes.children.pop(turn_id, ())

    def name_child(self, call_id: str, fresh: Iterator[str]) -> str:
        if (name := self._notes.names.get(call_id)) is None:
            name = next(each for each in fresh if each not in self._taken_names)
            self.pending.notes.append(Named(call_id, name))
        return name

    def doom(self, turn_id: str, error: Exception) -> None:
        if isinstance(error, FatalCall):
            self.pending.notes.append(Doomed(turn_id, pack(error.error), error.tool_name))
        else:
            self.pending.notes.append(Doomed(turn_id, pack(error)))

    async def catch_up(self, turn_id: str) -> None:
        self._apply_controls()
        await self.sync()
        if note := self._notes.doomed.get(turn_id):
            error = unpack(note.chain)
            if note.tool_name is not None and isinstance(error, ToolFatalError):
                raise FatalCall(error, note.tool_name)
            raise error

    # Waiting

    async def proceed(self) -> None:
        if self.draining or self.detached:
            with self.parking():
                await Signal().wait()

    @contextmanager
    def parking(self) -> Iterator[None]:
        self.parked.add(task := current_task())
        self._wake()
        try:
            yield
        finally:
            self.parked.discard(task)
            self.rest(False)
            self._wake()

    def rest(self, resting: bool) -> None:
        """While a turn only waits, a crash is not its fault, and so is not counted against it."""
        if resting != self._resting:
            self._resting = resting
            self.pending.notes.append(Resumes(max(0, self.resumes - resting)))

    async def ask(self, request: ApprovalRequest) -> Decision | None:
        earlier = self._notes.asked.get(request.id)
        if earlier is None:
            self.pending.notes.append(Asked(request))
            self.pending.asked.append(Control(request.id, encode(request)))
            await self.sync()
        elif (earlier.tool, earlier.arguments) != (request.tool, request.arguments):
            return Deny("the call changed while it waited for approval.")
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

    def charges_once(self, handle: str) -> bool:
        """Whether the usage of this send to an address has yet to be counted. From now, it has."""
        if handle in self._notes.charged:
            return False
        self._notes.charged.add(handle)
        self._batch.notes.append(Charged(handle))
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
