"""The operations that any process makes on sends, and the steps by which a send ends."""

from msgspec.structs import astuple

from retinue.stores import ops
from retinue.stores.ops import Changed, Control, Lease, Posted, Told
from retinue.stores.sql.tables import HANDLE, Agent, Handle, Tables, key_of, microseconds

# Posting and reading


def post(t: Tables, op: ops.Post, *, is_watched: bool = True) -> Posted:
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
        if op.bounded and agent and agent.queued >= ops.INBOX_CAPACITY:
            return Posted("full")
        if known:
            _take_back(t, known)
        _enqueue(t, agent := agent or t.add_agent(op.agent), op, again)
    if is_watched:
        t.put(op.handle, "watcher", t.process)
    if op.waiter:
        t.put(op.waiter.lease.handle, "wait", op.waiter.id, target=op.handle)
        t.put(op.waiter.lease.handle, "owned", op.handle)
    if known:
        return Posted("known" if again is None else "again")
    return Posted("new", running=_tell(t, agent, op.control) if op.control else None)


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


def _enqueue(t: Tables, agent: Agent, op: ops.Post, again: bytes | None) -> None:
    if agent.due is None:
        agent.queue, agent.due = key_of(op.kind), t.now
    else:
        _offer_to_all(t, agent)
    agent.queued += 1
    agent.sends += 1
    if op.is_listed:
        agent.turns += 1
        agent.latest = op.handle
    facts = op.fingerprint, len(op.payload), op.is_listed, t.now_exactly
    t.add_handle(Handle(op.handle, agent.agent, agent.kind, agent.sends, *facts))
    t.put(op.handle, "payload", "", op.payload)
    if again is not None:
        t.put(op.handle, "payload", "again", again)
    t.announce_work()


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
    events = t.column(sql, op.handle, op.since) if op.since < ops.PAST_EVERY_EVENT else []
    return ops.Status(t.agent_of(handle).name, handle.state, events, handle.outcome)


def running(t: Tables, op: ops.Running) -> str | None:
    agent = t.agent(op.agent)
    return agent.running if agent else None


def open_handles(t: Tables, agent: Agent) -> list[Handle]:
    """The running one, and then the inbox."""
    if agent.running is None and not agent.queued:
        return []
    sql = f"SELECT {HANDLE} FROM handles WHERE agent = ? AND state IN ('queued', 'running')"
    return sorted(t.handles_in(t.rows(sql, agent.agent)), key=lambda handle: handle.number)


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


# Controls and approvals


def controls(t: Tables, handle: str) -> list[Control]:
    return [Control(*item) for item in t.items(handle, "control")]


def is_aborting(t: Tables, handle: str) -> bool:
    return any(name == ops.Abort.ABORT for name, _ in t.items(handle, "control"))


def tell(t: Tables, op: ops.Tell) -> str | None:
    return _tell(t, t.agent(op.agent), op.control)


def _tell(t: Tables, agent: Agent | None, control: Control) -> str | None:
    """Give a control to the agent's running turn, and return its handle if it took it."""
    if agent is None or agent.running is None or is_aborting(t, agent.running):
        return None
    t.put(agent.running, "control", control.id, control.data)
    t.notify(agent.owner, Told(agent.name))
    return agent.running


def pending(t: Tables, op: ops.Pending) -> list[bytes]:
    sql = "SELECT at, serial, data FROM items WHERE role = 'approval' AND name IS NOT NULL"
    requests = t.rows(sql) if op.ids is None else t.rows(f"{sql} AND name IN ?", op.ids)
    return [data for _, _, data in sorted(row for row in requests if op.containing in row[2])]


