"""From a turn's records and events to the store, one write at a time."""

from retinue.agents import records
from retinue.messages.events import Event, TextDelta, ThinkingDelta
from retinue.runtime.hosted.formats import Outcome, encode, encode_event
from retinue.runtime.hosted.journal import TurnJournal
from retinue.runtime.hosted.residents import Resident
from retinue.stores.link import Link
from retinue.stores.ops import Settlement, State, Write

DELTAS = (TextDelta, ThinkingDelta)


class LeaseLost(Exception):
    pass


class Writer:
    """After any error nothing more may be written, since the journal could have a gap."""

    def __init__(self, link: Link, journal: TurnJournal, resident: Resident) -> None:
        self.events: list[Event] = []
        self._link = link
        self._journal = journal
        self._resident = resident
        self._events_taken = 0

    @property
    def is_behind(self) -> bool:
        return self._journal.is_dirty or self._events_taken < len(self.events)

    async def settle(self, state: State, outcome: Outcome) -> None:
        rewrite, conversation = None, self._resident.conversation
        if self._journal.rewrites:
            rewrite = encode(conversation.as_records())
        await self.write(Settlement(state, encode(outcome), rewrite))
        if rewrite is not None:
            self._resident.generation, self._resident.length = self._journal.lease.token, 1

    async def write(self, settlement: Settlement | None = None, *, release: bool = False) -> None:
        batch, events = self._journal.take(), self.events[self._events_taken :]
        self._events_taken += len(events)
        encoded = [encode_event(event) for event in events]
        op = Write(
            self._journal.lease,
            entry=encode(batch.records) if batch.records else None,
            note=encode(batch.notes) if batch.notes and settlement is None else None,
            events=[data for data, e in zip(encoded, events, strict=True) if type(e) not in DELTAS],
            live=b"[%b]" % b",".join(encoded) if events else None,
            asked=batch.asked,
            withdrawn=batch.withdrawn,
            absorbed=batch.absorbed,
            settlement=settlement,
            release=release,
        )
        if not await self._link.submit(op).get():
            raise LeaseLost
        self._resident.length += op.entry is not None
        self._journal.mark_stored(batch)

    def commit(self, record: records.Record) -> None:
        """A record of the host's own, when no turn is running to commit it."""
        self._resident.conversation.apply(record)
        self._journal.append(self._journal.lease.handle, record)
