"""What any process can do about the calls that wait: list them, decide them and resolve them.

A spawned agent's calls wait in this supervisor's `Requests`, and a hosted agent's in the store.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from retinue.actors.root import Root
from retinue.agents import records
from retinue.agents.answers import Decided, Entry, Expected, Resolved, id_of
from retinue.agents.later import check_result
from retinue.agents.requests import Requests
from retinue.checks import check_count, check_type, invalid
from retinue.durable.formats import decode, encode, records_in
from retinue.durable.names import agent_name, as_datetime, as_microseconds, escaped, owner_of
from retinue.durable.notes import Notes
from retinue.messages.tools import ApprovalRequest, WaitingCall
from retinue.stores import ops
from retinue.stores.store import Link

_PAGE = 500
_MOST_LEVELS = 64  # A call's id has two dots for each level of delegation.

# A call's id begins with its handle's, then perhaps the number of the send, and then a dot.
_SEND_NUMBER = re.compile(r"-\d+$")


class Filter(NamedTuple):
    """Which entries to list. `owner` is as `owner_of` gives it, and `after` a `since` and an id."""

    kind: str | None = None
    id: str | None = None
    tool: str | None = None
    limit: int | None = None
    after: tuple[datetime, str] | None = None
    owner: str | None = None
    ids: list[str] | None = None

    def takes_spawned(self, entry: Entry) -> bool:
        return (
            self.kind is None
            and self.tool in (None, entry.tool)
            and (self.after is None or place_of(entry) > self.after)
            and (self.owner is None or self.owner == owner_of(entry.path))
            and (self.ids is None or id_of(entry) in self.ids)
        )


def place_of(entry: Entry) -> tuple[datetime, str]:
    return entry.since, id_of(entry)


def checked_filter(
    sort: type, kind: str | None, id: str | None, tool: str | None, limit: int | None, after: Any
) -> Filter:
    for name, text in (("kind", kind), ("id", id), ("tool", tool)):
        if text is not None:
            escaped(name, text)
    if id is not None and kind is None:
        raise invalid("An id names a conversation only together with its kind. Give kind= too.")
    if limit is not None:
        check_count("limit", limit)
    if after is not None:
        check_type("after, the last entry of the page before,", after, sort)
    return Filter(kind, id, tool, limit, None if after is None else place_of(after))


class Answering:
    def __init__(self, root: Root, link: Link | None) -> None:
        self._spawned = root.service(Requests)
        self._link = link

    async def approvals(self, wanted: Filter) -> list[ApprovalRequest]:
        stored = [
            replace(decode(each.data, ApprovalRequest), since=as_datetime(each.asked_at))
            for each in await self._stored("approval", wanted)
        ]
        return self._with_spawned(stored, ApprovalRequest, wanted)

    async def waiting(self, wanted: Filter) -> list[WaitingCall]:
        stored = [decode(each.data, Expected).call for each in await self._stored("result", wanted)]
        return self._with_spawned(stored, WaitingCall, wanted)

    async def _stored(self, role: ops.RequestRole, wanted: Filter) -> list[ops.Request]:
        kind, id, tool, limit, after, owner, ids = wanted
        op = ops.ListRequests(
            role, _PAGE, after and (as_microseconds(after[0]), _stored_id(after[1])),
            ids and [_stored_id(each) for each in ids],
            kind=None if kind is None else escaped("kind", kind),
            agent=None if kind is None or id is None else agent_name(kind, id),
            tool=None if tool is None else escaped("tool", tool),
            owner=owner,
        )  # fmt: skip
        found: list[ops.Request] = []
        while self._link is not None and len(found) != limit:
            op = replace(op, count=_PAGE if limit is None else min(_PAGE, limit - len(found)))
            found += (page := await self._link.do(op))
            if len(page) < op.count:
                break
            op = replace(op, after=(page[-1].asked_at, page[-1].id))
        return found

    def _with_spawned(self, stored: list[Any], sort: type, wanted: Filter) -> list[Any]:
        spawned = [e for e in self._spawned.listed() if type(e) is sort and wanted.takes_spawned(e)]
        return sorted([*stored, *spawned], key=place_of)[: wanted.limit] if spawned else stored

    async def decide(self, id: str, answer: Decided) -> bool:
        if isinstance(self._spawned.question(id), ApprovalRequest):
            return self._spawned.answer(id, answer)
        control = ops.Control(_stored_id(id), encode(answer))
        return self._link is not None and await self._link.do(ops.Answer("approval", control))

    async def resolve(self, call_id: str, answer: Resolved) -> bool:
        if isinstance(question := self._spawned.question(call_id), Expected):
            check_result(question, answer)
        if not isinstance(question, ApprovalRequest) and self._spawned.answer(call_id, answer):
            return True
        if self._link is None:
            return False
        early_for = None
        if asked := await self._stored("result", Filter(ids=[call_id])):
            check_result(decode(asked[0].data, Expected), answer)
        elif (found := await _open_call(self._link, call_id)) is None:
            return False
        else:
            early_for, started = found
            if started.expected is not None:  # It is about to wait, or has only just begun to.
                check_result(started.expected, answer)
        control = ops.Control(_stored_id(call_id), encode(answer))
        return await self._link.do(ops.Answer("result", control, early_for))


def _stored_id(id: str) -> str:
    return escaped("id", id)


async def _open_call(link: Link, call_id: str) -> tuple[str, records.CallStarted] | None:
    """The handle whose turn has started this call and not finished it, and that start."""
    if not (handles := list(dict.fromkeys(_handles_in(_stored_id(call_id))))):
        return None
    for turn in await link.do(ops.ReadOpen(handles)):
        started = None
        below = Notes(turn.notes, turn.handle).children.values()
        for record in [*records_in(turn.journal), *(each for own in below for each in own)]:
            if isinstance(record, records.CallStarted) and record.call_id == call_id:
                started = record
            elif isinstance(record, records.CallFinished) and record.result.call_id == call_id:
                started = None
        # Only a tool that could still return `Later` has any use for a result.
        if started and (started.expected or started.may_defer):
            return turn.handle, started
    return None


def _handles_in(call_id: str) -> Iterator[str]:
    dots = [at for at, letter in enumerate(call_id) if letter == "."]
    for at in dots[-2 * _MOST_LEVELS :]:
        yield from (call_id[:at], _SEND_NUMBER.sub("", call_id[:at]))
