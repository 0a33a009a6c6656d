"""Turns a conversation of format 1 into one of format 2. Nothing here does any I/O.

Format 1 kept the records of all turns in the journal. Each turn that has ended is folded as it
would be today, and those of an open turn stay in the journal. A journal that cannot be replayed is
left whole, so that it can still be repaired.

A compaction, a reset, a seed or a repeated send replaced the journal with one `Reset`, in which
nothing marks the turns. Those whose handles are left are found by their inputs, and the rest is cut
at its user messages. So the transcript shows that history, and a rewind leaves a part of it.

A send that never began has lost its input. It keeps its handle and its key, but gets no turn.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

import attrs
from msgspec.structs import replace

from retinue.agents import records
from retinue.agents.records import Conversation, Record
from retinue.agents.sends import Err, Ok
from retinue.durable.formats import (
    Done,
    EarlierTry,
    Outcome,
    Queued,
    Resumes,
    Stamp,
    StoredReset,
    Summary,
    corrupt,
    decode,
    encode,
    read_outcome,
    replay,
    stored_request,
)
from retinue.durable.notes import Notes
from retinue.durable.transcripts import cut_at_inputs
from retinue.durable.writer import fold
from retinue.errors import RetinueError
from retinue.messages.parts import Message
from retinue.messages.tools import ApprovalRequest
from retinue.messages.usage import NO_USAGE
from retinue.stores.format_1.reading import OldAgent
from retinue.stores.ops import Request, State, StoredAgent, StoredHandle, Turn

_LAST_SECOND = 2**33


@attrs.define(eq=False)
class _Send:
    """A handle, with what its bytes say. `place` is its index among the agent's handles."""

    stored: StoredHandle
    place: int
    outcome: Outcome | None
    started_at: int | None
    ended_at: int | None
    number: int = 0

    @property
    def is_open(self) -> bool:
        return self.stored.expires_at is None

    @property
    def is_reset(self) -> bool:
        if self.is_open:
            return isinstance(_read(self.stored.payload, Queued), StoredReset)
        return self.outcome is not None and self.outcome.result == Done()

    @property
    def status(self) -> State:
        return self.outcome.status(self.stored.state) if self.outcome else self.stored.state

    @property
    def messages(self) -> tuple[Message, ...]:
        result = self.outcome.result if self.outcome else None
        return result.turn.messages if isinstance(result, Ok | Err) else ()


@attrs.define
class _Turn:
    """One with no `id` gets one of its own."""

    id: str | None
    messages: Sequence[Message]
    entry: bytes
    context: bytes | None = None
    status: State = "done"
    started_at: int | None = None
    is_listed: bool = True
    send: _Send | None = None


@attrs.define
class _Journal:
    """The last `Reset`, the turns that ended after it, and the entries of one that has not."""

    base: records.Reset | None = None
    turns: list[_Turn] = attrs.Factory(list)
    link: bytes | None = None
    rest: list[bytes] = attrs.Factory(list)
    began: records.Began | None = None


def upgrade(old: OldAgent) -> StoredAgent:
    sends = [_send(handle, place) for place, handle in enumerate(old.handles)]
    try:
        journal, is_damaged = _replayed(old.journal), False
    except RetinueError:
        journal, is_damaged = _Journal(rest=old.journal), True
    turns = _with_sends(journal, sends)
    running = next((send for send in sends if send.stored.state == "running"), None)
    if running and (not journal.began or journal.began.turn_id != running.stored.handle):
        running = None
    # A journal that is no running turn's goes with the last turn, or has a number of its own.
    numbers, last = _numbers(turns, sends, first=2 if journal.rest and not running else 1)
    journal_of = max(numbers, default=1) if journal.rest else 0
    if running and journal.began:
        running.started_at, journal_of = _microseconds(journal.began.at), running.number
    stored = _stored_turns(old, turns, numbers)
    if is_damaged:  # This turn cannot be read either, so the transcript does not pass for whole.
        stored = [
            Turn(_own_id(old, 1), "failed", 1, input=b"", started_at=old.now, ended_at=old.now)
        ]
    usage = sum((send.outcome.usage for send in sends if send.outcome), NO_USAGE)
    ends = [turn.ended_at for turn in stored] + [send.ended_at for send in sends]
    return StoredAgent(
        old.agent,
        since=old.since or min(old.now, max(filter(None, ends), default=old.now)),
        sends=last,
        queue=old.queue,
        usage=None if usage == NO_USAGE else encode(usage),
        link=journal.link,
        ended=next((turn.status for turn in reversed(stored) if turn.is_listed), None),
        turns=stored,
        journal=journal.rest,
        journal_of=journal_of,
        handles=[_stored_handle(old, send) for send in sorted(sends, key=lambda s: s.number)],
    )


