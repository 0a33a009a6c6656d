"""The operations in SQL, for every store that keeps its data in tables.

`ops.py` says what each operation must do, and this module does it. All that it knows of a database
is `Transaction`. A store begins one, runs a batch through `Tables`, commits, and only then passes
on the notices. Connections, the schema, the clock and the delivery of notices are the store's.

The statements keep to the SQL that SQLite and PostgreSQL have in common. They use these tables:

- `agents` has a row for each conversation. With a `token` it is leased, and `due` is the end of
  the lease. Without one, `due` says since when it has waited for a worker, and is NULL if it is
  idle. `kind` is the queue that it waits in.
- `handles` has a row for each send. An agent's inbox is its queued handles, in the order of `seq`.
  A handle is settled once it has an `expires`.
- `journal` holds each agent's entries, and `events` each handle's events, by `position`.
- `items` holds the small things that belong to a handle, each under a `Role`. Its `rowid` must
  grow with each insert.
- `tokens` has one row, with the last lease token.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from retinue.stores import ops
from retinue.stores.ops import Changed, Claimed, Control, Lease, Notice, Op, Posted, Ready, Told
from retinue.stores.store import Timing

# A batch is cut short after this part of a lease, since renewals wait for the batch before them.
# Beside a busy trio thread, each statement waits for the GIL, and a full batch could take seconds.
_LONGEST_BATCH = 0.05

# A process reads the clock before it waits for a lock, so times arrive a little out of order. Only
# a time that lies more seconds ahead than this shows that the clock has stepped back.
_SMALLEST_STEP = 5.0

_SWEEP_ROWS = 1000
_RECENT_SENDS = 10_000  # `Recent` looks no further back, so that its cost has a bound.

Role: TypeAlias = Literal[
    "payload",  # The send has the name "". An earlier try's `again` has the name "again".
    "note",  # Notes have no name, so a handle can have many.
    "control",  # The name is the control's id.
    "approval",  # The name is the request's id, which is unique in the whole store.
    "watcher",  # The name is a process that is notified of the handle.
    "wait",  # The name is the edge's id, and the data is the awaited handle, as text.
    "owned",  # The name is a handle that is aborted when this one settles.
    "again",  # Only this role outlasts the settlement. It lets a `Post` run the handle again.
]


class Cursor(Protocol):
    """The part of Python's database API that is needed here."""

    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Transaction(Protocol):
    """An open transaction, which must act as if no other ran at the same time."""

    now: float
    """The store's clock, in seconds. It stands still for the whole transaction."""

    leases_lapse: bool
    """`False` while the clock is in doubt. Then no lease is taken from its owner."""

    plain_kind: str
    """An SQL expression for `agents.kind` up to its first `@`, which has no standard spelling."""

    data_as_text: str
    """An SQL expression for `items.data` as text. The column holds bytes in every role but one."""

    def execute(self, sql: str, values: Sequence[object], /) -> Cursor:
        """Run one statement, in which each `?` stands for the next value."""

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]], /) -> object:
        """Run one statement for each row of values."""

    def send(self, process: str, notice: Notice) -> None:
        """Have another process get the notice if the transaction commits."""


