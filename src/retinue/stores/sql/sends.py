"""The operations that any process makes on sends, and the steps by which a send ends."""

import math

from msgspec.structs import astuple

from retinue.stores import ops
from retinue.stores.ops import Changed, Control, Lease, Posted, Told
from retinue.stores.sql.tables import (
    HANDLE,
    OF_A_TURN,
    TO_SETTLE,
    Agent,
    Handle,
    Tables,
    key_of,
    microseconds,
)

LISTED = "FROM turns WHERE agent = ? AND is_listed"

# The index is in the order of numbers only within one state.
OPEN_BY_STATE = [
    f"FROM handles WHERE agent = ? AND state = '{state}' AND is_listed"
    for state in ("queued", "running")
]

# Posting and reading


def post(t: Tables, op: ops.Post, *, is_watched: bool = True) -> Posted:
    if op.follows is not None and _has_moved_on(t, t.agent(op.agent), op.follows):
        return Posted("moved")
    if op.waiter and not holder(t, op.waiter.lease):
        return Posted("stale")
    known = _unexpired(t, op.handle)
    if known and known.fingerprint != op.fingerprint:
        return Posted("conflict")
    again = None
    if known and not known.is_open:
        again = dict(t.items(op.handle, "again")).get("") if op.repeats else None
        if again is None:
            return Posted("known")
    if op.waiter and (cycle := _cycle(t, op.waiter.lease.agent, op.agent)):
        return Posted("deadlock", cycle)
    agent = t.agent(op.agent)
    if again is not None or not known:
        if agent:
            _end_due_delays(t, agent)
        due = _due(t, op)
        count = 0 if agent is None else agent.queued if due is None else agent.delayed
        if op.bounded and count >= ops.INBOX_CAPACITY:
            return Posted("full")
        if known:
            _take_back(t, known)
            if due is not None:
                note_latest(t, t.agent_of(known))
        if op.follows is not None:
            t.drop(op.follows, "again")
        _add(t, agent := agent or t.add_agent(op.agent), op, again, due)
    if is_watched:
        t.put(op.handle, "watcher", t.process)
    if op.waiter:
        t.put(op.waiter.lease.handle, "wait", op.waiter.id, target=op.handle)
        t.put(op.waiter.lease.handle, "owned", op.handle)
    if known:
        return Posted("known" if again is None else "again")
    return Posted("new", running=give_control(t, agent, op.control) if op.control else None)


def _has_moved_on(t: Tables, agent: Agent | None, handle: str) -> bool:
    if agent is None or agent.latest != handle:
        return True
    return bool(agent.running or agent.queued or _due_delays(t, agent))


def _due(t: Tables, op: ops.Post) -> int | None:
    """When the send is to join the inbox, unless that is now."""
    wait = (op.at or 0) - t.now_exactly if op.delay is None else microseconds(op.delay)
    return t.now_exactly + min(wait, microseconds(math.inf)) if wait > 0 else None


def _unexpired(t: Tables, id: str) -> Handle | None:
    """One that has expired is removed."""
    handle = t.handle(id)
    if handle and handle.expires_at is not None and handle.expires_at <= t.now_exactly:
        t.remove_handle(id)
        return None
    return handle


def _take_back(t: Tables, handle: Handle) -> None:
    """Undo a settlement, so that the send can run again. What it added stays in the history."""
    sql = "UPDATE turns SET is_listed = false WHERE agent = ? AND number = ? AND is_listed"
    t.agent_of(handle).turns -= len(t.rows(f"{sql} RETURNING 1", handle.agent, handle.number))
    t.remove_handle(handle.handle)


def _add(t: Tables, agent: Agent, op: ops.Post, again: bytes | None, due: int | None) -> None:
    facts = op.fingerprint, len(op.payload), op.is_listed, t.now_exactly
    t.add_handle(handle := Handle(op.handle, agent.agent, agent.kind, 0, *facts, "delayed"))
    t.put(op.handle, "payload", "", op.payload)
    if again is not None:
        t.put(op.handle, "payload", "again", again)
    if due is None:
        _enqueue(t, agent, handle, key_of(op.kind))
    else:
        agent.delayed, handle.sent_at = agent.delayed + 1, t.moment()
        t.add_timer(op.handle, agent, "send", due, handle.sent_at)


