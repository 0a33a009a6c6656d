"""Where a program runs: its supervisors, and the faults between them and their store."""

import sqlite3
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, closing, contextmanager
from itertools import count
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import anyio
import trio

from retinue import Supervisor
from retinue.actors.tasks import Signal
from retinue.stores import ops, sqlite
from retinue.stores.store import unavailable
from retinue.supervisor import hosting_of

VIRTUAL = "sqlite:///virtual"
_EPOCH = 1.8e9


def unix_time():
    return _EPOCH + trio.current_time()


@contextmanager
def virtual_store():
    """Makes `VIRTUAL` a SQLite store that supervisors share, with no file, thread or real time."""
    committed = Signal()

    class VirtualStore(sqlite.SQLiteStore):
        def _connect(self):
            self._db, self._last_notice = db, 0

        def _now(self):
            return unix_time()

        def _has_just_jumped(self):
            return False

        async def _call(self, work, *arguments):
            await trio.lowlevel.cancel_shielded_checkpoint()
            before, answer = db.total_changes, work(*arguments)
            if db.total_changes != before:
                committed.notify()
            return answer

        async def _listen(self):
            while True:
                await committed.wait()
                self._data_version = None
                for notice in self._poll():
                    self.notify(notice)

    with (
        closing(sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)) as db,
        patch.object(sqlite, "SQLiteStore", VirtualStore),
        patch("retinue.agents.turn.time", SimpleNamespace(time=unix_time)),
    ):
        sqlite._create_tables(db)
        yield VIRTUAL


def lose_notices_of_controls(store):
    """A notice is only a hint. Its worker then learns of a control as it renews the lease."""
    notify = store.notify
    store.notify = lambda notice: isinstance(notice, ops.Told) or notify(notice)


class Process:
    """A supervisor whose store can be slow or out of reach. One that is dead has no effects."""

    def __init__(self, site):
        self.is_dead = False
        self.has_lost_writes = False  # Perhaps it has.
        self.leaving = anyio.Event()
        self.scope = anyio.CancelScope()
        self.outage = 0  # It lasts this many seconds from the next write, whose reply is lost.
        self._site = site
        self._back_at = 0
        self._answered = None, None

    async def pass_if_alive(self):
        if self.is_dead:
            await anyio.sleep_forever()

    def come_between(self, s):
        store = hosting_of(s).link.store
        execute, renew = store.execute, store.renew

        async def execute_late(number, batch):
            self._check_reach()
            if self._answered[0] != number:
                await self._site.hold_up(batch, None)
                self._check_reach()
                self._answered = number, await execute(number, batch)
                if self.outage and any(isinstance(op, ops.Write) for op in batch):
                    self._back_at, self.outage = trio.current_time() + self.outage, 0
                await self._site.hold_up(batch, self._answered[1])
            self._check_reach()
            return self._answered[1]

        async def renew_in_reach(batch):
            self._check_reach()
            return await renew(batch)

        store.execute, store.renew = execute_late, renew_in_reach
        if self._site.loses_notices:
            lose_notices_of_controls(store)

    def _check_reach(self):
        if self.is_dead or trio.current_time() < self._back_at:
            raise unavailable("of this test", "it is out of reach")


class Site:
    """Two workers, each replaced when it ends. A program's second lasts `unit` seconds."""

    def __init__(self, url, seed, unit, host, on_event):
        self.counts = Counter()
        self.workers = {}
        self.loses_notices = seed % 3 == 0
        self._url = url
        self._unit = unit
        self._host = host
        self._on_event = on_event
        self._pick = Random(seed).choice
        self._lags = self._pick([(0,), (0, 0, 0, 0.01, 0.3)])
        self._moments = defaultdict(list)

    @asynccontextmanager
    async def opened(self):
        """Gives the users' supervisor. With no store, that is the only one."""
        async with Supervisor(store=self._url, on_event=self._on_event, drain_timeout=0) as s:
            if self._url is None:
                self._host(s, Process(self))
                yield s
                return
            Process(self).come_between(s)
            async with anyio.create_task_group() as self._group:
                for slot in range(2):
                    self._replace(slot)
                try:
                    yield s
                finally:
                    for worker in self.workers.values():
                        worker.leaving.set()

    def _replace(self, slot):
        self.workers[slot] = worker = Process(self)
        self._group.start_soon(self._work, worker)

    async def _work(self, worker):
        options = {"store": self._url, "on_event": self._on_event}
        with worker.scope:
            async with Supervisor(**options, drain_timeout=2 * self._unit) as s:
                worker.come_between(s)
                self._host(s, worker)
                await worker.leaving.wait()

    async def suffer(self, fault, target):
        """With a target of 0 it strikes both workers, and for a while there is none."""
        if self._url is None:
            return
        self.counts[fault] += 1
        struck = {slot: self.workers[slot] for slot in range(target, 2)}
        for worker in struck.values():
            worker.has_lost_writes |= fault != "drain"
            if fault == "outage":
                worker.outage = self._pick((1, 12, 35)) * self._unit
            elif fault == "drain":
                worker.leaving.set()
            else:
                worker.is_dead |= fault == "kill"
                worker.scope.cancel()
        if fault != "outage":
            await anyio.sleep(self._pick((0, 7)) * self._unit)
            for slot, worker in struck.items():
                if self.workers[slot] is worker:
                    self._replace(slot)

    def kill(self, worker):
        """Call this on the host's loop. Another worker takes its place at once."""
        self.counts["kill"] += 1
        worker.is_dead = worker.has_lost_writes = True
        worker.scope.cancel()
        for slot in [slot for slot, each in self.workers.items() if each is worker]:
            self._replace(slot)

    async def until(self, when):
        if not isinstance(when, str):
            await anyio.sleep(when * self._unit)
            return
        self._moments[when].append(event := anyio.Event())
        with anyio.move_on_after(9 * self._unit):
            await event.wait()

    async def hold_up(self, batch, answers):
        """Called before a batch runs, and again with its answers."""
        seconds = self._pick(self._lags)
        for moment in _moments_in(batch, answers):
            self.counts[moment] += 1
            for event in self._moments.pop(moment, ()):
                seconds = self._pick((0, 0.7, 0.7))
                event.set()
        if seconds:
            await trio.sleep(seconds * self._unit)


def _moments_in(batch, answers):
    for op, answer in zip(batch, answers or count(), strict=False):
        if answers is None and isinstance(op, ops.Write):
            parts = op.park, op.asked, op.withdrawn, op.settlement
            names = "parking", "asking", "withdrawing", "settling"
            yield from (name for name, part in zip(names, parts, strict=True) if part)
        elif answers and isinstance(op, ops.Claim):
            yield from ("crash" if each.crashed else "waking" for each in answer if each.length)