class Tables:
    """The tables as one process sees them in one transaction.

    A store calls `run_batch` and `sweep`, and reads `notices`. The other methods are the steps that
    the operations below have in common.
    """

    def __init__(self, transaction: Transaction, process: str, timing: Timing) -> None:
        self.transaction = transaction
        self.now = transaction.now
        self.process = process
        self.timing = timing
        self.notices: list[Notice] = []
        """This process's own. After a commit, the store also tells the others of new work."""

    def run_batch(self, batch: Sequence[Op[Any]]) -> list[Any]:
        """Do as many of the operations as there is time for, and at least one."""
        answers, stop_at = [], time.monotonic() + self.timing.lease * _LONGEST_BATCH
        for op in batch:
            answers.append(_OPERATIONS[type(op)](self, op))
            if time.monotonic() > stop_at:
                break
        return answers

    def sweep(self) -> bool:
        """Remove some of the handles that have expired, and say whether that was all of them."""
        sql = "SELECT seq FROM handles WHERE expires <= ? LIMIT ?"
        self.forget(expired := self.column(sql, self.now, _SWEEP_ROWS))
        return len(expired) < _SWEEP_ROWS

    # Statements

    def change(self, sql: str, *values: object) -> int:
        """Returns the number of rows that changed."""
        return self.transaction.execute(sql, values).rowcount

    def row(self, sql: str, *values: object) -> Any:
        return self.transaction.execute(sql, values).fetchone()

    def rows(self, sql: str, *values: object) -> list[Any]:
        return self.transaction.execute(sql, values).fetchall()

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, *values)]

    # Items

    def put(self, handle: str, role: Role, name: str | None, data: object = None) -> None:
        """An item that has this name already stays as it is."""
        sql = "INSERT INTO items (handle, role, name, data) VALUES (?, ?, ?, ?)"
        self.change(f"{sql} ON CONFLICT DO NOTHING", handle, role, name, data)

    def items(self, handle: str, role: Role) -> list[Any]:
        """The name and data of each, oldest first."""
        sql = "SELECT name, data FROM items WHERE handle = ? AND role = ? ORDER BY rowid"
        return self.rows(sql, handle, role)

    def drop(self, handle: str, role: Role, name: str | None = None) -> None:
        """With no `name`, all the handle's items of this role go."""
        sql = "DELETE FROM items WHERE handle = ? AND role = ?"
        if name is None:
            self.change(sql, handle, role)
        else:
            self.change(f"{sql} AND name = ?", handle, role, name)

    # Notices and controls

    def notify(self, process: str | None, notice: Notice) -> None:
        if process == self.process:
            self.notices.append(notice)
        elif process is not None:
            self.transaction.send(process, notice)

    def announce_work(self) -> None:
        if not self.notices or not isinstance(self.notices[-1], Ready):
            self.notices.append(Ready())

    def controls(self, handle: str) -> list[Control]:
        return [Control(*item) for item in self.items(handle, "control")]

    def is_aborting(self, handle: str) -> bool:
        sql = "SELECT 1 FROM items WHERE handle = ? AND role = 'control' AND name = ?"
        return self.row(sql, handle, ops.Abort.ABORT) is not None

    def tell(self, agent: str, control: Control) -> str | None:
        """Give a control to the agent's running turn, and return its handle if it took it."""
        found = self.row("SELECT running, owner FROM agents WHERE agent = ?", agent)
        running, owner = found or (None, None)
        if running is None or self.is_aborting(running):
            return None
        self.put(running, "control", control.id, control.data)
        self.notify(owner, Told(agent))
        return str(running)

    # Leases and waits

    def holds(self, lease: Lease) -> bool:
        sql = "SELECT 1 FROM agents WHERE agent = ? AND token = ?"
        return self.row(sql, lease.agent, lease.token) is not None

    def offer_to_all(self, agent: str) -> None:
        """Move an agent that has no live lease from the queue of a place to that of its kind."""
        plain = self.transaction.plain_kind
        sql = f"UPDATE agents SET kind = {plain} WHERE agent = ? AND kind <> {plain}"
        if self.change(f"{sql} AND (token IS NULL OR due <= ?)", agent, self.now):
            self.announce_work()

    def cycle(self, waiter: str, target: str) -> list[str]:
        """The agents of the cycle that a wait by `waiter` on `target` would close, if any."""
        sql = (
            "SELECT handles.agent FROM agents "
            "JOIN items ON items.handle = running AND role = 'wait' "
            f"JOIN handles ON handles.handle = {self.transaction.data_as_text} AND expires IS NULL "
            "WHERE agents.agent = ? ORDER BY handles.agent"
        )
        paths = {target: [waiter]}
        pending = [target]
        while pending and waiter not in paths:
            agent = pending.pop()
            for needed in self.column(sql, agent):
                if needed not in paths:
                    paths[needed] = [*paths[agent], agent]
                    pending.append(needed)
        return paths.get(waiter, [])

    # The end of a handle

    def abort(self, agent: str, handle: str, state: ops.State, reason: bytes) -> bool:
        """Settle a queued handle or tell a running one, and say whether that was news to it."""
        self.offer_to_all(agent)
        if state == "queued":
            self.dequeue(agent, Changed(handle, "aborted", 0, None, reason))
            return True
        self.drop(handle, "approval")
        control = Control(ops.Abort.ABORT, reason)
        return state == "running" and self.tell(agent, control) is not None

    def dequeue(self, agent: str, end: Changed) -> None:
        """Settle a handle that never ran."""
        self.change(
            "UPDATE agents SET queued = queued - 1, "
            "due = CASE WHEN queued > 1 OR running IS NOT NULL THEN due END WHERE agent = ?",
            agent,
        )
        self.settle(end)

    def settle(self, end: Changed) -> None:
        """Store a handle's outcome, notify its watchers, and abort the handles that it owns."""
        sql = "UPDATE handles SET state = ?, outcome = ?, expires = ? WHERE handle = ?"
        self.change(sql, end.state, end.outcome, self.now + self.timing.retention, end.handle)
        sql = "SELECT role, name FROM items WHERE handle = ? AND role IN ('watcher', 'owned')"
        tied = self.rows(sql, end.handle)
        self.change("DELETE FROM items WHERE handle = ?", end.handle)
        for role, name in tied:
            if role == "watcher":
                self.notify(name, end)
            elif owned := self.row("SELECT agent, state FROM handles WHERE handle = ?", name):
                agent, state = owned
                self.abort(agent, name, state, b"")

    def forget(self, seqs: list[int]) -> None:
        """Remove these handles, with all that belongs to them."""
        rows = [(seq,) for seq in seqs]
        for sql in (
            "DELETE FROM items WHERE handle = (SELECT handle FROM handles WHERE seq = ?)",
            "DELETE FROM events WHERE seq = ?",
            "DELETE FROM handles WHERE seq = ?",
        ):
            self.transaction.execute_many(sql, rows)


