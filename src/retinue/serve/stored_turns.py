"""The turns that a chat or the console shows of a stored conversation."""

import msgspec

from retinue.durable.transcripts import Detailed
from retinue.messages.parts import Message


class JournalTurn(msgspec.Struct):
    """A turn that has begun. One that has not ended has no `status`."""

    handle: str | None
    messages: list[Message]
    status: str | None = None
    at: float | None = None
    steers: tuple[Message, ...] = ()
    is_retry: bool = False


def turns_of(read: list[Detailed]) -> list[JournalTurn]:
    return [
        JournalTurn(
            each.turn.id,
            list(each.turn.messages),
            each.turn.status if each.turn.ended_at else None,
            each.turn.started_at.timestamp() if each.turn.started_at else None,
            each.steers,
            each.is_retry,
        )
        for each in read
        if each.has_begun
    ]
