"""The list of a store's conversations, read in pages."""

from collections import deque
from collections.abc import AsyncIterator
from datetime import datetime
from typing import get_args

import msgspec
from msgspec.structs import replace

from retinue.actors.loops import either_checkpoint, either_loop_unowned
from retinue.checks import invalid, shown
from retinue.durable.formats import read_usage
from retinue.durable.names import as_datetime, escaped, id_in, kind_of, unescaped
from retinue.messages.usage import Usage
from retinue.stores import ops
from retinue.stores.ops import Condition
from retinue.stores.store import Link

_PAGE = 200

# A change is stored a little after its time was taken, and so may show up behind a later one.
_OVERLAP_MICROSECONDS = 5_000_000


class ConversationInfo(msgspec.Struct, frozen=True):
    """A stored conversation. `since` is its last change of state, end of a turn, or rewind.

    `turns` is the length of its transcript. `usage` is all that its ended turns have spent, and
    neither a rewind nor a reset takes any back.
    """

    kind: str
    id: str
    state: Condition
    since: datetime
    turns: int
    usage: Usage


def info_of(listing: ops.Listing) -> ConversationInfo:
    kind, id = unescaped(kind_of(listing.agent)), id_in(listing.agent)
    since, usage = as_datetime(listing.since), read_usage(listing.usage)
    return ConversationInfo(kind, id, listing.condition, since, listing.turns, usage)


def first_page(kind: str | None, state: ops.Condition | None, prefix: str | None) -> ops.ListAgents:
    if state is not None and state not in (states := get_args(ops.Condition)):
        raise invalid(f"state must be one of {', '.join(states)}, not {shown(state)}.")
    name = None if kind is None else escaped("kind", kind)
    return ops.ListAgents(_PAGE, name, state, "" if prefix is None else escaped("prefix", prefix))


class Conversations(AsyncIterator[ConversationInfo]):
    """Gives each conversation once. It holds nothing open, so it is safe to drop at any point.

    One that changes before its page is read moves to the front, which has been passed. So a last
    pass looks through what has changed since the first page, in the direction that things move.
    """

    def __init__(self, link: Link, first: ops.ListAgents) -> None:
        self._link = link
        self._next: ops.ListAgents | None = first
        self._page: deque[ops.Listing] = deque()
        self._began: ops.Cursor | None = None
        self._seen: set[int] = set()

    async def __anext__(self) -> ConversationInfo:
        await either_checkpoint()
        while not self._page:
            if self._next is None:
                raise StopAsyncIteration
            await self._read(self._next)
        return info_of(self._page.popleft())

    @either_loop_unowned
    async def _read(self, op: ops.ListAgents) -> None:
        found = await self._link.do(op)
        self._page += [each for each in found if hash(each.agent) not in self._seen]
        self._seen.update(hash(each.agent) for each in found)
        if len(found) == op.count:
            self._began = self._began or ops.Cursor(found[0].since - _OVERLAP_MICROSECONDS)
            self._next = replace(op, cursor=ops.Cursor(found[-1].since, found[-1].agent))
        elif self._began and not op.is_rising:
            self._next = replace(op, cursor=self._began, is_rising=True)
        else:
            self._next = None
