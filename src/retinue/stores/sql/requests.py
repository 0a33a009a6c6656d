"""The operations on what turns wait for: requests, their answers, signals and timers."""

from collections.abc import Iterable
from typing import Literal, get_args

from retinue.stores import ops
from retinue.stores.ops import Control, Request
from retinue.stores.sql import sends, transcripts
from retinue.stores.sql.tables import AGENT, OF_A_TURN, Agent, Tables, key_of, microseconds

REQUEST = "id, role, data, asked_at, tool, coalesce(long_owner, owner), NULL, due"
_ANY_OPEN = f"SELECT 1 FROM requests WHERE agent = ? AND {OF_A_TURN} LIMIT 1"


def list_requests(t: Tables, op: ops.ListRequests) -> list[Request]:
    """The filter that is likely the narrowest chooses the index. `coalesce` hides the others."""
    if op.role == "action":
        return []
    tests = ["role = ?", "coalesce(due, ?) >= ?"]
    values: list[object] = [op.role, *[t.now_exactly + 1] * 2]
    if op.ids is not None:
        tests[0] = "coalesce(role = ?, false)"
        tests.append("id IN ?")
        values.append(op.ids)
    for column in ("agent", "owner", "tool", "kind"):
        if (wanted := getattr(op, column)) is not None:
            tests.append(f"{column} = ?" if len(tests) == 2 else f"coalesce({column} = ?, false)")
            values.append(wanted if column == "tool" else key_of(wanted))
    if len(tests) == 2:
        tests.append("data IS NOT NULL")  # This is always so, and allows `requests_in_order`.
    if op.after is not None:
        tests.append("(asked_at, id) > (?, ?)")
        values += op.after
    sql = f"SELECT {REQUEST} FROM requests WHERE {' AND '.join(tests)} ORDER BY asked_at, id"
    return [Request(*row) for row in t.rows(f"{sql} LIMIT ?", *values, op.count)]


def add(t: Tables, agent: Agent, request: Request) -> None:
    """Open a request of the agent's running turn, unless it is open."""
    r, due = request, request.due
    if r.timeout is not None:
        due = t.now_exactly + microseconds(r.timeout)
    owner = None if r.owner is None else key_of(r.owner)
    filters = agent.kind, r.tool, owner, None if owner == r.owner else r.owner
    t.add("requests", r.id, agent.agent, r.role, due, r.asked_at, *filters, r.data)
    agent.is_waiting = True


def withdraw(t: Tables, agent: Agent, ids: list[str]) -> None:
    assert agent.running is not None
    actions = set()
    if agent.is_waiting:
        # `coalesce` hides the index by agent, through which all its requests would be read.
        is_its_own = f"coalesce(agent = ? AND {OF_A_TURN}, false)"
        sql = f"DELETE FROM requests WHERE id IN ? AND {is_its_own} RETURNING id, role"
        gone, left = t.ask((sql, (ids, agent.agent)), (_ANY_OPEN, [agent.agent]))
        actions, agent.is_waiting = {id for id, role in gone if role == "action"}, bool(left)
    for id in ids:
        if id not in actions:
            t.put(agent.running, "closed", id)


def answer(t: Tables, op: ops.Answer) -> bool:
    if op.role == "action":
        return False
    id, sql = op.control.id, "SELECT agent, role, due FROM requests WHERE id = ?"
    early = None if op.early_for is None else t.handle(op.early_for)
    found = t.rows(sql, id)
    agent = t.agent(found[0][0]) if found else None
    if found and t.rows(sql, id) != found:  # It was closed before its agent was locked.
        return False
    if agent is not None:
        [(_, role, due)] = found
        if role != op.role:
            return False
        is_in_time = due is None or due > t.now_exactly
        _close(t, agent, role, op.control if is_in_time else Control(id, b""))
        _recount(t, [agent])
        return is_in_time
    if early is None or early.state != "running" or sends.is_aborting(t, early.handle):
        return False
    named = "SELECT 1 FROM items WHERE handle = ? AND role = ? AND name = ?"
    if any(t.ask(*((named, (early.handle, role, id)) for role in ("closed", "control")))):
        return False
    _close(t, t.agent_of(early), op.role, op.control)
    return True


def _close(t: Tables, agent: Agent, role: str, control: Control) -> None:
    """A turn that is being aborted has no requests, so that needs no test."""
    assert agent.running is not None
    t.remove("requests", control.id)
    if role != "action":
        t.put(agent.running, "closed", control.id)
    sends.put_control(t, agent, agent.running, control)


