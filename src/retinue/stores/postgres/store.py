"""Batches and renewals as PostgreSQL transactions.

A process keeps three connections: one for batches, one for renewals and one for notices. Nothing
is kept in a session but prepared statements and `LISTEN`, and through a pooler not even those.

**Transactions** are `READ COMMITTED`, and lock the agents that they use, as `sql.tables` says. Each
batch also holds an advisory lock on its process's name. So a retry waits for the earlier try, which
the server may still be committing, and then finds out from `batches` whether that took effect. The
server ends the transaction of a process that has gone silent, so that its locks do not outlast it.

**Renewals** skip a row that is locked and come back to it, so they never wait for a lock.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psycopg
import trio

from retinue.stores.ops import Missed, Notice, Op, Renew
from retinue.stores.postgres import replays
from retinue.stores.postgres.connection import Connection, Wire
from retinue.stores.postgres.notices import Listener
from retinue.stores.postgres.schema import prepare
from retinue.stores.postgres.server import Server
from retinue.stores.sql.batch import adds_waits, run_batch, run_one
from retinue.stores.sql.tables import AGENT, Rows, Session, Statement, Tables, key_of
from retinue.stores.store import FORMAT, LATE_SECONDS, LATER, Store, Timing, too_new, unavailable

_CLASHES = (psycopg.errors.DeadlockDetected, psycopg.errors.UniqueViolation)
_TRIES = (
    5  # A batch that clashes with another process's is run this often before it counts as a fault.
)
_LONGEST_LOCK_WAIT = 1.5

# A statement is planned once, perhaps while its table is empty. These leave the planner nothing but
# to look rows up by an index, which is right at any size.
_PLANNER = {
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}
_SETTINGS = "SELECT " + ", ".join(
    [
        "set_config('search_path', ?, true)",
        "set_config('lock_timeout', ?, true)",
        "set_config('idle_in_transaction_session_timeout', ?, true)",
        *(f"set_config('{name}', '{value}', true)" for name, value in _PLANNER.items()),
    ]
)
_CLOCK = "SELECT format, date_part('epoch', clock_timestamp()) FROM retinue_format"
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended(?, 0))::text"


class _Transaction:
    """PostgreSQL's side of `tables.Transaction`. It begins together with its first statements."""

    now: float
    leases_lapse = True

    def __init__(self, wire: Wire, server: Server, timing: Timing, locks: list[str]) -> None:
        self._wire = wire
        self._server = server
        lock_wait = min(_LONGEST_LOCK_WAIT, wire.timeout / 2, timing.lease / 2)
        limits = (f"{max(1, seconds * 1000):.0f}" for seconds in (lock_wait, wire.timeout))
        self._opening: list[Statement] = [
            ("BEGIN ISOLATION LEVEL READ COMMITTED", ()),
            (_SETTINGS, (server.quoted_schema, *limits)),
            *((_LOCK, [name]) for name in locks),
            (_CLOCK, ()),
        ]

    def run(self, statements: Sequence[Statement]) -> list[Rows]:
        opening, self._opening = self._opening, []
        if not opening:
            return self._wire.run(statements) if statements else []
        answers = self._wire.run([*opening, *statements])
        [(version, self.now)] = answers[len(opening) - 1]
        if version != FORMAT:
            raise too_new(self._server.name, version)
        return answers[len(opening) :]


class PostgresStore(Store):
    """The tables in one schema, which any number of processes may share."""

    renews_apart = True

    def __init__(
        self,
        base_url: str,
        options: dict[str, str],
        timing: Timing,
        notify: Callable[[Notice], None],
    ) -> None:
        super().__init__(timing, notify)
        self._server = server = Server(base_url, options)
        self._batches = Connection(server, timing.patience)
        self._renewals = Connection(server, timing.patience)
        self._listener = Listener(server, timing.patience, self.process, notify)
        self._session = Session(self.process, timing)
        self._tried = self._answered = 0  # These are the highest numbers of such batches.

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            await self._batches.call(self._open)
            await self._listener.run(task_status)
        finally:
            self._batches.close()
            self._renewals.close()

    def _open(self, wire: Wire) -> None:
        prepare(wire, self._server)
        (t := self._begin(wire)).load()
        forgotten = t.now - self.timing.patience - 2 * LATE_SECONDS
        t.ask(("DELETE FROM batches WHERE at < ?", [forgotten]), ("COMMIT", ()))

    def _begin(self, wire: Wire, *locks: str) -> Tables:
        return Tables(_Transaction(wire, self._server, self.timing, list(locks)), self._session)

    # Batches

    async def execute(self, number: int, ops: Sequence[Op[Any]]) -> list[Any]:
        is_retry, self._tried = number <= self._tried, max(number, self._tried)
        answers, t = await self._batches.call(partial(self._execute, number, ops, is_retry))
        # A batch that was given up may have had notices for us.
        if number > self._answered + 1:
            t.notices.append(Missed())
        self._answered = number
        self._listener.ring(t.notified, has_work=t.has_new_work)
        for notice in t.notices:
            self.notify(notice)
        return answers

    def _execute(
        self, number: int, batch: Sequence[Op[Any]], is_retry: bool, wire: Wire
    ) -> tuple[list[Any], Tables]:
        locks = [self.process, *([f"{self._server.schema} waits"] if adds_waits(batch) else [])]
        tries = 0
        while True:
            t = self._begin(wire, *locks)
            if wire.is_new:  # A server that was replaced may have lost its last writes.
                t.notices.append(Missed())
            try:
                return self._commit(t, number, batch, is_retry), t
            except _CLASHES:
                if (tries := tries + 1) == _TRIES:
                    raise
                wire.run([("ROLLBACK", ())])

    def _commit(
        self, t: Tables, number: int, batch: Sequence[Op[Any]], is_retry: bool
    ) -> list[Any]:
        found = t.rows(replays.LAST_BATCH, self.process) if is_retry else []
        last, remembered = found[0] if found else (-1, b"")
        if last > number:
            raise unavailable(self._server.name, "a later batch has already run.")
        if last == number:
            answers = replays.recall(t, batch, remembered)
            t.notices.append(Missed())
        else:
            answers = run_batch(t, batch)
        changes = t.take_changes()
        if t.has_written:
            t.transaction.run(
                [*changes, replays.remember(t, number, batch, answers), ("COMMIT", ())]
            )
        else:  # To commit its row locks would wait for the disk.
            t.transaction.run([("ROLLBACK", ())])
        return answers

    # Renewals

    async def renew(self, ops: Sequence[Renew]) -> list[Any]:
        return await self._renewals.call(partial(self._renew, ops))

    def _renew(self, ops: Sequence[Renew], wire: Wire) -> list[Any]:
        t, keys = self._begin(wire), [key_of(op.lease.agent) for op in ops]
        free, seen = t.ask(
            (f"SELECT {AGENT} FROM agents WHERE agent IN ? FOR UPDATE SKIP LOCKED", [keys]),
            ("SELECT agent, token FROM agents WHERE agent IN ?", [keys]),
        )
        ours, tokens = {agent.agent for agent in t.agents_in(free)}, dict(seen)
        t.load_items([op.lease.handle for op in ops], ["control"])
        answers = [
            run_one(t, op) if key in ours else LATER if tokens.get(key) == op.lease.token else None
            for op, key in zip(ops, keys, strict=True)
        ]
        t.ask(("COMMIT", ()))
        return answers
