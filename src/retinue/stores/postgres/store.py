"""Batches and renewals as PostgreSQL transactions.

A process keeps three connections: one for batches, one for renewals and one for notices. A
session keeps only settings, prepared statements and `LISTEN`, and through a pooler not even those.

**Transactions** are `READ COMMITTED`, and lock the agents that they use, as `sql.tables` says. Each
batch also holds an advisory lock on its process's name. So a retry waits for the earlier try, which
the server may still be committing, and then finds out from `batches` whether that took effect. The
server ends the transaction of a process that has gone silent, so that its locks do not outlast it.

**Renewals** skip a row that is locked and come back to it, so they never wait for a lock.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import psycopg
import trio

from retinue.stores.ops import Changed, Missed, Notice, Op, Renew, Write
from retinue.stores.postgres import appends, arrivals, replays, schema, settings
from retinue.stores.postgres.connection import Connection, Wire
from retinue.stores.postgres.notices import Listener
from retinue.stores.postgres.server import MISSING, Server
from retinue.stores.sql.batch import adds_waits, run_batch, run_one
from retinue.stores.sql.tables import AGENT, BusyError, Rows, Session, Statement, Tables, key_of
from retinue.stores.store import LATER, Store, Timing, unavailable

T = TypeVar("T")

_CLASHES = (psycopg.errors.DeadlockDetected, psycopg.errors.UniqueViolation)
_TRIES = 5  # A transaction that clashes with another is run this often before that is a fault.
_LONGEST_LOCK_WAIT = 1.5

_CLOCK = (
    f"SELECT format, date_part('epoch', clock_timestamp()), {settings.UNSAFE_SETTING}, "
    f"{arrivals.LAST} FROM retinue_format"
)


def _beginning(wire: Wire, server: Server, timing: Timing) -> list[Statement]:
    lock_wait = min(_LONGEST_LOCK_WAIT, wire.timeout / 2, timing.lease / 2)
    return settings.begin_again(wire, server, lock_wait, wire.timeout)


class _Transaction:
    """PostgreSQL's side of `tables.Transaction`. It begins together with its first statements."""

    now: float
    leases_lapse = True

    def __init__(
        self, wire: Wire, server: Server, timing: Timing, locks: Sequence[str], yields: bool
    ) -> None:
        """One that `yields` stops if there are arrivals."""
        self._yields = yields
        self._wire = wire
        self._server = server
        self._opening: list[Statement] = [
            *_beginning(wire, server, timing),
            *((schema.LOCK, [name]) for name in locks),
            (_CLOCK, ()),
        ]

    def run(self, statements: Sequence[Statement]) -> list[Rows]:
        opening, self._opening = self._opening, []
        if not opening:
            return self._wire.run(statements) if statements else []
        answers = self._wire.run([*opening, *statements])
        schema.check_format(self._server, clock := answers[len(opening) - 1])
        [(_, self.now, unsafe_setting, arrival)] = clock
        settings.check_safety(self._server, unsafe_setting)
        if arrival is not None and self._yields:
            raise arrivals.ArrivalsFirstError(arrival)
        return answers[len(opening) :]