# The operations that any process makes


def _post(t: Tables, op: ops.Post) -> Posted:
    if op.waiter and not t.holds(op.waiter.lease):
        return Posted("stale")
    seq, fingerprint, is_settled = _known_handle(t, op.handle)
    is_known = seq is not None
    if is_known and fingerprint != op.fingerprint:
        return Posted("conflict")
    again = dict(t.items(op.handle, "again")).get("") if is_settled and op.repeats else None
    is_repeat = again is not None
    if is_settled and not is_repeat:
        return Posted("known")
    if op.waiter and (cycle := t.cycle(op.waiter.lease.agent, op.agent)):
        return Posted("deadlock", cycle)
    if is_repeat or not is_known:
        if not _count_in_inbox(t, op):
            return Posted("full")
        if seq is not None:
            t.forget([seq])
        _enqueue(t, op, again)
    t.put(op.handle, "watcher", t.process)
    if op.waiter:
        t.put(op.waiter.lease.handle, "wait", op.waiter.id, op.handle)
        t.put(op.waiter.lease.handle, "owned", op.handle)
    if is_known:
        return Posted("again" if is_repeat else "known")
    return Posted("new", running=t.tell(op.agent, op.control) if op.control else None)


def _known_handle(t: Tables, handle: str) -> tuple[int | None, str | None, bool]:
    """Its `seq`, its fingerprint and whether it is settled. One that has expired is removed."""
    found = t.row("SELECT seq, fingerprint, expires FROM handles WHERE handle = ?", handle)
    if found is None:
        return None, None, False
    seq, fingerprint, expires = found
    if expires is not None and expires <= t.now:
        t.forget([seq])
        return None, None, False
    return seq, fingerprint, expires is not None


def _count_in_inbox(t: Tables, op: ops.Post) -> bool:
    """Add one to the agent's inbox and put the agent in a queue, unless the inbox is full."""
    sql = (
        "INSERT INTO agents (agent, kind, queued, due) VALUES (?, ?, 1, ?) ON CONFLICT (agent) DO "
        "UPDATE SET queued = agents.queued + 1, due = coalesce(agents.due, excluded.due), "
        "kind = CASE WHEN agents.due IS NULL THEN excluded.kind "
        f"WHEN agents.token IS NULL OR agents.due <= excluded.due THEN {t.transaction.plain_kind} "
        "ELSE agents.kind END WHERE agents.queued < ? OR ?"
    )
    return t.change(sql, op.agent, op.kind, t.now, ops.INBOX_CAPACITY, not op.bounded) == 1


def _enqueue(t: Tables, op: ops.Post, again: bytes | None) -> None:
    sql = "INSERT INTO handles (handle, agent, fingerprint) VALUES (?, ?, ?)"
    t.change(sql, op.handle, op.agent, op.fingerprint)
    t.put(op.handle, "payload", "", op.payload)
    if again is not None:
        t.put(op.handle, "payload", "again", again)
    t.announce_work()


