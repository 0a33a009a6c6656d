"""The tables as one process sees them in one transaction: its rows in memory, and its changes.

Across a network, a statement for each step of each operation would cost more than all the rest of
a turn. So the rows that a batch names are read together, the operations change them in memory, and
all changes go back together. A query first sends the changes so far, and so sees them.

**Locks.** To read an agent's row is to lock it until the transaction ends. That lock also guards
all the other rows of the agent and its handles. A batch's agents are locked in the order of their
names. To wait for one that is found later could close a deadlock, which a server takes a second to
break. So if such an agent is locked, the store runs the batch anew, and locks it with the others.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from itertools import chain
from string import Template
from typing import Any, Literal, Protocol, TypeAlias

import attrs
import msgspec
from msgspec.structs import astuple

from retinue.checks import CENTURY
from retinue.stores import ops
from retinue.stores.ops import Notice
from retinue.stores.store import Timing

Statement: TypeAlias = tuple[str, Sequence[object]]
Rows: TypeAlias = list[Any]
Item: TypeAlias = tuple[Any, Any]

Role: TypeAlias = Literal[
    "payload",  # The send has the name "". An earlier try's `again` has the name "again".
    "note",  # Notes have no name, so a handle can have many.
    "control",  # The name is the control's id.
    "closed",  # The name is an id that takes no early answer any more.
    "watcher",  # The name is a process that is notified of the handle.
    "sleeper",  # The name is the handle of a turn that was parked to wait for this one.
    "wait",  # The name is the edge's id, and the target is the awaited handle.
    "owned",  # The name is a handle that is aborted when this one settles.
    "again",  # It lets a `Post` run the handle again. Only this and the next outlast a settlement.
    "retry",  # It is the `retry` of the settlement.
]
TO_NOTIFY: tuple[Role, ...] = ("watcher", "sleeper")
TO_SETTLE: tuple[Role, ...] = (*TO_NOTIFY, "owned")
_ROLES: tuple[Role, ...] = ("payload", "note", "control", *TO_SETTLE, "again", "retry")

OF_A_TURN = "role IN ('approval', 'result', 'action')"
"""This tells the rows of `requests` that are requests from those that are other timers."""

KEPT_LETTERS = 160
"""A long name's key begins with this much of it."""

LONGEST_KEY = 200
_MOST_ROWS = 32  # One statement inserts this many, or a lower power of two.


class Transaction(Protocol):
    """An open transaction."""

    now: float
    """The store's clock in Unix seconds, known after the first `run`. It then stands still."""

    leases_lapse: bool
    """`False` while the clock is in doubt. Then no lease is taken from its owner."""

    def run(self, statements: Sequence[Statement]) -> list[Rows]:
        """Run them in order, and return the rows of each.

        Each `?` stands for the next value, and after `IN` that is a list of names. A query in
        square brackets after `IN` is to be run first, and its rows looked up one by one. A
        statement may end in `FOR UPDATE` or `FOR UPDATE SKIP LOCKED`, which one writer can ignore.
        """


class BusyError(Exception):
    """Stops a transaction that holds locks, and needs these agents, which another has locked."""

    def __init__(self, agents: set[str]) -> None:
        self.agents = agents


@attrs.define
class Session:
    """What one process keeps from transaction to transaction."""

    process: str
    timing: Timing
    last_moment: int = 0
    swept_at: float = 0.0
    clock_followed_at: dict[str, float] = attrs.Factory(dict)


class Agent(msgspec.Struct, gc=False):
    """A row of `agents`."""

    agent: str
    long_name: str | None
    kind: str
    queue: str
    generation: int
    since: int
    state: ops.Condition = "idle"
    queued: int = 0
    delayed: int = 0
    most_controls: int = 0
    running: str | None = None
    is_waiting: bool = False
    token: int | None = None
    owner: str | None = None
    due: float | None = None
    writes: int = 0
    number: int = 0
    events: int = 0
    length: int = 0
    journal_of: int = 0
    through: int = 0
    sends: int = 0
    turns: int = 0
    latest: str | None = None
    ended: ops.State | None = None
    usage: bytes | None = None
    link: bytes | None = None

    @property
    def name(self) -> str:
        return self.long_name or self.agent

    @property
    def is_parked(self) -> bool:
        return self.running is not None and self.due is None

    @property
    def condition(self) -> ops.Condition:
        if self.running is not None:
            return "waiting" if self.is_waiting or self.due is None else "running"
        return "queued" if self.queued else "failed" if self.ended == "failed" else "idle"


