"""The operations that take a whole agent out of a store, and put it into another."""

from collections import defaultdict
from typing import Any

from msgspec.structs import astuple

from retinue.stores import ops
from retinue.stores.ops import Approval, Control, StoredAgent, StoredHandle
from retinue.stores.sql import transcripts
from retinue.stores.sql.tables import HANDLE, TURN, Handle, Rows, Tables, key_of

_UNEXPIRED = "FROM handles WHERE agent = ? AND (expires_at IS NULL OR expires_at > ?)"
_OF_THOSE = f"WHERE handle IN [SELECT handle {_UNEXPIRED}]"


def export(t: Tables, op: ops.Export) -> StoredAgent | None:
    if (agent := t.agent(op.agent)) is None:
        return None
    values = agent.agent, t.now_exactly
    turns, handles, *parts = t.ask(
        (f"SELECT {TURN} FROM turns WHERE agent = ? ORDER BY number", [agent.agent]),
        (f"SELECT {HANDLE} {_UNEXPIRED} ORDER BY number", values),
        (f"SELECT handle, event FROM events {_OF_THOSE} ORDER BY handle, position", values),
        (f"SELECT handle, role, name, data, at FROM items {_OF_THOSE} ORDER BY serial", values),
    )
    events, items = map(_by_first_column, parts)
    # A key that was cut short has lost its place, which is only a hint.
    kind = op.agent.partition("/")[0]
    queue = agent.queue if agent.queue.startswith(kind) else kind
    return StoredAgent(
        op.agent, agent.since, agent.sends, None if agent.due is None else queue, agent.usage,
        agent.link, agent.ended, [transcripts.turn_in(row) for row in turns],
        transcripts.journal_of(t, agent), agent.journal_of,
        [_exported(Handle(*row), events[row[0]], items[row[0]]) for row in handles],
    )  # fmt: skip


def _by_first_column(rows: Rows) -> defaultdict[Any, Rows]:
    groups: defaultdict[Any, Rows] = defaultdict(list)
    for first, *rest in rows:
        groups[first].append(rest)
    return groups


def _exported(h: Handle, events: Rows, rows: Rows) -> StoredHandle:
    items = _by_first_column(rows)
    sent = {name: data for name, data, _ in items["payload"]}
    return StoredHandle(
        h.handle, h.number, h.state, h.fingerprint, h.sent_at, bool(h.is_listed),
        bool(h.has_failed), h.started_at, h.expires_at, h.outcome, [event for (event,) in events],
        payload=sent.get(""),
        tried=sent.get("again"),
        again=next((data for _, data, _ in items["again"]), None),
        notes=[data for _, data, _ in items["note"]],
        controls=[Control(name, data) for name, data, _ in items["control"]],
        approvals=[Approval(*item) for item in items["approval"]],
        owned=sorted(name for name, _, _ in items["owned"]),
    )  # fmt: skip


def import_(t: Tables, op: ops.Import) -> bool:
    if t.agent((stored := op.stored).agent) is not None:
        return False
    agent = t.add_agent(stored.agent)
    agent.sends, agent.usage, agent.link = stored.sends, stored.usage, stored.link
    agent.length, agent.journal_of = len(stored.journal), stored.journal_of
    for position, entry in enumerate(stored.journal):
        t.add("journal", agent.agent, position, entry)
    for turn in stored.turns:
        t.add("turns", agent.agent, *astuple(turn))
    for handle in stored.handles:
        _import_handle(t, agent.agent, agent.kind, handle)
        agent.queued += handle.state == "queued"
        if handle.state == "running":
            agent.running, agent.is_waiting = handle.handle, bool(handle.approvals)
            agent.number, agent.events = handle.number, len(handle.events)
    if agent.queued or agent.running:
        agent.queue, agent.due = key_of(stored.queue or agent.kind), min(t.now, stored.since / 1e6)
        t.announce_work()
    opened = [handle for handle in stored.handles if handle.state in ("queued", "running")]
    listed = [(turn.number, turn.handle) for turn in stored.turns if turn.is_listed]
    listed += [(handle.number, handle.handle) for handle in opened if handle.is_listed]
    agent.turns, (_, agent.latest) = len(listed), max(listed, default=(0, None))
    agent.through = max((each.number for each in stored.turns if each.entry is not None), default=0)
    agent.ended, agent.since = stored.ended, stored.since
    agent.state = agent.condition
    return True


def _import_handle(t: Tables, agent: str, kind: str, h: StoredHandle) -> None:
    t.add_handle(
        Handle(
            id := h.handle, agent, kind, h.number, h.fingerprint, len(h.payload or b""),
            h.is_listed, h.sent_at, h.state, h.has_failed, h.started_at,
            h.expires_at, h.outcome,
        )
    )  # fmt: skip
    for position, event in enumerate(h.events):
        t.add("events", id, position, event)
    for name, data in (("", h.payload), ("again", h.tried)):
        if data is not None:
            t.put(id, "payload", name, data)
    if h.again is not None:
        t.put(id, "again", "", h.again)
    for note in h.notes:
        t.put(id, "note", None, note)
    for control in h.controls:
        t.put(id, "control", control.id, control.data)
    for approval in h.approvals:
        t.put(id, "approval", approval.id, approval.data, at=approval.asked_at)
    for owned in h.owned:
        t.put(id, "owned", owned)