def _enqueue(t: Tables, agent: Agent, handle: Handle, queue: str) -> None:
    if agent.due is None and agent.running is None:
        agent.queue, agent.due = queue, t.now
    else:
        _offer_to_all(t, agent)
    agent.queued += 1
    agent.sends += 1
    if handle.is_listed:
        agent.turns += 1
        agent.latest = handle.handle
    handle.state, handle.number, handle.sent_at = "queued", agent.sends, t.now_exactly
    t.announce_work()


def end_delay(t: Tables, agent: Agent, id: str) -> None:
    handle = t.handle(id)
    assert handle is not None
    _drop_delay(t, agent, id)
    _enqueue(t, agent, handle, agent.kind)


def _drop_delay(t: Tables, agent: Agent, id: str) -> None:
    agent.delayed -= 1
    t.remove("requests", id)


def _due_delays(t: Tables, agent: Agent) -> list[str]:
    sql = "SELECT due, asked_at, id FROM requests WHERE agent = ? AND role = 'send' AND due <= ?"
    rows = t.rows(sql, agent.agent, t.now_exactly) if agent.delayed else []
    return [id for *_, id in sorted(rows)]


def _end_due_delays(t: Tables, agent: Agent) -> None:
    if ids := _due_delays(t, agent):
        t.load(handles=ids, has_their_agents=True)
    for id in ids:
        end_delay(t, agent, id)


def _offer_to_all(t: Tables, agent: Agent) -> None:
    """Move an agent that has no live lease from the queue of a place to that of its kind."""
    if agent.queue != agent.kind and (agent.token is None or (agent.due or 0) <= t.now):
        agent.queue = agent.kind
        t.announce_work()


def read(t: Tables, op: ops.Read) -> ops.Status | None:
    if (handle := _unexpired(t, op.handle)) is None:
        return None
    if handle.is_open:
        t.put(op.handle, "watcher", t.process)
    sql = "SELECT event FROM events WHERE handle = ? AND position >= ? ORDER BY position"
    queries = [(sql, (op.handle, op.since))] if op.since < ops.PAST_EVERY_EVENT else []
    settled = [] if handle.is_open else [op.handle]
    events = [e for rows in t.load(items=[(settled, ["retry"])], then=queries) for (e,) in rows]
    retry = dict(t.items(op.handle, "retry")).get("") if settled else None
    return ops.Status(t.agent_of(handle).name, handle.shown_state, events, handle.outcome, retry)


def running(t: Tables, op: ops.Running) -> str | None:
    agent = t.agent(op.agent)
    return agent.running if agent else None


def open_handles(t: Tables, agent: Agent) -> list[Handle]:
    """The running one, and then the inbox."""
    if agent.running is None and not agent.queued:
        return []
    sql = f"SELECT {HANDLE} FROM handles WHERE agent = ? AND state IN ('queued', 'running')"
    return sorted(t.handles_in(t.rows(sql, agent.agent)), key=lambda handle: handle.number)


def note_latest(t: Tables, agent: Agent) -> None:
    last = "SELECT number, handle {} ORDER BY number DESC LIMIT 1"
    found = t.ask(*((last.format(rows), [agent.agent]) for rows in (LISTED, *OPEN_BY_STATE)))
    _, agent.latest = max((row for rows in found for row in rows), default=(0, None))


def _delayed_handles(t: Tables, agent: Agent) -> list[Handle]:
    sql = f"SELECT {HANDLE} FROM handles WHERE agent = ? AND state = 'delayed'"
    found = t.handles_in(t.rows(sql, agent.agent)) if agent.delayed else []
    return sorted(found, key=lambda handle: handle.handle)


# Waits


def holder(t: Tables, lease: Lease) -> Agent | None:
    """The lease's agent, unless the lease is lost."""
    agent = t.agent(lease.agent)
    return agent if agent and agent.token == lease.token else None