def decide(t: Tables, op: ops.Decide) -> bool:
    sql = "SELECT handle FROM items WHERE role = 'approval' AND name = ?"
    asker = next((t.handle(id) for id in t.column(sql, op.control.id)), None)
    # Another process may have decided it before its agent was locked.
    if asker is None or t.column(sql, op.control.id) != [asker.handle]:
        return False
    t.drop(asker.handle, "approval", op.control.id)
    note_approvals(t, agent := t.agent_of(asker))
    _tell(t, agent, op.control)
    return True


def note_approvals(t: Tables, agent: Agent) -> None:
    """Call this when those of its running turn have changed."""
    sql = "SELECT 1 FROM items WHERE handle = ? AND role = 'approval' LIMIT 1"
    agent.is_waiting = bool(t.rows(sql, agent.running))


# The end of a send


def abort(t: Tables, op: ops.Abort) -> list[str]:
    if (agent := t.agent(op.agent)) is None:
        return []
    if op.handle is None:
        return abort_each(t, open_handles(t, agent), op.reason)
    handle = t.handle(op.handle)
    return abort_each(t, [handle], op.reason) if handle and handle.agent == agent.agent else []


def abort_each(t: Tables, handles: list[Handle], reason: bytes) -> list[str]:
    """Settle the queued ones and tell the running ones. Returns those to which that was news."""
    queued = [handle.handle for handle in handles if handle.state == "queued"]
    t.load_items(queued, ("payload", "watcher", "owned"))
    return [handle.handle for handle in handles if _abort(t, handle, reason)]


def _abort(t: Tables, handle: Handle, reason: bytes) -> bool:
    _offer_to_all(t, agent := t.agent_of(handle))
    if handle.state == "queued":
        add_turn(t, handle, ops.Settlement("aborted", reason))
        dequeue(t, handle, Changed(handle.handle, "aborted", 0, None, reason))
        return True
    if handle.state != "running":
        return False
    if agent.is_waiting:
        t.drop(handle.handle, "approval")
        agent.is_waiting = False
    return _tell(t, agent, Control(ops.Abort.ABORT, reason)) is not None


def dequeue(t: Tables, handle: Handle, end: Changed) -> None:
    """Settle a handle that never ran."""
    agent = t.agent_of(handle)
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
    t.load_items([end.handle], ("watcher", "owned"))
    for process, _ in t.items(end.handle, "watcher"):
        t.notify(process, end)
    owned = [name for name, _ in t.items(end.handle, "owned")]
    t.drop_all(end.handle)
    if owned:  # Most have settled, and their agents need no lock.
        left = t.column("SELECT handle FROM handles WHERE handle IN ? AND outcome IS NULL", owned)
        t.load(handles=left)
        abort_each(t, [each for id in sorted(left) if (each := t.handle(id))], b"")


def cut_short(t: Tables, handles: list[Handle]) -> None:
    """Settle open handles at once, as aborted and with no turn, before they are removed."""
    t.load_items([handle.handle for handle in handles], ("watcher", "owned"))
    for handle in handles:
        agent = t.agent_of(handle)
        events = agent.events if handle.state == "running" else 0
        end = Changed(handle.handle, "aborted", events, None, b"")
        if handle.state == "queued":
            dequeue(t, handle, end)
        elif handle.state == "running":
            t.notify(agent.owner, Told(agent.name))
            agent.running = None
            end_lease(t, agent)
            settle(t, handle, end)


def end_lease(t: Tables, agent: Agent, queue: str | None = None) -> None:
    """An agent that still has work waits in a queue from now on."""
    agent.token = agent.owner = None
    agent.queue = key_of(queue) if queue else agent.kind
    agent.due = t.now if agent.queued or agent.running else None
    agent.is_waiting = agent.is_waiting and agent.running is not None
    t.announce_work()


def delete(t: Tables, op: ops.Delete) -> None:
    if (agent := t.agent(op.agent)) is not None:
        cut_short(t, open_handles(t, agent))
        for id in t.column("SELECT handle FROM handles WHERE agent = ?", agent.agent):
            t.remove_handle(id)
        t.remove_agent(agent)
