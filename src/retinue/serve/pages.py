"""One page of the list of conversations, and the cursor that leads to the next.

A cursor is only a place in the order of changes. Whose conversations are listed never depends on
it, so it needs no signature, and it names a conversation only as its caller knows it.
"""

import heapq
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from itertools import islice

import msgspec
from msgspec.structs import replace

from retinue.durable.listing import ConversationInfo, first_page, info_of
from retinue.durable.names import MAX_LENGTH, agent_name, unescaped
from retinue.errors import RetinueError
from retinue.serve.callers import View
from retinue.serve.responses import bad_request
from retinue.stores import ops
from retinue.stores.store import Link

_PLACE = re.compile(r"([0-9]{1,16}) (?:([^/]*)/([^/]*))?")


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
    place = None if cursor is None else _place_in(cursor, view)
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
    return Page(listed, urlsafe_b64encode(f"{since} {name}".encode()).decode().rstrip("="))


def _place_in(cursor: str, view: View) -> ops.Cursor:
    with suppress(ValueError, RetinueError):
        if found := _PLACE.fullmatch(urlsafe_b64decode(f"{cursor}==").decode()):
            since, kind, id = found.groups()
            name = "" if id is None else agent_name(unescaped(kind), view.stored_id(unescaped(id)))
            return ops.Cursor(int(since), name)
    raise bad_request("cursor", "The cursor is not valid. Pass the `next` of the page before.")