def wait(t: Tables, op: ops.Wait) -> list[str]:
    target = t.handle(op.handle)
    if target is None or not target.is_open or not holder(t, op.waiter.lease):
        return []
    cycle = _cycle(t, op.waiter.lease.agent, t.agent_of(target).name)
    if not cycle:
        t.put(op.waiter.lease.handle, "wait", op.waiter.id, target=op.handle)
    return cycle


def unwait(t: Tables, op: ops.Unwait) -> None:
    if holder(t, op.waiter.lease):
        t.drop(op.waiter.lease.handle, "wait", op.waiter.id)


def _cycle(t: Tables, waiter: str, target: str) -> list[str]:
    """The agents of the cycle that a wait by `waiter` on `target` would close, if any.

    This locks no agent. It is enough that no other transaction adds a wait meanwhile.
    """
    sql = (
        "SELECT coalesce(long_name, agent) FROM agents WHERE agent IN "
        "[SELECT agent FROM handles WHERE expires_at IS NULL AND handle IN "
        "[SELECT target FROM items WHERE role = 'wait' AND handle = "
        "(SELECT running FROM agents WHERE agent = ?)]]"
    )
    first = t.agent(target)
    paths = {target: [waiter]}
    pending = [target] if first and first.running else []
    while pending and waiter not in paths:
        agent = pending.pop()
        for needed in sorted(t.column(sql, key_of(agent))):
            if needed not in paths:
                paths[needed] = [*paths[agent], agent]
                pending.append(needed)
    return paths.get(waiter, [])


# Controls and waking


def controls(t: Tables, handle: str) -> list[Control]:
    return [Control(*item) for item in t.items(handle, "control")]


def is_aborting(t: Tables, handle: str) -> bool:
    return bool(t.names_among(handle, "control", [ops.Abort.ABORT]))


def tell(t: Tables, op: ops.Tell) -> str | None:
    return give_control(t, t.agent(op.agent), op.control)


def give_control(t: Tables, agent: Agent | None, control: Control) -> str | None:
    """Give a control to the agent's running turn, and return its handle if it took it."""
    if agent is None or agent.running is None or is_aborting(t, agent.running):
        return None
    put_control(t, agent, agent.running, control)
    return agent.running


def put_control(t: Tables, agent: Agent, handle: str, control: Control) -> None:
    """For an open handle that is not being aborted."""
    t.put(handle, "control", control.id, control.data)
    agent.most_controls += 1
    if handle == agent.running:
        t.notify(agent.owner, Told(agent.name))
        wake(t, agent)


def wake(t: Tables, agent: Agent) -> None:
    if agent.running is not None and agent.is_parked:
        agent.due = t.now
        t.remove("requests", agent.running)
        t.announce_work()


def announce(t: Tables, news: Changed) -> None:
    """Notify a handle's watchers, and wake the turns that were parked to wait for it."""
    for process, _ in t.items(news.handle, "watcher"):
        t.notify(process, news)
    if sleepers := [id for id, _ in t.items(news.handle, "sleeper")]:
        t.drop(news.handle, "sleeper")
        t.load(handles=sleepers)
        for handle in map(t.handle, sleepers):
            if handle and handle.state == "running":
                wake(t, t.agent_of(handle))


def drop_requests(t: Tables, agent: Agent) -> None:
    """Remove those of its running turn."""
    if agent.is_waiting:
        t.change(f"DELETE FROM requests WHERE agent = ? AND {OF_A_TURN}", agent.agent)
        agent.is_waiting = False


# The end of a send


def abort(t: Tables, op: ops.Abort) -> list[str]:
    if (agent := t.agent(op.agent)) is None:
        return []
    if op.handle is None:
        delayed = [] if op.spares_delayed else _delayed_handles(t, agent)
        return abort_each(t, open_handles(t, agent) + delayed, op.reason)
    handle = t.handle(op.handle)
    return abort_each(t, [handle], op.reason) if handle and handle.agent == agent.agent else []


def abort_each(t: Tables, handles: list[Handle], reason: bytes) -> list[str]:
    """Settle the queued ones and tell the running ones. Returns those to which that was news."""
    queued = [handle.handle for handle in handles if handle.shown_state == "queued"]
    t.load_items(queued, ("payload", *TO_SETTLE))
    return [handle.handle for handle in handles if _abort(t, handle, reason)]