class Handle(msgspec.Struct, gc=False):
    """A row of `handles`."""

    handle: str
    agent: str
    kind: str
    number: int
    fingerprint: str
    size: int
    is_listed: bool
    sent_at: int
    state: ops.State | Literal["delayed"] = "queued"
    has_failed: bool = False
    started_at: int | None = None
    expires_at: int | None = None
    outcome: bytes | None = None

    @property
    def is_open(self) -> bool:
        return self.expires_at is None

    @property
    def shown_state(self) -> ops.State:
        return "queued" if self.state == "delayed" else self.state


AGENT, HANDLE = ", ".join(Agent.__struct_fields__), ", ".join(Handle.__struct_fields__)
TURN = ", ".join(ops.Turn.__struct_fields__)

# The first column of each table is what its rows are removed by.
_COLUMNS = {
    "agents": Agent.__struct_fields__,
    "handles": Handle.__struct_fields__,
    "turns": ("agent", *ops.Turn.__struct_fields__),
    "journal": ("agent", "position", "entry"),
    "events": ("handle", "position", "event"),
    "items": ("handle", "role", "name", "data", "target"),
    "requests": (
        "id", "agent", "role", "due", "asked_at", "kind", "tool", "owner", "long_owner", "data",
    ),
    "notices": ("process", "at", "notice"),
}  # fmt: skip


def schema(**words: str) -> list[str]:
    """The statements that make the tables."""
    script = Template(files(__package__).joinpath("schema.sql").read_text()).substitute(words)
    return script.removesuffix(";\n").split(";\n")


def key_of(name: str) -> str:
    """What stands for an agent, kind or queue in an index. A key is its own key."""
    if len(name) <= LONGEST_KEY:
        return name
    return f"{name[:KEPT_LETTERS]}#{sha256(name.encode()).hexdigest()[:32]}"


def new_token() -> int:
    """It is random, so that it is new even to a server that has lost its last writes.

    Every store's numbers can hold it exactly.
    """
    return int.from_bytes(os.urandom(8)) >> 12 or 1


def microseconds(seconds: float) -> int:
    return round(min(seconds, CENTURY) * 1e6)