def lasting_part(stored: StoredAgent) -> StoredAgent:
    """What two upgrades of one conversation share, whenever they were made.

    Times, numbers, usage and the bounds of turns all depend on which handles have expired.
    """
    conversation = Conversation(())
    for turn in stored.turns:
        for record in _read(turn.context or turn.entry, list[Record]) or ():
            conversation.apply(record)
    whole = encode([records.Reset(tuple(conversation.messages), conversation.speaker)])
    handles = [
        replace(
            handle, number=0, sent_at=0, started_at=None,
            requests=[replace(each, asked_at=0) for each in handle.requests],
        )
        for handle in stored.handles
    ]  # fmt: skip
    return StoredAgent(
        stored.agent, 0, 0, link=stored.link, journal=[whole, *stored.journal], handles=handles
    )


# Reading


def _read(data: bytes | None, kind: Any) -> Any:
    """`None` if it is damaged. The bytes are carried over, and say so to whoever needs them."""
    with suppress(RetinueError):
        return decode(data or b"", kind)
    return None


def _microseconds(seconds: float | None) -> int | None:
    return round(seconds * 1e6) if seconds and 0 < seconds < _LAST_SECOND else None


def _send(handle: StoredHandle, place: int) -> _Send:
    outcome = None
    if handle.outcome is not None:
        with suppress(RetinueError):
            outcome = read_outcome(handle.outcome)
    stamps = (_read(event, Stamp) for event in (*handle.events[:1], *handle.events[-1:]))
    first, last = [_microseconds(stamp and stamp.at) for stamp in stamps] or (None, None)
    return _Send(handle, place, outcome, first, last)


def _replayed(entries: list[bytes]) -> _Journal:
    conversation, journal = Conversation(()), _Journal()
    start, opening = 0, list[Record]()
    for position, entry in enumerate(entries):
        written = decode(entry, list[Record])
        for index, record in enumerate(written):
            if isinstance(record, records.Began):
                if journal.began:
                    raise corrupt("a turn has no end")
                journal.began, start, opening = record, position, written[index:]
                conversation.was_replaced = False
            replay(conversation, record)
            if journal.began and isinstance(record, records.Settled):
                _add_turn(journal, journal.began, record.status, conversation)
            elif not journal.began and not isinstance(record, records.Linked):
                journal.base = records.Reset(tuple(conversation.messages), conversation.speaker)
                journal.turns.clear()
            if not journal.began:
                journal.link = encode([conversation.link]) if conversation.link else None
    if journal.began:
        journal.rest = [encode(opening), *entries[start + 1 :]]
    return journal


def _add_turn(
    journal: _Journal, began: records.Began, status: State, conversation: Conversation
) -> None:
    entry, context, _ = fold(conversation)
    if began.repeats is not None:
        for turn in journal.turns:
            turn.is_listed &= turn.id != began.turn_id
    messages, at = conversation.last_added or (), _microseconds(began.at)
    journal.turns.append(_Turn(began.turn_id, messages, entry, context, status, at))
    journal.began = None


# Which send each turn was


def _with_sends(journal: _Journal, sends: list[_Send]) -> list[_Turn]:
    """All the turns, those of the `Reset` first."""
    settled = {send.stored.handle: send for send in sends if not send.is_open}
    for turn in reversed(journal.turns):  # A key that has expired may have been used again.
        turn.send = settled.pop(turn.id or "", None)
    later = min((turn.send.place for turn in journal.turns if turn.send), default=len(sends))
    earlier = [send for send in settled.values() if send.place < later]
    if journal.began:
        earlier = [send for send in earlier if send.stored.handle != journal.began.turn_id]
    turns = (_turns_in(journal.base, earlier) if journal.base else []) + journal.turns
    for send in sends:
        if tried := _read(send.stored.tried, EarlierTry):
            _take_back(turns, send.stored.handle, tried)
    return turns


