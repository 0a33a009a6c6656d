"""Random operations get the same answers and notices from SQLite as from Valkey."""

import random
import re
import sqlite3
from contextlib import closing

import msgspec
import pytest

from retinue.stores import ops
from retinue.stores.ops import Control, Edge, Lease, Ready, Settlement
from tests.stores.processes import running

AGENTS = "abcd"


class Side:
    """Makes up operations from a seed. Stores may differ in their tokens and order of claims."""

    def __init__(self, process, seed):
        self.process = process
        self.random = random.Random(seed)
        self.leases = [Lease("a", "a0", 0)]

    def operation(self, step):
        pick, data = self.random.choice, self.random.randbytes(self.random.randrange(3))

        def maybe(value, chance=0.3):
            return value if self.random.random() < chance else None

        agent, lease = pick(AGENTS), pick(self.leases[-5:])
        handle = f"{agent}{step // 8 + pick(range(4))}"
        control, edge = Control(pick([handle, "x", "y"]), data), Edge(pick("vw"), lease)
        some = [control] * pick([0, 0, 1])
        end = Settlement(pick(["done", "failed"]), data, maybe(data), maybe(data))
        queue = pick(["k", "k", "k@here"])
        post = ops.Post(
            agent, queue, handle, data, pick("fffffg"), True, maybe(edge, 0.5), maybe(control),
            pick([True, False]),
        )  # fmt: skip
        write = ops.Write(
            lease,
            maybe(data),
            maybe(data),
            [data] * pick(range(3)),
            maybe(data),
            asked=some,
            withdrawn=[pick("xyz")],
            absorbed=some * pick([0, 1]),
            settlement=maybe(end, 0.25),
            release=bool(maybe(True, 0.1)),
            queue=maybe(queue),
            position=maybe(pick(range(3))),
        )
        common = [post, write, ops.Claim(queue, len(AGENTS))]
        rare = [
            ops.Abort(pick(AGENTS), maybe(handle, 0.8), data),
            ops.Backlog([queue], agent),
            ops.Decide(control),
            ops.GiveUp(lease, data),
            ops.Pending(maybe([pick("xyz")])),
            ops.Read(handle, pick(range(3))),
            ops.ReadJournal(agent, pick(range(3))),
            ops.Renew(lease),
            ops.Running(agent),
            ops.Tell(agent, control),
            ops.Unwait(edge),
            ops.Wait(edge, handle),
        ]
        return maybe(ops.Delete(agent), 0.01) or pick(common * 4 + rare)

    async def step(self, step):
        batch = [self.operation(step) for _ in range(self.random.randrange(1, 6))]
        answers = await self.process.batch(*batch)
        for op, answer in zip(batch, answers, strict=True):
            if isinstance(op, ops.Claim):
                answer.sort(key=lambda claimed: claimed.lease.agent)
                self.leases += [claimed.lease for claimed in answer]
        notices = {notice for notice in self.process.notices if notice != Ready()}
        self.process.notices.clear()
        return self.comparable(msgspec.to_builtins(answers)), notices

    def comparable(self, value, name=None):
        if name in ("token", "generation"):
            return [lease.token for lease in self.leases].index(value)
        if isinstance(value, dict):
            return {name: self.comparable(item, name) for name, item in value.items()}
        return [self.comparable(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(8))
async def test_sqlite_and_valkey_agree(valkey_url, seed):
    async with running(None) as sqlite, running(f"{valkey_url}&lease=inf") as valkey:
        left, right = Side(sqlite, seed), Side(valkey, seed)
        for step in range(400):
            assert await left.step(step) == await right.step(step), step


async def test_valkey_keeps_nothing_of_deleted_agents(server, valkey_url):
    prefix = valkey_url.rpartition("=")[2]
    async with running(valkey_url) as process:
        side = Side(process, 0)
        for step in range(400):
            await side.step(step)
        await process.batch(*map(ops.Delete, AGENTS))
    batch = f"{prefix}:batch:{process.store.process}"
    assert sorted(server.command("KEYS", f"{prefix}:*").split()) == [batch, f"{prefix}:meta"]
    assert int(server.command("TTL", batch)) > 0


async def test_sqlite_scans_no_table_and_keeps_nothing_of_deleted_agents(sqlite_url, tmp_path):
    statements = set()
    async with running(sqlite_url) as process:
        process.store._db.execute("PRAGMA synchronous = OFF")
        process.store._db.set_trace_callback(statements.add)
        side = Side(process, 0)
        for step in range(400):
            await side.step(step)
        await process.batch(*map(ops.Delete, AGENTS))
    with closing(sqlite3.connect(tmp_path / "agents.db")) as db:
        queries = [sql for sql in statements if re.match("SELECT|UPDATE|DELETE|INSERT", sql)]
        plans = {row[3] for sql in queries for row in db.execute(f"EXPLAIN QUERY PLAN {sql}")}
        # One row, one row, and an index of just what `Pending` answers.
        harmless = {"SCAN tokens", "SCAN sqlite_sequence", "SCAN items USING INDEX items_approvals"}
        assert {plan for plan in plans if plan.startswith("SCAN")} - harmless == set()
        assert len(plans) > 10
        for table in ("agents", "handles", "journal", "events", "items"):
            assert db.execute(f"SELECT * FROM {table}").fetchall() == []