class Tables:
    """Changes to the `Agent` and `Handle` objects that it gives out are stored by themselves."""

    def __init__(
        self, transaction: Transaction, session: Session, busy: Iterable[str] = ()
    ) -> None:
        """The `busy` agents stopped an earlier try, and are locked together with the first."""
        self.transaction = transaction
        self.session = session
        self.process = session.process
        self.timing = session.timing
        self.notices: list[Notice] = []
        """This process's own."""
        self.notified: set[str] = set()
        """The other processes that have notices."""
        self.has_written = self._has_announced = False
        self._busy = busy
        self._has_locks = False
        self.whole_queues: set[str] = set()
        """The queues from which all that can be claimed is in memory."""
        self.budgets: dict[str, list[ops.StoredBudget | None]] = {}
        """Each named budget that is locked, as it is stored and as it is now."""
        self._agents: dict[str, Agent | None] = {}
        self._handles: dict[str, Handle | None] = {}
        # These are by handle, role and name. One that has no name is under its place.
        self._items: defaultdict[str, dict[Role, dict[str | int, Item]]] = defaultdict(dict)
        # These are by table and key: each row as the database has it, and those that may differ.
        self._stored: dict[tuple[str, str], tuple[Any, ...]] = {}
        self._used: dict[tuple[str, str], Agent | Handle] = {}
        self._in_use: dict[tuple[str, str], Agent | Handle] = {}
        # Changes wait here. Removals go before additions, and both after the statements.
        self._statements: list[Statement] = []
        self._removed: defaultdict[str, list[str]] = defaultdict(list)
        self._added: defaultdict[str, dict[str, Rows]] = defaultdict(dict)

    # Time

    @property
    def now(self) -> float:
        return self.transaction.now

    @property
    def now_exactly(self) -> int:
        return round(self.transaction.now * 1e6)

    def moment(self) -> int:
        """Now in microseconds, or else just after the last moment that this process gave out."""
        self.session.last_moment = max(self.session.last_moment + 1, self.now_exactly)
        return self.session.last_moment

    # Statements

    def ask(self, *queries: Statement) -> list[Rows]:
        """The rows of each query, in one round trip."""
        changes = self.take_changes()
        self.has_written |= any(not sql.startswith(("SELECT", "WITH")) for sql, _ in queries)
        return self.transaction.run([*changes, *queries])[len(changes) :]

    def glance(self, *queries: Statement) -> list[Rows]:
        """Like `ask`, but the answers may lack the changes to rows that are in memory."""
        if self._statements or "agents" in self._removed:
            return self.ask(*queries)
        return self.transaction.run(queries)

    def rows(self, sql: str, *values: object) -> Rows:
        return self.ask((sql, values))[0]

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, *values)]

    def change(self, sql: str, *values: object) -> None:
        """A statement that must not alter a row which is in memory, unless that is `evicted`."""
        self._write_behind()
        self._statements.append((sql, values))

    def add(self, table: str, *row: Any) -> None:
        self._added[table].setdefault(row[0], []).append(row)

    def remove(self, table: str, key: str) -> None:
        """Remove the rows whose first column is `key`."""
        self._added[table].pop(key, None)
        self._removed[table].append(key)

    def take_changes(self) -> list[Statement]:
        """The statements that bring the database up to date."""
        self._write_behind()
        changes, self._statements = self._statements, []
        self.has_written |= bool(changes)
        return changes

    def _write_behind(self) -> None:
        changed: defaultdict[str, Rows] = defaultdict(list)
        for place, row in (self._used | self._in_use).items():
            if (values := astuple(row)) != (stored := self._stored.get(place)):
                self._stored[place] = values
                if stored is None:
                    self.add(place[0], *values)
                else:
                    changed[place[0]].append(values)
        self._used.clear()
        for table, keys in self._removed.items():
            self._statements.append(
                (f"DELETE FROM {table} WHERE {_COLUMNS[table][0]} IN ?", [keys])
            )
        for table, added in self._added.items():
            self._insert(table, [row for rows in added.values() for row in rows], replaces=False)
        for table, rows in changed.items():
            self._insert(table, rows, replaces=True)
        self._removed.clear()
        self._added.clear()

    def _insert(self, table: str, rows: Rows, *, replaces: bool) -> None:
        start = 0
        while left := len(rows) - start:
            count = min(_MOST_ROWS, 1 << (left.bit_length() - 1))
            values = list(chain.from_iterable(rows[start : start + count]))
            self._statements.append((_insertion(table, count, replaces), values))
            start += count

    def end_operation(self) -> None:
        """The rows that it used may not be changed any more."""
        for row in self._in_use.values():
            if type(row) is Agent and (condition := row.condition) != row.state:
                row.state, row.since = condition, self.moment()
        self._used |= self._in_use
        self._in_use.clear()

    # Agents and handles

    def load(
        self,
        agents: Iterable[str] = (),
        handles: Iterable[str] = (),
        items: Sequence[tuple[Collection[str], Sequence[Role]]] = (),
        *,
        has_their_agents: bool = False,
        then: Sequence[Statement] = (),
    ) -> list[Rows]:
        """Read and lock what is not in memory yet, with the agents of those handles.

        It returns the rows of the queries `then`, which go in the same round trip.
        It takes less with `has_their_agents`, if that proves right.
        `items` pairs handles, whose agents are locked by then, with the roles to read.
        """
        agents, self._busy = [*agents, *self._busy], ()
        keys = list({key for name in agents if (key := key_of(name)) not in self._agents})
        ids = list({id for id in handles if id not in self._handles})
        queries: list[Statement] = []
        if ids and not has_their_agents:
            named = "SELECT agent FROM agents WHERE agent IN ?"
            theirs = "SELECT agent FROM handles WHERE handle IN ?"
            queries += self._locking(f"agent IN [{named} UNION ALL {theirs}]", keys, ids)
        elif keys or ids:
            queries += self._locking("agent IN ?", keys)
        if ids:
            queries.append((f"SELECT {HANDLE} FROM handles WHERE handle IN ?", [ids]))
        wanted = [(list(those), list(roles)) for those, roles in items if those]
        sql = "SELECT handle, role, name, data FROM items WHERE handle IN ? AND role IN ?"
        answers = self.ask(*queries, *((f"{sql} ORDER BY serial", each) for each in wanted), *then)
        for (those, roles), rows in zip(wanted, answers[len(queries) :], strict=False):
            for handle in those:
                self._items[handle].update({role: {} for role in roles})
            for handle, role, name, data in rows:
                self._note_item(handle, role, name, data)
        self._agents |= dict.fromkeys(keys)
        if queries:
            needed = {key for (key,) in answers[1]} if self._has_locks else set()
            if busy := needed.difference(row[0] for row in answers[0]):
                raise BusyError(busy)
            self.keep_agents(answers[0])
        if ids:
            self._keep_locked_handles(ids, answers[len(queries) - 1])
        return answers[len(answers) - len(then) :]

    def _locking(self, condition: str, *values: list[str]) -> list[Statement]:
        """Once it holds locks it waits for no more, and a second query shows which it missed."""
        sql = f"SELECT {AGENT} FROM agents WHERE {condition} ORDER BY agent FOR UPDATE"
        if not self._has_locks:
            return [(sql, values)]
        return [
            (f"{sql} SKIP LOCKED", values),
            (f"SELECT agent FROM agents WHERE {condition}", values),
        ]

    def _keep_locked_handles(self, ids: list[str], rows: Rows) -> None:
        """A handle whose agent was not locked, as if posted between the queries, is read again."""
        late = [row[0] for row in rows if self._agents.get(row[1]) is None]
        self._handles |= dict.fromkeys(set(ids).difference(late))
        self._keep_handles([row for row in rows if row[0] not in late])
        if late:
            self._agents = {key: agent for key, agent in self._agents.items() if agent}
            self.load({row[1] for row in rows}, late, has_their_agents=True)

    def keep_agents(self, rows: Rows) -> None:
        self._has_locks |= bool(rows)
        for row in rows:
            if self._agents.get(row[0]) is None:
                self._agents[row[0]], self._stored["agents", row[0]] = Agent(*row), row

    def _keep_handles(self, rows: Rows) -> None:
        for row in rows:
            if self._handles.get(row[0]) is None:
                self._handles[row[0]], self._stored["handles", row[0]] = Handle(*row), row

    def agents_in(self, rows: Rows) -> list[Agent]:
        """For the `AGENT` columns of a query that has locked them."""
        self.keep_agents(rows)
        return [agent for row in rows if (agent := self.agent(row[0]))]

    def handles_in(self, rows: Rows) -> list[Handle]:
        """For the `HANDLE` columns of a query, whose agents were locked before it."""
        self._keep_handles(rows)
        return [handle for row in rows if (handle := self.handle(row[0]))]

    def known_agents(self) -> list[Agent]:
        """Those in memory, to look at. One that is to be changed must come from `agent`."""
        return [agent for agent in self._agents.values() if agent]

    def known_handles(self) -> list[Handle]:
        return [handle for handle in self._handles.values() if handle]

    def agent(self, name: str) -> Agent | None:
        if (key := key_of(name)) not in self._agents:
            self.load([key])
        if agent := self._agents[key]:
            self._in_use["agents", key] = agent
        return agent

    def handle(self, id: str) -> Handle | None:
        if id not in self._handles:
            self.load(handles=[id])
        if handle := self._handles[id]:
            self._in_use["handles", id] = handle
        return handle

    def agent_of(self, handle: Handle) -> Agent:
        agent = self.agent(handle.agent)
        assert agent is not None
        return agent

    def add_agent(self, name: str) -> Agent:
        """If another process adds it too, one of them fails to commit and runs its batch anew."""
        key, kind = key_of(name), key_of(name.partition("/")[0])
        agent = Agent(key, None if key == name else name, kind, kind, new_token(), self.moment())
        self._agents[key] = self._in_use["agents", key] = agent
        self._has_locks = True
        return agent

    def add_handle(self, handle: Handle) -> None:
        id = handle.handle
        self._handles[id] = self._in_use["handles", id] = handle
        self._has_no_items(id)

    def remove_agent(self, agent: Agent) -> None:
        self._let_go("agents", agent.agent)
        self._agents[agent.agent] = None
        for table in ("agents", "turns", "journal"):
            self.remove(table, agent.agent)

    def remove_handle(self, id: str) -> None:
        self._let_go("handles", id)
        self._handles[id] = None
        self.remove("handles", id)
        self.remove("events", id)
        self.drop_all(id)

    def evict(self, handle: str) -> None:
        """Forget a handle's row, after a `change` has altered it."""
        self._let_go("handles", handle)
        self._handles.pop(handle, None)

    def _let_go(self, table: str, key: str) -> None:
        for rows in (self._stored, self._used, self._in_use):
            rows.pop((table, key), None)

    # Items

    def items(self, handle: str, role: Role) -> list[Item]:
        """The name and data of each, oldest first. Closed ids and waits are read by queries."""
        if role not in self._items[handle]:
            self.load_items([handle], [role])
        return list(self._items[handle][role].values())

    def names_among(self, handle: str, role: Role, names: list[str]) -> set[str]:
        """Those that an item has. The cost does not grow with the number of other items."""
        if (known := self._items[handle].get(role)) is not None:
            return {name for name in names if name in known}
        sql = "SELECT name FROM items WHERE handle = ? AND role = ? AND name = ?"
        found = self.ask(*((sql, (handle, role, name)) for name in names))
        return {name for rows in found for (name,) in rows}

    def _note_item(self, handle: str, role: Role, name: str | None, data: object) -> None:
        known = self._items[handle][role]
        known[len(known) if name is None else name] = name, data

    def load_items(self, handles: Iterable[str], roles: Sequence[Role]) -> None:
        if unread := [h for h in handles if not self._items[h].keys() >= {*roles}]:
            self.load(items=[(unread, roles)])

    def put(
        self,
        handle: str,
        role: Role,
        name: str | None,
        data: bytes | None = None,
        *,
        target: str | None = None,
    ) -> None:
        """An item that has this name already stays as it is."""
        if (known := self._items[handle].get(role)) is not None:
            if name in known:
                return
            self._note_item(handle, role, name, data)
        self.add("items", handle, role, name, data, target)

    def drop(self, handle: str, role: Role, name: str | None = None) -> None:
        """With no `name`, all the handle's items of this role go."""
        known = self._items[handle].get(role, {})
        sql = "DELETE FROM items WHERE handle = ? AND role = ?"
        if name is None:
            known.clear()
            self.change(sql, handle, role)
        else:
            known.pop(name, None)
            self.change(f"{sql} AND name = ?", handle, role, name)

    def drop_all(self, handle: str) -> None:
        self._has_no_items(handle)
        self.remove("items", handle)

    def _has_no_items(self, handle: str) -> None:
        self._items[handle] = {role: {} for role in _ROLES}

    def add_timer(
        self, handle: str, agent: Agent, role: Literal["send", "park"], due: int, sent_at: int = 0
    ) -> None:
        self.add("requests", handle, agent.agent, role, due, sent_at, *[None] * 5)

    # Notices

    def notify(self, process: str | None, notice: Notice) -> None:
        """Have a process get the notice if the transaction commits."""
        if process == self.process:
            self.notices.append(notice)
        elif process is not None:
            self.add("notices", process, self.now, msgspec.msgpack.encode(notice))
            self.notified.add(process)

    def announce_work(self) -> None:
        self._has_announced = True

    @property
    def has_new_work(self) -> bool:
        """Whether it has announced work, and an agent in memory is still to be claimed."""
        return self._has_announced and self.holds_work

    @property
    def holds_work(self) -> bool:
        """Whether it has locked an agent that is to be claimed, which a claim may have skipped."""
        return any(agent.token is None and agent.due is not None for agent in self.known_agents())


@cache
def _insertion(table: str, count: int, replaces: bool) -> str:
    """A row is changed by an insert too, for which no planner can choose to read the table."""
    key, *others = columns = _COLUMNS[table]
    rows = ", ".join([f"({', '.join('?' * len(columns))})"] * count)
    sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {rows}"
    if replaces:
        changes = ", ".join(f"{name} = excluded.{name}" for name in others)
        return f"{sql} ON CONFLICT ({key}) DO UPDATE SET {changes}"
    return f"{sql} ON CONFLICT DO NOTHING" if table in ("items", "requests") else sql
