"""The operations on all agents: listing, measuring and forgetting them.

Their indexes begin with the kind. A store has few kinds, so each is asked about by itself.
"""

from retinue.stores import ops
from retinue.stores.sql.sends import delete
from retinue.stores.sql.tables import (
    AGENT,
    KEPT_LETTERS,
    Agent,
    Statement,
    Tables,
    key_of,
    microseconds,
)

# Up to this many agents with one prefix are found by name and sorted. With more, they are common
# enough to be picked out of the kind's agents in order.
_FEW = 5000

_KINDS = (
    "WITH RECURSIVE kinds (kind) AS (SELECT min(kind) FROM agents UNION ALL "
    "SELECT (SELECT min(kind) FROM agents WHERE agents.kind > kinds.kind) FROM kinds "
    "WHERE kind IS NOT NULL) SELECT kind FROM kinds WHERE kind IS NOT NULL"
)
_NAME = "coalesce(long_name, agent)"
_BY_NAME = f"(SELECT {{}} FROM agents WHERE agent >= ? AND agent < ? LIMIT {_FEW}) AS named"


def list_agents(t: Tables, op: ops.ListAgents) -> list[ops.Listing]:
    kinds = t.column(_KINDS) if op.kind is None else [key_of(op.kind)]
    are_few = [False] * len(kinds)
    if op.prefix:
        sql = f"SELECT count(*) FROM {_BY_NAME.format('agent')}"
        counts = t.ask(*((sql, _range(kind, op.prefix)) for kind in kinds))
        are_few = [count < _FEW for [(count,)] in counts]
    pages = t.ask(*(_page(op, *each) for each in zip(kinds, are_few, strict=True)))
    agents = [Agent(*row) for page in pages for row in page]
    agents.sort(key=lambda agent: (agent.since, agent.agent), reverse=not op.is_rising)
    return [
        ops.Listing(
            a.name, a.state, a.since, a.turns, a.queued, a.usage, a.running, a.latest, a.ended
        )
        for a in agents[: op.count]
    ]


def _range(kind: str, prefix: str) -> list[object]:
    start = f"{kind}/{prefix}"[:KEPT_LETTERS]
    return [start, f"{start}\x7f"]


def _page(op: ops.ListAgents, kind: str, are_few: bool) -> Statement:
    source = _BY_NAME.format(AGENT) if are_few else "agents"
    tests, values = ["kind = ?"], [*(_range(kind, op.prefix) if are_few else ()), kind]
    if op.condition is not None:
        tests.append("state = ?")
        values.append(op.condition)
    if op.prefix:  # A name has only one slash.
        tests.append(f"replace({_NAME}, ?, '') <> {_NAME}")
        values.append(f"/{op.prefix}")
    if op.cursor is not None:
        tests.append(f"(since, agent) {'>' if op.is_rising else '<'} (?, ?)")
        values += op.cursor.since, key_of(op.cursor.agent)
    order = "since, agent" if op.is_rising else "since DESC, agent DESC"
    sql = f"SELECT {AGENT} FROM {source} WHERE {' AND '.join(tests)} ORDER BY {order} LIMIT ?"
    return sql, [*values, op.count]


def measure(t: Tables, _: ops.Measure) -> list[ops.Load]:
    queued = "FROM handles WHERE kind = ? AND state = 'queued'"
    sql = (
        f"SELECT (SELECT {_NAME} FROM agents WHERE kind = ? LIMIT 1), (SELECT count(*) {queued}), "
        "(SELECT count(*) FROM agents WHERE kind = ? AND state = 'running'), "
        "(SELECT count(*) FROM agents WHERE kind = ? AND state = 'waiting'), "
        "(SELECT count(*) FROM handles WHERE kind = ? AND has_failed AND expires_at > ?), "
        f"(SELECT min(sent_at) {queued})"
    )
    now, loads = t.now_exactly, []
    for [row] in t.ask(*((sql, [*[kind] * 5, now, kind]) for kind in t.column(_KINDS))):
        name, sends, running, waiting, failed, sent_at = row
        if sends or running or waiting or failed:
            age = 0.0 if sent_at is None else max(0, now - sent_at) / 1e6
            loads.append(ops.Load(name.partition("/")[0], sends, running, waiting, failed, age))
    return sorted(loads, key=lambda load: load.kind)


def forget(t: Tables, op: ops.Forget) -> list[str]:
    sql = (
        f"SELECT {AGENT} FROM agents WHERE kind = ? AND state = ? AND since <= ? "
        "ORDER BY since LIMIT ? FOR UPDATE SKIP LOCKED"
    )
    latest, names = t.now_exactly - microseconds(op.seconds), list[str]()
    for kind in t.column(_KINDS):
        for state in ("idle", "failed"):
            rows = t.rows(sql, kind, state, latest, ops.FORGET_AT_ONCE - len(names))
            names += [agent.name for agent in t.agents_in(rows)]
    for name in names:
        delete(t, ops.Delete(name))
    return names
