"""One hosted turn's records, from their commit until the next write takes them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from trio.lowlevel import Task, current_task

from retinue.actors.signal import Signal
from retinue.agents import records
from retinue.agents.budgets import Budget, Meter, Meters
from retinue.errors import ToolFatalError
from retinue.messages.approvals import ApprovalRequest, Decision, Deny
from retinue.messages.usage import NO_USAGE, Usage
from retinue.runtime.hosted.formats import (
    Asked,
    ChildRecord,
    Doomed,
    Note,
    Resumes,
    Spent,
    decode,
    encode,
)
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
    """Implements `agents.journal.Journal`. Once `detached`, it records nothing: a suspension."""

    def __init__(self, claimed: Claimed, wake: Callable[[], None]) -> None:
        self.lease = claimed.lease
        self.nonce = ""
        self.detached = False
        self.draining = False
        self.resumes = 0
        self.rewrites = False  # whether the history was replaced, so that older entries can go
        self.decisions: dict[str, Decision] = {}
        self.parked: set[Task] = set()  # they wait for a person, an address or the next owner
        self._wake = wake
        self._batch = Batch()
        self._writing: Batch | None = None
        self._written = Signal()
        self._children: defaultdict[str, list[records.Record]] = defaultdict(list)
        self._spent: dict[str, Spent] = {}
        self._doomed: dict[str, Doomed] = {}
        self._asked: dict[str, ApprovalRequest] = {}
        for entry in claimed.notes:
            for note in decode(entry, list[Note]):
                self._recall(note)

    def _recall(self, note: Note) -> None:
        match note:
            case ChildRecord():
                self._children[note.turn_id].append(note.record)
            case Spent():
                self._count(note)
            case Doomed():
                self._doomed[note.turn_id] = note
            case Asked():
                self._asked[note.request.id] = note.request
            case Resumes():
                self.resumes = note.count

    @property
    def pending(self) -> Batch:
        """The batch to add to."""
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

    def count_resumes(self, count: int) -> None:
        self.resumes = count
        self.pending.notes.append(Resumes(count))

    def append(self, turn_id: str, record: records.Record) -> None:
        if self.resumes and isinstance(record, records.CallAnswered) and not record.result.is_error:
            self.count_resumes(0)
        if turn_id == self.lease.handle:
            self.rewrites |= isinstance(record, (records.Reset, records.Summarised))
            self.pending.records.append(record)
        elif not isinstance(record, records.Settled):  # resumed, a child comes to the same end
            self.pending.notes.append(ChildRecord(turn_id, record))

    def replay(self, turn_id: str) -> Iterable[records.Record]:
        return self._children.pop(turn_id, ())

    async def sync(self) -> None:
        batch = self._batch or self._writing
        while self.detached or (batch is not None and not batch.stored):
            await self._written.wait()

    async def proceed(self) -> None:
        if self.draining:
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

    def meters(self, key: str, *budgets: Budget | None) -> Meters:
        before = self._spent.get(key, Spent(key))
        meters = [Meter(budget) for budget in budgets if budget is not None]
        for meter in meters:
            meter.add(before.usage)
            meter.add_calls(before.tool_calls)
        return (*meters, Account(self, key))

    def spent(self, key: str) -> Usage:
        return self._spent[key].usage if key in self._spent else NO_USAGE

    @property
    def tool_calls(self) -> int:
        return self._spent.get(self.lease.handle, Spent("")).tool_calls

    def spend(self, spent: Spent) -> None:
        self._count(spent)
        self.pending.notes.append(spent)

    def _count(self, more: Spent) -> None:
        if (was := self._spent.get(more.key)) is not None:
            more = Spent(more.key, was.usage + more.usage, was.tool_calls + more.tool_calls)
        self._spent[more.key] = more

    def doom(self, turn_id: str, error: ToolFatalError, tool_name: str) -> None:
        self.pending.notes.append(Doomed(turn_id, tool_name, pack(error)))

    def doomed(self, turn_id: str) -> tuple[ToolFatalError, str] | None:
        if (note := self._doomed.get(turn_id)) is None:
            return None
        error = unpack(note.chain)
        assert isinstance(error, ToolFatalError)
        return error, note.tool_name

    async def ask(self, request: ApprovalRequest) -> Decision | None:
        earlier = self._asked.get(request.id)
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