def _wait(t: Tables, op: ops.Wait) -> list[str]:
    target = t.row("SELECT agent FROM handles WHERE handle = ? AND expires IS NULL", op.handle)
    if target is None or not t.holds(op.waiter.lease):
        return []
    cycle = t.cycle(op.waiter.lease.agent, target[0])
    if not cycle:
        t.put(op.waiter.lease.handle, "wait", op.waiter.id, op.handle)
    return cycle


def _unwait(t: Tables, op: ops.Unwait) -> None:
    if t.holds(op.waiter.lease):
        t.drop(op.waiter.lease.handle, "wait", op.waiter.id)


def _read(t: Tables, op: ops.Read) -> ops.Status | None:
    sql = "SELECT seq, agent, state, outcome, expires FROM handles WHERE handle = ?"
    if (found := t.row(sql, op.handle)) is None:
        return None
    seq, agent, state, outcome, expires = found
    if expires is None:
        t.put(op.handle, "watcher", t.process)
    elif expires <= t.now:
        return None
    sql = "SELECT event FROM events WHERE seq = ? AND position >= ? ORDER BY position"
    return ops.Status(agent, state, t.column(sql, seq, op.since), outcome)


def _abort(t: Tables, op: ops.Abort) -> list[str]:
    sql = "SELECT handle, state FROM handles WHERE agent = ?"
    if op.handle is None:
        found = t.rows(f"{sql} AND state IN ('queued', 'running') ORDER BY seq", op.agent)
    else:
        found = t.rows(f"{sql} AND handle = ?", op.agent, op.handle)
    return [handle for handle, state in found if t.abort(op.agent, handle, state, op.reason)]


def _tell(t: Tables, op: ops.Tell) -> str | None:
    return t.tell(op.agent, op.control)


def _pending(t: Tables, op: ops.Pending) -> list[bytes]:
    sql = "SELECT rowid, data FROM items WHERE role = 'approval'"
    if op.ids is None:
        requests = t.rows(sql)
    else:
        requests = [row for id in op.ids for row in t.rows(f"{sql} AND name = ?", id)]
    # They are sorted here, because ORDER BY would make SQLite read every item and not the index.
    return [data for _, data in sorted(row for row in requests if op.containing in row[1])]


def _running(t: Tables, op: ops.Running) -> str | None:
    found = t.row("SELECT running FROM agents WHERE agent = ?", op.agent)
    return found[0] if found else None


def _decide(t: Tables, op: ops.Decide) -> bool:
    found = t.row(
        "SELECT handle, agent FROM items JOIN handles USING (handle) "
        "WHERE role = 'approval' AND name = ?",
        op.control.id,
    )
    if found is None:
        return False
    handle, agent = found
    t.drop(handle, "approval", op.control.id)
    t.tell(agent, op.control)
    return True


def _recent(t: Tables, _: ops.Recent) -> list[ops.Activity]:
    sends = "SELECT agent, seq FROM handles ORDER BY seq DESC LIMIT ?"
    newest = f"SELECT max(seq) AS latest FROM ({sends}) AS sends GROUP BY agent"
    sql = (
        f"SELECT agent, handle, state, queued, running FROM ({newest}) AS newest "
        "JOIN handles ON seq = latest JOIN agents USING (agent) ORDER BY latest DESC LIMIT ?"
    )
    return [ops.Activity(*row) for row in t.rows(sql, _RECENT_SENDS, ops.RECENT_AGENTS)]


def _read_journal(t: Tables, op: ops.ReadJournal) -> ops.Entries:
    (generation,) = t.row("SELECT generation FROM agents WHERE agent = ?", op.agent) or (0,)
    sql = "SELECT entry FROM journal WHERE agent = ? AND position >= ? ORDER BY position"
    return ops.Entries(generation, t.column(sql, op.agent, op.since))


def _delete(t: Tables, op: ops.Delete) -> None:
    sql = "SELECT handle, events FROM handles WHERE agent = ? AND state IN ('queued', 'running')"
    for handle, events in t.rows(sql, op.agent):
        t.settle(Changed(handle, "aborted", events, None, b""))
    for owner in t.column("SELECT owner FROM agents WHERE agent = ?", op.agent):
        t.notify(owner, Told(op.agent))
    t.forget(t.column("SELECT seq FROM handles WHERE agent = ?", op.agent))
    t.change("DELETE FROM journal WHERE agent = ?", op.agent)
    t.change("DELETE FROM agents WHERE agent = ?", op.agent)


