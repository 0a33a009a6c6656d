"""The operations that take a whole agent out of a store, and put it into another."""

from collections import defaultdict
from typing import Any

from msgspec.structs import astuple

from retinue.stores import ops
from retinue.stores.ops import Control, Request, StoredAgent, StoredHandle
from retinue.stores.sql import requests, transcripts
from retinue.stores.sql.tables import HANDLE, OF_A_TURN, TURN, Agent, Handle, Rows, Tables, key_of

_UNEXPIRED = "FROM handles WHERE agent = ? AND (expires_at IS NULL OR expires_at > ?)"
_OF_THOSE = f"WHERE handle IN [SELECT handle {_UNEXPIRED}]"
_REQUESTS = f"FROM requests WHERE agent = ? AND {OF_A_TURN}"


def export(t: Tables, op: ops.Export) -> StoredAgent | None:
    if (agent := t.agent(op.agent)) is None:
        return None
    values = agent.agent, t.now_exactly
    turns, handles, asked, delays, *parts = t.ask(
        (f"SELECT {TURN} FROM turns WHERE agent = ? ORDER BY number", [agent.agent]),
        (f"SELECT {HANDLE} {_UNEXPIRED} ORDER BY number, handle", values),
        (f"SELECT {requests.REQUEST} {_REQUESTS} ORDER BY asked_at, id", [agent.agent]),
        ("SELECT id, due FROM requests WHERE agent = ? AND role = 'send'", [agent.agent]),
        (f"SELECT handle, event FROM events {_OF_THOSE} ORDER BY handle, position", values),
        (f"SELECT handle, role, name, data FROM items {_OF_THOSE} ORDER BY serial", values),
    )
    events, items = map(_by_first_column, parts)
    due, waited_for = dict(delays), {agent.running: [Request(*row) for row in asked]}
    exported = [
        _exported(Handle(id, *row), events[id], items[id], waited_for.get(id, []), due.get(id))
        for id, *row in handles
    ]
    # A key that was cut short has lost its place, which is only a hint.
    kind = op.agent.partition("/")[0]
    queue = agent.queue if agent.queue.startswith(kind) else kind
    return StoredAgent(
        op.agent, agent.since, agent.sends, queue if agent.queued or agent.running else None,
        agent.usage, agent.link, agent.ended, [transcripts.turn_in(row) for row in turns],
        transcripts.journal_of(t, agent), agent.journal_of, exported,
    )  # fmt: skip


def _by_first_column(rows: Rows) -> defaultdict[Any, Rows]:
    groups: defaultdict[Any, Rows] = defaultdict(list)
    for first, *rest in rows:
        groups[first].append(rest)
    return groups


def _exported(
    h: Handle, events: Rows, rows: Rows, asked: list[Request], due: int | None
) -> StoredHandle:
    items = _by_first_column(rows)
    sent = dict(items["payload"])
    return StoredHandle(
        h.handle, h.number, h.shown_state, h.fingerprint, h.sent_at, bool(h.is_listed),
        bool(h.has_failed), h.started_at, h.expires_at, h.outcome, [event for (event,) in events],
        payload=sent.get(""),
        tried=sent.get("again"),
        again=dict(items["again"]).get(""),
        notes=[data for _, data in items["note"]],
        controls=[Control(name, data) for name, data in items["control"]],
        requests=asked,
        owned=sorted(name for name, _ in items["owned"]),
        retry=dict(items["retry"]).get(""),
        due=due,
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
        _import_handle(t, agent, handle)
        if handle.due is not None:
            agent.delayed += 1
            t.add_timer(handle.handle, agent, "send", handle.due, handle.sent_at)
        elif handle.state == "queued":
            agent.queued += 1
        elif handle.state == "running":
            agent.running = handle.handle
            agent.number, agent.events = handle.number, len(handle.events)
    if agent.queued or agent.running:
        agent.queue, agent.due = key_of(stored.queue or agent.kind), min(t.now, stored.since / 1e6)
        t.announce_work()
    opened = [h for h in stored.handles if h.state in ("queued", "running") and h.due is None]
    listed = [(turn.number, turn.handle) for turn in stored.turns if turn.is_listed]
    listed += [(handle.number, handle.handle) for handle in opened if handle.is_listed]
    agent.turns, (_, agent.latest) = len(listed), max(listed, default=(0, None))
    agent.through = max((each.number for each in stored.turns if each.entry is not None), default=0)
    agent.ended, agent.since = stored.ended, stored.since
    agent.state = agent.condition
    return True


def _import_handle(t: Tables, agent: Agent, h: StoredHandle) -> None:
    t.add_handle(
        Handle(
            id := h.handle, agent.agent, agent.kind, h.number, h.fingerprint, len(h.payload or b""),
            h.is_listed, h.sent_at, h.state if h.due is None else "delayed", h.has_failed,
            h.started_at, h.expires_at, h.outcome,
        )
    )  # fmt: skip
    for position, event in enumerate(h.events):
        t.add("events", id, position, event)
    for name, data in (("", h.payload), ("again", h.tried)):
        if data is not None:
            t.put(id, "payload", name, data)
    if h.again is not None:
        t.put(id, "again", "", h.again)
    if h.retry is not None:
        t.put(id, "retry", "", h.retry)
    for note in h.notes:
        t.put(id, "note", None, note)
    agent.most_controls = max(agent.most_controls, len(h.controls))
    for control in h.controls:
        t.put(id, "control", control.id, control.data)
    for request in h.requests:
        requests.add(t, agent, request)
    for owned in h.owned:
        t.put(id, "owned", owned)