def _abort(t: Tables, handle: Handle, reason: bytes) -> bool:
    _offer_to_all(t, agent := t.agent_of(handle))
    if handle.shown_state == "queued":
        if handle.state == "queued":
            add_turn(t, handle, ops.Settlement("aborted", reason))
        dequeue(t, handle, Changed(handle.handle, "aborted", 0, None, reason))
        return True
    if handle.state != "running":
        return False
    drop_requests(t, agent)
    return give_control(t, agent, Control(ops.Abort.ABORT, reason)) is not None


def dequeue(t: Tables, handle: Handle, end: Changed) -> None:
    """Settle a handle that never ran."""
    agent = t.agent_of(handle)
    if handle.state == "delayed":
        _drop_delay(t, agent, handle.handle)
    else:
        agent.queued -= 1
    if not agent.queued and agent.running is None:
        agent.due = None
    settle(t, handle, end)


def add_turn(t: Tables, handle: Handle, end: ops.Settlement) -> None:
    """Put a send that is about to settle in its agent's transcript."""
    agent, status = t.agent_of(handle), end.status or end.state
    handle.has_failed = status == "failed" and handle.is_listed
    if handle.is_listed:
        agent.ended = status
    elif end.entry is None:
        return
    agent.since, context, sent = t.moment(), end.context, None
    if end.entry is None:
        context, sent = None, dict(t.items(handle.handle, "payload"))[""]
    summary = end.outcome if end.summary is None else end.summary
    turn = ops.Turn(
        handle.handle, status, handle.number, end.entry, context, sent, summary,
        handle.started_at, agent.since, handle.is_listed,
    )  # fmt: skip
    t.add("turns", agent.agent, *astuple(turn))


def settle(t: Tables, handle: Handle, end: Changed) -> None:
    """Store a handle's outcome, notify its watchers, and abort the handles that it owns."""
    handle.state, handle.outcome = end.state, end.outcome
    handle.expires_at = t.now_exactly + microseconds(t.timing.retention)
    t.load_items([end.handle], TO_SETTLE)
    announce(t, end)
    owned = [name for name, _ in t.items(end.handle, "owned")]
    t.drop_all(end.handle)
    if owned:  # Most have settled, and their agents need no lock.
        left = t.column("SELECT handle FROM handles WHERE handle IN ? AND outcome IS NULL", owned)
        t.load(handles=left)
        abort_each(t, [each for id in sorted(left) if (each := t.handle(id))], b"")


def cut_short(t: Tables, handles: list[Handle]) -> None:
    """Settle open handles at once, as aborted and with no turn, before they are removed."""
    t.load_items([handle.handle for handle in handles], TO_SETTLE)
    for handle in handles:
        agent = t.agent_of(handle)
        events = agent.events if handle.state == "running" else 0
        end = Changed(handle.handle, "aborted", events, None, b"")
        if handle.shown_state == "queued":
            dequeue(t, handle, end)
        elif handle.state == "running":
            t.notify(agent.owner, Told(agent.name))
            t.remove("requests", handle.handle)
            end_turn(t, agent)
            settle(t, handle, end)


def end_turn(t: Tables, agent: Agent) -> None:
    drop_requests(t, agent)
    agent.running = None
    end_lease(t, agent)


def end_lease(t: Tables, agent: Agent, queue: str | None = None) -> None:
    """An agent that still has work waits in a queue from now on."""
    agent.token = agent.owner = None
    agent.queue = key_of(queue) if queue else agent.kind
    agent.due = t.now if agent.queued or agent.running else None
    t.announce_work()


def delete(t: Tables, op: ops.Delete) -> None:
    if (agent := t.agent(op.agent)) is not None:
        cut_short(t, open_handles(t, agent) + _delayed_handles(t, agent))
        for id in t.column("SELECT handle FROM handles WHERE agent = ?", agent.agent):
            t.remove_handle(id)
        t.remove_agent(agent)
