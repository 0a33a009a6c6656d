"""A stored conversation turn by turn, and the times of its events, as any process can read them."""

import msgspec

from retinue.agents import records
from retinue.agents.records import Conversation
from retinue.durable.formats import Stamp, decode, replay
from retinue.durable.names import agent_name, escaped
from retinue.messages.history import TurnStatus
from retinue.messages.parts import Message
from retinue.stores import ops
from retinue.stores.store import Link


class JournalTurn(msgspec.Struct):
    """A part of a history. One that a reset or a compaction put there has no `handle`."""

    handle: str | None
    messages: list[Message]
    status: TurnStatus | None = None
    at: float | None = None
    steers: tuple[Message, ...] = ()
    """Those that the model has yet to hear."""
    is_retry: bool = False
    """Whether its key ran it again, so that its handle once told of another try."""


async def turns_of(link: Link, kind: str, id: str) -> list[JournalTurn]:
    """A conversation, turn by turn."""
    journal = await link.do(ops.ReadJournal(agent_name(kind, id)))
    conversation = Conversation(())
    turns: list[JournalTurn] = []
    for entry in journal.entries:
        for record in decode(entry, list[records.Record]):
            replay(conversation, record)
            match record:
                case records.Reset():
                    turns = _split(record.messages)
                case records.Began():
                    added = conversation.progress.added  # This list goes on growing.
                    if is_retry := record.repeats is not None:
                        turns = _without_earlier_try(turns, record.turn_id, added)
                    turn = JournalTurn(record.turn_id, added, at=record.at, is_retry=is_retry)
                    turns.append(turn)
                case records.Settled():
                    turns[-1].status = record.status
    if conversation.turn_id is not None:
        turns[-1].steers = tuple(conversation.progress.unheard)
    return turns


def _without_earlier_try(
    turns: list[JournalTurn], handle: str, moved: list[Message]
) -> list[JournalTurn]:
    """If the journal was rewritten since, that try has no handle and is known by its messages."""
    if any(turn.handle == handle for turn in turns):
        return [turn for turn in turns if turn.handle != handle]
    return [turn for turn in turns if not any(turn.messages[0] is each for each in moved)]


def _split(messages: tuple[Message, ...]) -> list[JournalTurn]:
    turns: list[JournalTurn] = []
    for message in messages:
        if message.role == "user" or not turns:
            turns.append(JournalTurn(None, [], "done"))
        turns[-1].messages.append(message)
    return turns


async def event_times(link: Link, handle: str, since: int) -> list[float | None]:
    """When each of a handle's events was stored, after the first `since`. Empty once expired."""
    status = await link.do(ops.Read(escaped("id", handle), since))
    return [decode(event, Stamp).at for event in status.events] if status else []