def _recount(t: Tables, agents: Iterable[Agent]) -> None:
    """Call this when their running turns have lost requests."""
    by_key = {agent.agent: agent for agent in agents}
    found = t.ask(*((_ANY_OPEN, [key]) for key in by_key))
    for agent, rows in zip(by_key.values(), found, strict=True):
        agent.is_waiting = bool(rows)


def deliver(t: Tables, op: ops.Deliver) -> Literal["given", "absent", "full"]:
    if (agent := t.agent(op.agent)) is None or (handle := _oldest_listed(t, agent)) is None:
        return "absent"
    if found := t.names_among(handle, "control", [ops.Abort.ABORT, op.control.id]):
        return "absent" if ops.Abort.ABORT in found else "given"
    if _is_full(t, agent, handle):
        return "full"
    _close_those_due(t, agent)
    sends.put_control(t, agent, handle, op.control)
    return "given"


def _oldest_listed(t: Tables, agent: Agent) -> str | None:
    if agent.running and (running := t.handle(agent.running)) and running.is_listed:
        return running.handle
    queued = (
        "SELECT handle FROM handles WHERE agent = ? AND state = 'queued' AND is_listed "
        "ORDER BY number LIMIT 1"
    )
    delayed = (
        "SELECT id FROM requests WHERE agent = ? AND role = 'send' "
        "AND (SELECT is_listed FROM handles WHERE handle = id) ORDER BY due, asked_at, id LIMIT 1"
    )
    for count, sql in ((agent.queued, queued), (agent.delayed, delayed)):
        if count and (found := t.rows(sql, agent.agent)):
            return str(found[0][0])
    return None


def _is_full(t: Tables, agent: Agent, handle: str) -> bool:
    if agent.most_controls < ops.SIGNAL_CAPACITY:
        return False
    sql = (
        "SELECT handle, (SELECT count(*) FROM items WHERE handle = handles.handle "
        "AND role = 'control') FROM handles "
        "WHERE agent = ? AND state IN ('delayed', 'queued', 'running')"
    )
    counts: dict[str, int] = dict(t.rows(sql, agent.agent))
    agent.most_controls = max(counts.values())
    return counts[handle] >= ops.SIGNAL_CAPACITY


def _close_those_due(t: Tables, agent: Agent) -> None:
    """Given a list of roles, PostgreSQL 14 would read all the agent's requests."""
    sql = "SELECT due, asked_at, id, role FROM requests WHERE agent = ? AND role = ? AND due <= ?"
    queries = [(sql, (agent.agent, role, t.now_exactly)) for role in get_args(ops.RequestRole)]
    if agent.is_waiting and (due := [row for rows in t.ask(*queries) for row in rows]):
        for *_, id, role in sorted(due):
            _close(t, agent, role, Control(id, b""))
        _recount(t, [agent])


def read_open(t: Tables, op: ops.ReadOpen) -> list[ops.OpenTurn]:
    t.load(handles=op.handles)
    running = [h for id in op.handles if (h := t.handle(id)) and h.state == "running"]
    return [
        ops.OpenTurn(
            h.handle,
            transcripts.journal_of(t, t.agent_of(h)),
            [note for _, note in t.items(h.handle, "note")],
        )
        for h in running
    ]


def fire(t: Tables, _: ops.Fire) -> float | None:
    first = "SELECT due FROM requests WHERE due IS NOT NULL ORDER BY due LIMIT 1"
    if (found := t.column(first)) and found[0] <= t.now_exactly:
        _fire_those_due(t)
        found = t.column(first)
    return max(0, found[0] - t.now_exactly) / 1e6 if found else None


def _fire_those_due(t: Tables) -> None:
    """An agent that another process has locked is left for the next time."""
    sql = "SELECT id, agent, role FROM requests WHERE due <= ? ORDER BY due, asked_at, id LIMIT ?"
    keys = list({key for _, key, _ in t.rows(sql, t.now_exactly, ops.FIRE_AT_ONCE)})
    locking = f"SELECT {AGENT} FROM agents WHERE agent IN ? FOR UPDATE SKIP LOCKED"
    locked, due = t.ask((locking, [keys]), (sql, (t.now_exactly, ops.FIRE_AT_ONCE)))
    agents = {agent.agent: agent for agent in t.agents_in(locked)}
    timers = [(id, agents[key], role) for id, key, role in due if key in agents]
    expiring = [agent for _, agent, role in timers if role not in ("send", "park")]
    t.load(handles=[id for id, _, role in timers if role == "send"], has_their_agents=True)
    for id, agent, role in timers:
        if role == "send":
            sends.end_delay(t, agent, id)
        elif role == "park":
            sends.wake(t, agent)
        else:
            _close(t, agent, role, Control(id, b""))
    _recount(t, expiring)