def _turns_in(base: records.Reset, sends: list[_Send]) -> list[_Turn]:
    """Cut a history from its end, for as long as the latest sends' inputs are found in it."""
    if not base.messages:  # With no entry at all, the conversation would get its agent's seed.
        return [_Turn(None, (), encode([records.Added((), base.speaker)]), is_listed=False)]
    history, end, is_last = base.messages, len(base.messages), True
    parts: list[tuple[Sequence[Message], _Send | None]] = []
    for send in reversed(sends):
        if not end or send.is_reset:
            break
        if not send.stored.events:
            continue
        found = (i for i in reversed(range(end)) if _is_input(history[i], send))
        if (start := next(found, None)) is None:
            if is_last:  # This turn's own compaction has removed its input.
                parts.append((last := cut_at_inputs(history)[-1], send))
                end -= len(last)
            break
        stop = start + len(send.messages)
        if not send.messages or stop > end or history[start:stop] != send.messages:
            stop = end
        parts += [(part, None) for part in reversed(cut_at_inputs(history[stop:end]))]
        parts.append((history[start:stop], send))
        end, is_last = start, False
    parts += [(part, None) for part in reversed(cut_at_inputs(history[:end]))]
    turns: list[_Turn] = []
    for messages, owner in parts:
        entry = encode([records.Added(tuple(messages), None if turns else base.speaker)])
        turns.append(_Turn(owner.stored.handle if owner else None, messages, entry, send=owner))
    return turns[::-1]


def _is_input(message: Message, send: _Send) -> bool:
    fingerprint = send.stored.fingerprint
    return message.role == "user" and sha256(encode(message)).hexdigest()[:32] == fingerprint


def _take_back(turns: list[_Turn], handle: str, tried: EarlierTry) -> None:
    """The earlier try of a send that has been queued anew is not listed."""
    for turn in reversed(turns):
        if turn.id in (None, handle) and EarlierTry.of(turn.messages) == tried:
            turn.id, turn.is_listed = handle, False
            return


def _numbers(turns: list[_Turn], sends: list[_Send], first: int) -> tuple[list[int], int]:
    """Number the turns in their order, and the other sends among them. Also returns the last."""
    limits, limit = [], min((send.place for send in sends if send.is_open), default=len(sends))
    for turn in reversed(turns):
        limits.append(limit := min(limit, turn.send.place) if turn.send else limit)
    taken = {turn.send for turn in turns}
    others = deque(send for send in sends if send not in taken)
    numbers, number = [], first - 1
    for turn, limit in zip(turns, reversed(limits), strict=True):
        while others and others[0].place < limit:
            others.popleft().number = number = number + 1
        numbers.append(number := number + 1)
        if turn.send:
            turn.send.number = number
    for send in others:
        send.number = number = number + 1
    return numbers, number


# Writing


def _stored_turns(old: OldAgent, turns: list[_Turn], numbers: list[int]) -> list[Turn]:
    """A turn whose times are lost has those of the start of the next."""
    stored, next_at = [], old.now
    for turn, number in zip(reversed(turns), reversed(numbers), strict=True):
        send, summary, status = turn.send, Summary(), turn.status
        started_at = turn.started_at or (send and send.started_at) or next_at
        ended_at = max(started_at, (send and send.ended_at) or 0)
        if send:
            send.started_at, status = started_at, send.status
            summary = Summary.of(send.outcome, is_retry=False) if send.outcome else summary
        id = turn.id or _own_id(old, number)
        parts = turn.entry, turn.context, None, encode(summary)
        stored.append(Turn(id, status, number, *parts, started_at, ended_at, turn.is_listed))
        next_at = started_at
    return stored[::-1]


def _own_id(old: OldAgent, number: int) -> str:
    return sha256(f"{old.agent}#{number}".encode()).hexdigest()[:24]


def _stored_handle(old: OldAgent, send: _Send) -> StoredHandle:
    handle, is_listed, started_at = send.stored, not send.is_reset, send.started_at
    if send.is_open:
        handle = replace(handle, payload=handle.payload or b"")
    if handle.state == "running":
        started_at = started_at or old.now
        if old.has_crashed:
            handle = replace(handle, notes=[*handle.notes, *_crash_note(handle)])
    return replace(
        handle,
        number=send.number,
        sent_at=min(handle.sent_at, started_at or handle.sent_at),
        is_listed=is_listed,
        has_failed=is_listed and send.status == "failed",
        started_at=started_at,
        requests=list(map(_with_filters, handle.requests)),
    )


def _with_filters(old: Request) -> Request:
    if (asked := _read(old.data, ApprovalRequest)) is None:
        return old
    return replace(stored_request(asked), id=old.id, data=old.data, asked_at=old.asked_at)


def _crash_note(handle: StoredHandle) -> list[bytes]:
    """The lease is not carried over, so the next claim cannot tell that it ran out."""
    with suppress(RetinueError):
        counted = Notes(handle.notes, handle.handle).resumes
        return [encode([Resumes(counted.count + 1, counted.excused)])]
    return []