class PostgresStore(Store):
    """The tables in one schema, which any number of processes may share."""

    renews_apart = True
    max_send_mib = schema.MAX_SEND_MIB

    def __init__(self, url: str, timing: Timing, notify: Callable[[Notice], None]) -> None:
        super().__init__(timing, notify)
        self._server = server = Server(url)
        self._batches = Connection(server, timing.patience)
        self._renewals = Connection(server, timing.patience)
        self._listener = Listener(server, timing.patience, self.process, notify)
        self._session = Session(self.process, timing)
        self._tried = self._answered = 0  # These are the highest numbers of such batches.

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            await self._batches.call(self._open)
            await self._listener.open()
            self._server.has_been_open = True
            task_status.started()
            await self._listener.run()
        finally:
            self._batches.close()
            self._renewals.close()
            self._listener.close()

    async def exists(self) -> bool:
        try:
            return await self._batches.call(partial(schema.exists, server=self._server))
        finally:
            self._batches.close()

    def _open(self, wire: Wire) -> None:
        schema.prepare(wire, self._server, self.timing.patience)
        self._transact(wire, _forget_batches)

    def _transact(
        self, wire: Wire, work: Callable[[Tables], T], *locks: str, yields: bool = False
    ) -> tuple[T, Tables]:
        """`work` ends the transaction. It is run anew if it clashes with another process's."""
        tries, busy = 0, set[str]()
        while True:
            transaction = _Transaction(wire, self._server, self.timing, locks, yields)
            try:
                return work(t := Tables(transaction, self._session, busy)), t
            except BusyError as error:
                busy |= error.agents
                wire.run([("ROLLBACK", ())])
            except _CLASHES:
                if (tries := tries + 1) == _TRIES:
                    raise
                wire.run([("ROLLBACK", ())])
            except MISSING:
                schema.explain_missing(wire, self._server)
                raise

    # Batches

    async def execute(self, number: int, ops: Sequence[Op[Any]]) -> list[Any]:
        is_retry, self._tried = number <= self._tried, max(number, self._tried)
        op = appends.lone_append(ops) if number == self._answered + 1 and not is_retry else None
        if op is not None and await self._append(op):
            self._answered = number
            return [True]
        answers, done = await self._batches.call(partial(self._execute, number, ops, is_retry))
        # A batch that was given up may have had notices for us.
        if number > self._answered + 1:
            done[-1].notices.append(Missed())
        self._answered = number
        for t in done:
            self._listener.ring(t.notified, has_work=t.holds_work)
            for notice in t.notices:
                self.notify(notice)
        return answers

    async def _append(self, op: Write) -> bool:
        if (wire := self._batches.wire) is None:
            return False
        server, timing = self._server, self.timing
        append = appends.statements(op, self.process, timing.lease, server.is_unsafe)
        whole = [*_beginning(wire, server, timing), *append, ("COMMIT", ())]
        *_, written, _ = await self._batches.run_whole(wire, whole)
        for position, watchers in written:
            self._listener.ring(set(watchers) - {self.process}, has_work=False)
            if self.process in watchers:
                self.notify(Changed(op.lease.handle, "running", position, op.live))
        return bool(written)

    def _execute(
        self, number: int, batch: Sequence[Op[Any]], is_retry: bool, wire: Wire
    ) -> tuple[list[Any], list[Tables]]:
        """Also returns the transactions whose notices are to be passed on."""
        locks = [self.process, *([f"{self._server.schema} waits"] if adds_waits(batch) else [])]
        work, done = partial(self._commit, number=number, batch=batch, is_retry=is_retry), []
        try:
            answers, t = self._transact(wire, work, *locks, yields=True)
        except arrivals.ArrivalsFirstError as found:
            wire.run([("ROLLBACK", ())])
            done = self._post_arrivals(wire, found.last)
            answers, t = self._transact(wire, work, *locks)
        if wire.is_new:  # A server that was replaced may have lost its last writes.
            t.notices.insert(0, Missed())
        return answers, [*done, t]

    def _post_arrivals(self, wire: Wire, last: int) -> list[Tables]:
        """Only one transaction that has work for others is kept, since each holds its payloads."""
        work, done, are_left = partial(arrivals.post_some, last=last), list[Tables](), True
        while are_left:
            are_left, t = self._transact(wire, work, f"{self._server.schema} arrivals")
            if t.has_new_work or not done:
                done = [t]
        return done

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
        if t.has_written or is_retry:  # An earlier commit may not have reached a replica yet.
            t.transaction.run(
                [*changes, replays.remember(t, number, batch, answers), ("COMMIT", ())]
            )
        else:  # To commit its row locks would wait for the disk.
            t.transaction.run([("ROLLBACK", ())])
        return answers

    # Renewals

    async def renew(self, ops: Sequence[Renew]) -> list[Any]:
        work = partial(self._renew, ops)
        return await self._renewals.call(lambda wire: self._transact(wire, work)[0])

    def _renew(self, ops: Sequence[Renew], t: Tables) -> list[Any]:
        keys = [key_of(op.lease.agent) for op in ops]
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


def _forget_batches(t: Tables) -> None:
    t.load()
    t.ask((replays.FORGET, [t.now]), ("COMMIT", ()))