# The operations that a worker makes on the turns that it runs


def _claim(t: Tables, op: ops.Claim) -> list[Claimed]:
    _follow_the_clock(t, op.kind)
    sql = (
        "SELECT agent, running, token, owner, generation, length FROM agents "
        "WHERE kind = ? AND {} ORDER BY due LIMIT ?"
    )
    lapsed, waiting = "token IS NOT NULL AND due <= ?", "token IS NULL AND due IS NOT NULL"
    due = t.rows(sql.format(lapsed), op.kind, t.now, op.count) if t.transaction.leases_lapse else []
    due += t.rows(sql.format(waiting), op.kind, op.count - len(due))
    if not due:
        return []
    (last,) = t.row("SELECT last FROM tokens")
    claims, size = [], 0
    for token, row in enumerate(due, last + 1):
        claims.append(claimed := _lease(t, token, *row))
        if (size := size + len(claimed.payload)) >= ops.BATCH_BYTES:
            break
    t.change("UPDATE tokens SET last = ?", last + len(claims))
    return claims


def _follow_the_clock(t: Tables, queue: str) -> None:
    """After the clock has stepped back, bring back the times that lie too far ahead."""
    sql = "SELECT agent, owner, due FROM agents WHERE kind = ? AND token IS NOT NULL AND due > ?"
    for agent, owner, due in t.rows(sql, queue, t.now + t.timing.lease):
        _, is_known, length = owner.partition("+")  # `Store.process` ends in its lease's length.
        if is_known and due > (latest := t.now + float(length)):
            t.change("UPDATE agents SET due = ? WHERE agent = ?", latest, agent)
    sql = "UPDATE agents SET due = ? WHERE kind = ? AND token IS NULL AND due > ?"
    t.change(sql, t.now, queue, t.now + _SMALLEST_STEP)


def _lease(
    t: Tables,
    token: int,
    agent: str,
    running: str | None,
    old_token: int,
    old_owner: str | None,
    generation: int,
    length: int,
) -> Claimed:
    """Take an agent, and resume its running turn or else start the first in its inbox."""
    if running is not None and old_owner == t.process:
        _renew(t, ops.Renew(own := Lease(agent, running, old_token)))
        return Claimed(own, b"", False, generation, length, [], [], is_own=True)
    if running is None:
        sql = "SELECT handle FROM handles WHERE agent = ? AND state = 'queued' ORDER BY seq LIMIT 1"
        handle, notes, controls = t.row(sql, agent)[0], [], []
        t.change("UPDATE handles SET state = 'running' WHERE handle = ?", handle)
    else:
        handle, controls = running, t.controls(running)
        notes = [note for _, note in t.items(handle, "note")]
        t.drop(handle, "wait")
    generation, started, due = generation or token, int(running is None), t.now + t.timing.lease
    sql = (
        "UPDATE agents SET queued = queued - ?, running = ?, token = ?, owner = ?, due = ?, "
        "generation = ? WHERE agent = ?"
    )
    t.change(sql, started, handle, token, t.process, due, generation, agent)
    sent, crashed = dict(t.items(handle, "payload")), old_owner is not None
    lease = Lease(agent, handle, token)
    return Claimed(lease, sent[""], crashed, generation, length, notes, controls, sent.get("again"))


def _backlog(t: Tables, op: ops.Backlog) -> bool:
    in_inbox = t.row("SELECT 1 FROM agents WHERE agent = ? AND queued > 0", op.agent)
    sql = "SELECT 1 FROM agents WHERE kind = ? AND token IS NULL AND due IS NOT NULL LIMIT 1"
    return bool(in_inbox or any(t.row(sql, queue) for queue in op.queues))


def _renew(t: Tables, op: ops.Renew) -> list[Control] | None:
    sql = "UPDATE agents SET due = ? WHERE agent = ? AND token = ?"
    is_held = t.change(sql, t.now + t.timing.lease, op.lease.agent, op.lease.token)
    return t.controls(op.lease.handle) if is_held else None


