"""From a turn's records and events to the store, one write at a time."""

from retinue.actors.cell import logger
from retinue.agents import records
from retinue.durable.formats import (
    Outcome,
    Raised,
    earlier_try,
    encode,
    encode_event,
    encode_outcome,
    stamped,
)
from retinue.durable.journal import TurnJournal
from retinue.durable.packing import pack
from retinue.durable.residents import LeaseLost, Resident
from retinue.errors import RetinueError
from retinue.messages.events import Event, TextDelta, ThinkingDelta
from retinue.messages.parts import ToolResult
from retinue.messages.turn import Turn, TurnStatus
from retinue.messages.usage import NO_USAGE, Usage
from retinue.stores.ops import Lease, Renew, Settlement, State, Write
from retinue.stores.store import Link

DELTAS = (TextDelta, ThinkingDelta)

_TRIES = 3  # at one write, each after the store has answered something else


class Unwritable(Exception):
    """The store works, but fails on what this turn has to write."""


class Writer:
    """After any error nothing more may be written, since the journal could have a gap."""

    def __init__(self, link: Link, journal: TurnJournal, resident: Resident) -> None:
        self.resident = resident
        self.events: list[Event] = []  # the job's own list, which grows
        self._link = link
        self._journal = journal
        self._events_taken = 0
        self._writes = 0
        self.queue: str | None = None  # where the turn is to wait, once it is released

    @property
    def is_behind(self) -> bool:
        return self._journal.is_dirty or self._events_taken < len(self.events)

    def detach(self) -> None:
        """Store what has happened so far, and nothing that happens from now on."""
        self._journal.detached, self.events = True, list(self.events)

    def discard(self) -> None:
        """Leave the store as the death of the process would."""
        self.events = []
        self._journal.die()

    async def settle(self, state: State, outcome: Outcome) -> None:
        """If the history was replaced, the older entries go."""
        resident, conversation = self.resident, self.resident.conversation
        rewrite = encode(conversation.as_records()) if conversation.was_replaced else None
        again = encode(tried) if (tried := earlier_try(outcome)) else None
        await self.write(Settlement(state, encode_outcome(outcome), rewrite, again))
        if rewrite is not None:
            resident.generation, resident.length = self._journal.lease.token, 1
            conversation.was_replaced = False

    async def write(self, settlement: Settlement | None = None, *, release: bool = False) -> None:
        batch, events = self._journal.take(), self.events[self._events_taken :]
        self._events_taken += len(events)
        encoded = [encode_event(event) for event in events]
        kept = [data for data, e in zip(encoded, events, strict=True) if type(e) not in DELTAS]
        appends = batch.records and not (settlement and settlement.rewrite)
        op = Write(
            self._journal.lease,
            entry=encode(batch.records) if batch.records else None,
            note=encode(batch.notes) if batch.notes and settlement is None else None,
            events=[stamped(data) for data in kept],
            live=b"[%b]" % b",".join(encoded) if events else None,
            asked=batch.asked,
            withdrawn=batch.withdrawn,
            absorbed=batch.absorbed,
            settlement=settlement,
            release=release,
            queue=self.queue,
            position=self.resident.length if appends else None,
            serial=self._writes,
        )
        if not await self._store(op):
            raise LeaseLost(
                "its lease has passed to another worker, it was deleted, or the store has lost "
                "its last writes"
            )
        self._writes += 1
        self.resident.length += op.entry is not None
        self._journal.mark_stored(batch)

    async def _store(self, op: Write) -> bool:
        """A write outlasts an outage of any length, since it may hold the result of a call."""
        for _ in range(_TRIES):
            try:
                return await self._link.submit(op).get()
            except RetinueError as error:
                fault = error
            if not await self._is_held_after(fault):
                return False
        raise Unwritable(fault.message)

    async def _is_held_after(self, fault: RetinueError) -> bool:
        while not (self._journal.draining or self._link.is_closed):
            try:
                return await self._link.submit(Renew(self._journal.lease)).get() is not None
            except RetinueError as error:
                if (fault := error).code != "STORE_UNAVAILABLE":
                    break
        raise LeaseLost(fault.message)

    def count_as_crash(self) -> None:
        """Release a turn that is `Unwritable`, so that it ends at the limit on resumes."""
        self.discard()
        note = encode(self._journal.take().notes)
        self._link.insist(Write(self._journal.lease, note=note, release=True))

    def commit(self, record: records.Record) -> None:
        """A record of the host's own, when no turn is running to commit it."""
        self.resident.conversation.apply(record)
        self._journal.append(self._journal.lease.handle, record)

    def close_turn(self, status: TurnStatus) -> Turn | None:
        """End the open turn, if there is one, with a valid history (G3)."""
        conversation = self.resident.conversation
        if (turn_id := conversation.turn_id) is None:
            return None
        progress = conversation.progress
        for call in list(progress.waiting.values()):
            ran = call.id in progress.running and not progress.running[call.id].never_ran
            text = "its outcome is unknown" if ran else "this call did not run"
            text = f"The turn ended, and {text}.{progress.items_done(call.id)}"
            self.commit(records.CallAnswered(ToolResult(call.id, call.name, text, True)))
        self.commit(records.Settled(status))
        return Turn(turn_id, status, tuple(progress.added))


def fail_unwritten(link: Link, lease: Lease, error: Exception, usage: Usage = NO_USAGE) -> None:
    """Fail a handle whose records cannot be read or written, and leave its journal as it is."""
    logger.error("A turn of %s cannot go on", lease.agent, exc_info=error)
    outcome = encode(Outcome(Raised(pack(error)), usage))
    link.insist(Write(lease, settlement=Settlement("failed", outcome)))
