"""Random operations get the same answers and notices from every store."""

import random
import re
import sqlite3
from contextlib import closing

import msgspec
import pytest

from retinue.stores import ops
from retinue.stores.ops import Control, Cursor, Edge, Lease, Ready, Restart, Settlement, Turn
from tests.stores.processes import DURABLE, running

AGENTS = ["k/a", "k/u%2Fb", "k/u%2Fc", "j/d"]
COPIES = ["k/u%2Fe", "j/f"]
EVERYONE = AGENTS + COPIES
ROLES = ["approval", "approval", "approval", "result", "action"]
TIMES = {"started_at", "ended_at", "sent_at", "expires_at", "due", "oldest"}


class Side:
    """Makes up operations from a seed, and makes their answers comparable.

    Stores differ in their times, tokens and generations, and in the order of the agents that one
    operation claims or changes. So what is compared is whether an agent's token, generation or
    `since` is one that it had before, and each page of agents is checked against the whole list.
    """

    def __init__(self, process, seed):
        self.process = process
        self.seed = seed
        self.random = random.Random(seed)
        self.leases = [Lease("k/a", "a0", 0)]
        self.seen = {}
        self.listings = []

    def pick(self, choices):
        return self.random.choice(choices)

    def maybe(self, value, chance=0.3):
        return value if self.random.random() < chance else None

    def data(self):
        return self.random.randbytes(self.random.randrange(3))

    def settlement(self):
        pick, maybe, data = self.pick, self.maybe, self.data
        turns = [
            Turn(pick("xy"), pick(["done", "failed"]), 0, data(), maybe(data()))
            for _ in range(pick(range(3)))
        ]
        return Settlement(
            pick(["done", "failed"]),
            data(),
            again=maybe(data(), 0.5),
            status=maybe(pick(["failed", "aborted"])),
            summary=maybe(data()),
            entry=maybe(data(), 0.7),
            context=maybe(data(), 0.2),
            link=maybe(data()),
            usage=maybe(data()),
            restart=maybe(Restart(turns, data()), 0.08),
            retry=maybe(data()),
        )

    def request(self, agent):
        """A timer is due at once or never, so no answer depends on how long a step takes."""
        pick, maybe = self.pick, self.maybe
        id, role = f"{agent[-1]}-{pick(['x', 'y', self.seed])}", pick(ROLES)
        filters = pick(["", "t"]), pick([None, "", "o"])
        return ops.Request(id, role, self.data(), pick([1, 2]), *filters, maybe(pick([0, 1e6])))

    def list_requests(self, agent):
        pick, maybe, like = self.pick, self.maybe, self.request(agent)
        after, ids = (like.asked_at, like.id), [self.request(agent).id for _ in range(3)]
        filters = after, ids, agent[0], agent, like.tool, like.owner
        return ops.ListRequests(pick(ROLES), pick([0, 1, 9, 9]), *(maybe(f, 0.2) for f in filters))

    def likely_to_act(self, step):
        """An operation that fits an agent as it was last listed, which few blind ones would."""
        pick, maybe, it = self.pick, self.maybe, self.pick(self.listings)
        held = [lease for lease in self.leases if lease.handle == it.running]
        if not held:
            handle = f"{it.agent[-1]}{step // 8 + 3}"
            return ops.Post(it.agent, it.agent[0], handle, b"", "f", follows=it.latest)
        asked = self.request(it.agent)
        if it.condition == "waiting" and maybe(True, 0.5):
            return ops.Answer(asked.role, Control(asked.id, self.data()))
        heard = ["x", "y", *(f"{it.agent[-1]}-{end}" for end in ("x", "y", self.seed))]
        awaited = [(each.running, 9) for each in self.listings if each.running and maybe(True)]
        park = ops.Park(heard, awaited, maybe(pick([0, 1e6])))
        return ops.Write(held[-1], asked=[asked] * pick([0, 1]), release=True, park=park)

    def operation(self, step):
        if self.listings and self.maybe(True, 0.15):
            return self.likely_to_act(step)
        pick, maybe, data = self.pick, self.maybe, self.data()
        agent, lease = pick(AGENTS * 3 + COPIES), pick(self.leases[-5:])
        handle = f"{agent[-1]}{step // 8 + pick(range(4))}"
        past = pick([handle, f"{pick([agent, *AGENTS])[-1]}{step // 8 - pick(range(3))}", "x"])
        control, edge = Control(pick([handle, "x", "y"]), data), Edge(pick("vw"), lease)
        some = [control] * pick([0, 0, 1])
        place = pick(["", "", "@here"])
        queue = agent[0] + place
        post = ops.Post(
            agent, queue, handle, data, pick("fffffg"), True, maybe(edge), maybe(control),
            pick([True, False]), not maybe(True, 0.15), maybe(past, 0.1),
            maybe(pick([0, 1e-6, 1e-6, 1e6]), 0.2), maybe(pick([1, 2**52]), 0.05),
        )  # fmt: skip
        asked = [self.request(lease.agent) for _ in range(pick([0, 1, 2]))]
        reply = Control(self.request(lease.agent).id, data)
        awaited = [(pick(self.leases[-5:]).handle, pick([1, 9])), (past, 0)][: pick([0, 1, 1, 2])]
        heard = [control.id, "x", "y", reply.id, *(each.id for each in asked)]
        park = ops.Park(heard, awaited, maybe(pick([0, 1e6])))
        # A copy lacks the closed ids, so only an id with this seed is answered early.
        early_for = maybe(lease.handle, 0.8 * reply.id.endswith(str(self.seed)))
        write = ops.Write(
            lease,
            maybe(data),
            maybe(data),
            [data] * pick(range(3)),
            maybe(data),
            asked=asked,
            withdrawn=[reply.id] * pick([0, 0, 1]),
            absorbed=pick([[], some, [reply]]),
            settlement=maybe(self.settlement(), 0.4),
            release=bool(maybe(True, 0.3)),
            queue=maybe(lease.agent[0] + place),
            position=maybe(pick(range(3)), 0.2),
            serial=maybe(pick(range(2)), 0.1),
            park=maybe(park, 0.8),
        )
        common = [post, write, write, ops.Claim(queue, len(EVERYONE))]
        rare = [
            ops.Abort(pick([agent, *AGENTS]), maybe(handle, 0.8), data),
            ops.Backlog([queue], agent),
            *(ops.Answer(pick(ROLES), reply, early_for) for _ in range(4)),
            *(ops.Deliver(each, control) for each in (agent, lease.agent)),
            *[ops.Fire()] * 2,
            ops.Export(agent),
            ops.Fork(agent, pick(COPIES), maybe(past, 0.6)),
            ops.GiveUp(lease, data),
            ops.Leased(),
            ops.Measure(),
            *(self.list_requests(lease.agent) for _ in range(2)),
            ops.ReadOpen([lease.handle, past, lease.handle]),
            ops.Read(past, pick(range(3))),
            ops.ReadHistory(agent, maybe(pick(range(-2, 12)))),
            ops.ReadTurns(agent, pick([1, 3, 99]), pick([None, past, pick(range(-2, 12))])),
            ops.Renew(lease),
            ops.Rewind(agent, past, data, pick([True, False])),
            ops.Running(agent),
            ops.Tell(agent, control),
            ops.Unwait(edge),
            ops.Wait(edge, handle),
        ]
        removal = maybe(ops.Delete(pick(COPIES * 3 + AGENTS)), 0.02) or maybe(ops.Forget(-1), 0.002)
        return removal or pick(common * 6 + rare)

    async def step(self, step):
        self.batch = batch = [self.operation(step) for _ in range(self.random.randrange(1, 6))]
        *answers, listings = await self.process.batch(*batch, ops.ListAgents(99))
        for op, answer in zip(batch, answers, strict=True):
            if isinstance(op, ops.Claim):
                answer.sort(key=lambda claimed: claimed.lease.agent)
                self.leases += [claimed.lease for claimed in answer]
            elif isinstance(op, ops.Forget):
                answer.sort()
        await self.check_a_page(listings)
        notices = {notice for notice in self.process.notices if notice != Ready()}
        self.process.notices.clear()
        listings.sort(key=lambda listing: listing.agent)
        self.listings = listings
        pairs = zip([*batch, None], msgspec.to_builtins([*answers, listings]), strict=True)
        return [
            self.comparable(answer, getattr(op, "agent", None)) for op, answer in pairs
        ], notices

    async def check_a_page(self, listings):
        pick, maybe = self.pick, self.maybe
        kind, condition = maybe(pick("jk")), maybe(pick(ops.Condition.__args__))
        prefix, is_rising = pick(["", "", "u", "u%2F", "u%2Fc"]), pick([True, False])
        assert listings == sorted(listings, key=lambda it: it.since, reverse=True)
        order, skipped = listings[::-1] if is_rising else listings, pick(range(3))
        cursors = [None, *(Cursor(it.since, it.agent) for it in order)]
        skipped = min(skipped, len(order))
        page = ops.ListAgents(2, kind, condition, prefix, cursors[skipped], is_rising)
        wanted = [
            it
            for it in order[skipped:]
            if kind in (None, it.agent[0])
            and condition in (None, it.condition)
            and it.agent[2:].startswith(prefix)
        ]
        assert await self.process.do(page) == wanted[:2]

    def comparable(self, value, agent, name=None):
        if name in TIMES:
            return value is not None and (name == "oldest" or value > 0)
        if name in ("token", "generation", "since"):
            seen = self.seen.setdefault((agent, name), {0: 0})
            return seen.setdefault(value, len(seen))
        if isinstance(value, float):  # It is the answer to a `Fire`.
            return value > 1000
        if isinstance(value, dict):
            agent = value.get("lease", value).get("agent", agent)
            return {name: self.comparable(item, agent, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.comparable(item, agent) for item in value]
        return value

    async def exports(self):
        return await self.process.batch(*map(ops.Export, EVERYONE))


def differences(left, right, path=()):
    if isinstance(left, dict) and isinstance(right, dict):
        parts = [(name, left[name], right[name]) for name in left]
    elif isinstance(left, list | tuple) and type(left) is type(right) and len(left) == len(right):
        parts = zip(range(len(left)), left, right, strict=True)
    else:
        return [] if left == right else [(path, left, right)]
    return [each for name, *pair in parts for each in differences(*pair, (*path, name))]


async def agree(left, right, steps):
    for step in steps:
        found = differences(await left.step(step), await right.step(step))
        assert not found, f"{found} in {left.batch}"
    ends = [
        side.comparable(msgspec.to_builtins(await side.exports()), None) for side in (left, right)
    ]
    assert differences(*ends) == []


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("url", [name for name in DURABLE if name != "sqlite"], indirect=True)
async def test_a_server_agrees_with_sqlite(url, seed, monkeypatch):
    monkeypatch.setattr(ops, "SIGNAL_CAPACITY", 2)
    async with running(None) as sqlite, running(f"{url}&lease=inf") as other:
        await agree(Side(sqlite, seed), Side(other, seed), range(300))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("is_source", [True, False], ids=["from", "to"])
@pytest.mark.parametrize("url", DURABLE, indirect=True)
async def test_a_copy_is_exported_unchanged_and_then_behaves_alike(url, is_source, seed):
    async with running(None) as memory, running(f"{url}&lease=inf") as other:
        source, target = (other, memory) if is_source else (memory, other)
        before = Side(source, seed)
        for step in range(80):
            await before.step(step)
        # Nor are parking and waits copied, so each turn is woken, claimed and given back.
        await source.batch(*(ops.Tell(agent, Control("wake", b"")) for agent in EVERYONE))
        claims = await source.batch(*(ops.Claim(q, 9) for q in ("j", "k", "j@here", "k@here")))
        leases = before.leases + [claimed.lease for each in claims for claimed in each]
        await source.batch(*(ops.GiveUp(lease, b"") for lease in leases))
        stored = await before.exports()
        assert all(await target.batch(*(ops.Import(each) for each in stored if each)))
        left, right = Side(source, seed + 1), Side(target, seed + 1)
        assert await right.exports() == stored
        # Watchers are not copied, so the target's process reads the handles, as a new one would.
        await target.batch(*(ops.Read(it.handle) for each in stored if each for it in each.handles))
        source.notices.clear()
        await agree(left, right, range(80, 140))


async def test_valkey_keeps_nothing_of_deleted_agents(server, valkey_url):
    prefix = valkey_url.rpartition("=")[2]
    async with running(valkey_url) as process:
        side = Side(process, 0)
        for step in range(300):
            await side.step(step)
        await process.batch(*map(ops.Delete, EVERYONE))
    batch = f"{prefix}:batch:{process.store.process}"
    assert sorted(server.command("KEYS", f"{prefix}:*").split()) == [batch, f"{prefix}:meta"]
    assert int(server.command("TTL", batch)) > 0


HARMLESS_SCANS = {
    "SCAN agents USING INDEX agents_leased",  # `Leased` stops at the first live lease.
    "SCAN kinds",
    "SCAN named",  # These are a few agents that were found by name.
    "SCAN nearest",  # These are a limited number of the latest.
}


async def test_sqlite_scans_no_table_and_keeps_nothing_of_deleted_agents(sqlite_url, tmp_path):
    statements = set()
    async with running(sqlite_url) as process:
        process.store._db.execute("PRAGMA synchronous = OFF")
        process.store._db.set_trace_callback(statements.add)
        side = Side(process, 0)
        for step in range(300):
            await side.step(step)
        await process.batch(*map(ops.Delete, EVERYONE))
    with closing(sqlite3.connect(tmp_path / "agents.db")) as db:
        queries = [sql for sql in statements if re.match("WITH|SELECT|UPDATE|DELETE|INSERT", sql)]
        plans = {row[3] for sql in queries for row in db.execute(f"EXPLAIN QUERY PLAN {sql}")}
        of_a_table = "SCAN (?!.*(CONSTANT ROW|VALUES CLAUSE)|json_each)"
        scans = {plan for plan in plans if re.match(of_a_table, plan)}
        assert scans - HARMLESS_SCANS == set()
        assert len(plans) > 10
        for table in ("agents", "handles", "journal", "events", "items", "turns", "requests"):
            assert db.execute(f"SELECT * FROM {table}").fetchall() == []