def _give_up(t: Tables, op: ops.GiveUp) -> None:
    if not _write(t, ops.Write(op.lease, release=True)):
        sql = "SELECT 1 FROM agents WHERE agent = ? AND running = ? AND coalesce(owner, '') <> ?"
        if t.row(sql, op.lease.agent, op.lease.handle, t.process):
            t.put(op.lease.handle, "note", None, op.note)


def _write(t: Tables, op: ops.Write) -> bool:
    """`op.serial` needs no check, as long as the store loses no commit and runs no batch twice."""
    agent, handle, end = op.lease.agent, op.lease.handle, op.settlement
    found = t.row(
        "SELECT length, due, seq, events FROM agents JOIN handles ON handle = running "
        "WHERE agents.agent = ? AND token = ?",
        agent,
        op.lease.token,
    )
    if found is None:
        return False
    length, due, seq, position = found
    if op.position not in (None, length):
        return False
    _write_journal(t, op, length)
    _write_items(t, op)
    if op.events:
        rows = [(seq, number, event) for number, event in enumerate(op.events, position)]
        t.transaction.execute_many("INSERT INTO events VALUES (?, ?, ?)", rows)
        t.change("UPDATE handles SET events = ? WHERE seq = ?", position + len(rows), seq)
    if end is not None or op.release:
        _release(t, op)
    elif due < t.now + t.timing.lease / 2:
        t.change("UPDATE agents SET due = ? WHERE agent = ?", t.now + t.timing.lease, agent)
    if end is not None:
        t.settle(Changed(handle, end.state, position, op.live, end.outcome))
        if end.again is not None:
            t.put(handle, "again", "", end.again)
    elif op.live is not None:
        changed = Changed(handle, "running", position, op.live)
        for process, _ in t.items(handle, "watcher"):
            t.notify(process, changed)
    return True


def _write_journal(t: Tables, op: ops.Write, length: int) -> None:
    agent, entry = op.lease.agent, op.entry
    if op.settlement and op.settlement.rewrite is not None:
        entry, length = op.settlement.rewrite, 0
        t.change("DELETE FROM journal WHERE agent = ?", agent)
        t.change("UPDATE agents SET generation = token WHERE agent = ?", agent)
    if entry is not None:
        t.change("INSERT INTO journal VALUES (?, ?, ?)", agent, length, entry)
        t.change("UPDATE agents SET length = ? WHERE agent = ?", length + 1, agent)


def _write_items(t: Tables, op: ops.Write) -> None:
    handle = op.lease.handle
    if op.note is not None and op.settlement is None:
        t.put(handle, "note", None, op.note)
    if op.asked and not t.is_aborting(handle):
        for request in op.asked:
            t.put(handle, "approval", request.id, request.data)
    for approval in op.withdrawn:
        t.drop(handle, "approval", approval)
    for control in op.absorbed:
        t.drop(handle, "control", control.id)
        sql = "SELECT 1 FROM handles WHERE handle = ? AND agent = ? AND state = 'queued'"
        if t.row(sql, control.id, op.lease.agent):
            t.dequeue(op.lease.agent, Changed(control.id, "done", 0, None, control.data))


def _release(t: Tables, op: ops.Write) -> None:
    """End the lease. An agent that still has work waits in a queue from now on."""
    running = None if op.settlement else op.lease.handle
    queue = op.queue if running and op.queue and not t.is_aborting(running) else None
    sql = (
        "UPDATE agents SET token = NULL, owner = NULL, running = ?, "
        f"kind = coalesce(?, {t.transaction.plain_kind}), "
        "due = CASE WHEN queued > 0 OR ? THEN ? END WHERE agent = ?"
    )
    t.change(sql, running, queue, running is not None, t.now, op.lease.agent)
    t.drop(op.lease.handle, "wait")
    t.announce_work()


_OPERATIONS: dict[type, Callable[[Tables, Any], Any]] = {
    ops.Post: _post,
    ops.Wait: _wait,
    ops.Unwait: _unwait,
    ops.Read: _read,
    ops.Abort: _abort,
    ops.Tell: _tell,
    ops.Pending: _pending,
    ops.Running: _running,
    ops.Decide: _decide,
    ops.Recent: _recent,
    ops.ReadJournal: _read_journal,
    ops.Delete: _delete,
    ops.Claim: _claim,
    ops.Backlog: _backlog,
    ops.Renew: _renew,
    ops.GiveUp: _give_up,
    ops.Write: _write,
}
