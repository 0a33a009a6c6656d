"""One page of conversations or of what waits, and the cursor that leads to the next.

A cursor is only a place in the order of the list. Whose entries are listed never depends on
it, so it needs no signature, and it names a conversation only as its caller knows it.
"""

import heapq
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Annotated

import msgspec
from msgspec.structs import replace

from retinue.agents.answers import Entry
from retinue.durable.answering import Answering, Filter, place_of
from retinue.durable.listing import ConversationInfo, first_page, info_of
from retinue.durable.names import (
    MAX_LENGTH,
    address_in,
    agent_name,
    as_datetime,
    as_microseconds,
    unescaped,
)
from retinue.errors import RetinueError
from retinue.messages.tools import WaitingCall
from retinue.serve.callers import View
from retinue.serve.responses import bad_request
from retinue.stores import ops
from retinue.stores.store import Link

Count = Annotated[int, msgspec.Meta(ge=1, le=1000)]
Name = Annotated[str, msgspec.Meta(max_length=MAX_LENGTH)]

_PLACE = re.compile(r"([0-9]{1,16}) (.*)", re.DOTALL)
_CONVERSATION = re.compile(r"(?:([^/]*)/([^/]*))?")
_FEWEST_READ = 100


class Page(msgspec.Struct, frozen=True):
    """`next` is the `cursor` of the next page, or null if this is the last."""

    conversations: list[ConversationInfo]
    next: str | None


async def read_page(
    link: Link,
    view: View,
    kinds: list[str] | None,
    *,
    state: ops.Condition | None,
    prefix: str,
    limit: int,
    cursor: str | None,
) -> Page:
    """The viewer's conversations of these kinds, or of every kind."""
    if (excess := len(stored := view.stored_id(prefix)) - MAX_LENGTH) > 0:
        raise bad_request("prefix", f"A prefix may have {len(prefix) - excess:,} characters.")
    place = None if cursor is None else _conversation_in(cursor, view)
    firsts = [first_page(kind, state, stored) for kind in ([None] if kinds is None else kinds)]
    calls = [link.submit(replace(first, count=limit + 1, cursor=place)) for first in firsts]
    pages = [await call.get() for call in calls]
    merged = heapq.merge(*pages, key=lambda each: (each.since, each.agent), reverse=True)
    found = list(islice(merged, limit + 1))
    listed = [replace(each, id=view.given_id(each.id)) for each in map(info_of, found[:limit])]
    if len(found) <= limit:
        return Page(listed, None)
    # An id may be too long for a URL, so it goes into the cursor only where it must break a tie.
    since, last = found[limit - 1].since, listed[-1]
    name = agent_name(last.kind, last.id) if found[limit].since == since else ""
    return Page(listed, _cursor(since, name))


def _conversation_in(cursor: str, view: View) -> ops.Cursor:
    with suppress(ValueError, RetinueError):
        since, name = _read(cursor)
        if found := _CONVERSATION.fullmatch(name):
            kind, id = found.groups()
            name = "" if id is None else agent_name(unescaped(kind), view.stored_id(unescaped(id)))
            return ops.Cursor(since, name)
    raise bad_request("cursor", "The cursor is not valid. Pass the `next` of the page before.")


async def read_answerable(
    answering: Answering, view: View, sort: type[Entry], wanted: Filter
) -> Sequence[Entry]:
    """The requests or calls that the viewer may answer, as they are stored.

    For anyone but an operator the store is asked only for what is theirs, and the rest of the
    filter is applied here. With two filters, a store might search all that match the other.
    """
    read: Callable[[Filter], Awaitable[Sequence[Entry]]]
    read = answering.waiting if sort is WaitingCall else answering.approvals
    if view.caller.operator:
        return await read(wanted)
    kind, limit = wanted.kind, wanted.limit
    theirs = Filter(limit=limit and max(limit, _FEWEST_READ), after=wanted.after)
    if wanted.id is None:
        theirs = theirs._replace(owner=view.owner)
    else:
        theirs = theirs._replace(kind=kind, id=wanted.id)
    found: list[Entry] = []
    while limit is None or len(found) < limit:
        page = await read(theirs)
        found += [
            each
            for each in page
            if view.may_answer(each)
            and view.owns(each.path)
            and wanted.tool in (None, each.tool)
            and kind in (None, _kind_that_waits(each.path))
        ]
        if len(page) != theirs.limit:
            break
        theirs = theirs._replace(after=place_of(page[-1]))
    return found[:limit]


def _kind_that_waits(path: tuple[str, ...]) -> str:
    return [kind for kind, id in map(address_in, path) if id][-1]


def cursor_after(entry: Entry) -> str:
    since, id = place_of(entry)
    return _cursor(as_microseconds(since), id)


def place_in(cursor: str) -> tuple[datetime, str]:
    with suppress(ValueError):
        since, id = _read(cursor)
        if len(id) <= MAX_LENGTH:
            return as_datetime(since), id
    raise bad_request("cursor", "The cursor is not valid. Pass the last page's Next-Cursor header.")


def _cursor(since: int, name: str) -> str:
    return urlsafe_b64encode(f"{since} {name}".encode()).decode().rstrip("=")


def _read(cursor: str) -> tuple[int, str]:
    if not (found := _PLACE.fullmatch(urlsafe_b64decode(f"{cursor}==").decode())):
        raise ValueError(cursor)
    return int(found[1]), found[2]
