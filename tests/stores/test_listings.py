"""What `ops.py` promises of the operations on all agents, on every store."""

import itertools
import time

import pytest
import trio
from msgspec.structs import replace

from retinue.stores.ops import (
    FORGET_AT_ONCE,
    Abort,
    Answer,
    Claim,
    Control,
    Cursor,
    Delete,
    Export,
    Forget,
    Fork,
    Import,
    ListAgents,
    Listing,
    Load,
    Measure,
    Read,
    Renew,
    Rewind,
    Settlement,
    StoredAgent,
    Tell,
    Write,
)
from tests.stores.processes import DONE, A, B, C, ask, post, running

X, Y = Control("x", b"x"), Control("y", b"y")


async def names(process, *arguments, **options):
    return [each.agent for each in await process.do(ListAgents(*arguments, **options))]


async def test_a_listing_follows_its_agent_and_since_moves_only_with_news(one):
    seen = [Listing(A, "idle", 0, 0, 0)]

    async def after(*ops):
        await one.batch(*ops)
        seen.append(await one.listing())
        assert seen[-1].since >= seen[-2].since
        return seen[-1].condition, seen[-1].since > seen[-2].since

    assert await after(post("1")) == ("queued", True)
    assert await after(post("2"), post("x"), post("hidden", is_listed=False)) == ("queued", False)
    assert replace(seen[-1], since=0) == Listing(A, "queued", 0, 3, 4, latest="x")
    lease = (await one.claim()).lease
    assert await after() == ("running", True)
    lease = (await one.resume(lease)).lease
    assert await after(Write(lease, b"e", absorbed=[X]), Renew(lease)) == ("running", False)
    assert await after(Abort(A, "hidden", b""), Tell(A, Control("z", b""))) == ("running", False)
    assert await after(Write(lease, asked=[ask("x"), ask("y")])) == ("waiting", True)
    assert await after(Answer("approval", X)) == ("waiting", False)
    assert await after(Write(lease, withdrawn=["y"])) == ("running", True)
    assert await after(Abort(A, "2", b"")) == ("running", True)
    assert replace(seen[-1], since=0) == Listing(A, "running", 0, 2, 0, None, "1", "2", "aborted")
    failure = Settlement("done", b"", status="failed", usage=b"u")
    assert await after(Write(lease, settlement=failure)) == ("failed", True)
    assert replace(seen[-1], since=0) == Listing(A, "failed", 0, 2, 0, b"u", None, "2", "failed")
    await one.turn("unlisted", is_listed=False)
    assert await after() == ("failed", True)
    await one.turn("3")
    await one.turn("4")
    assert await after() == ("idle", True)
    assert await after(Fork(A, B)) == ("idle", False)
    assert await after(Rewind(A, "4", b"")) == ("idle", True)
    assert replace(seen[-1], since=0) == Listing(A, "idle", 0, 3, 0, b"u", None, "3", "done")
    assert abs(seen[-1].since / 1e6 - time.time()) < 60


async def test_of_two_changes_in_one_batch_the_second_is_later(one):
    await one.batch(
        *(post(name, name) for name in (C, A, "kind/d", B)), Abort(A, None, b""), Delete("kind/d")
    )
    listings = await one.do(ListAgents(9))
    assert [each.agent for each in listings] == [A, B, C]
    assert len({each.since for each in listings}) == 3


@pytest.mark.parametrize("is_rising", [False, True])
async def test_every_mix_of_filters_is_read_in_pages_even_through_equal_times(one, is_rising):
    ids = ["ann%2F1", "ann%2F2", "ann%2Fx%2F1", "anna%2F1", "Ann", "a_n", "an", "x", "%2F", ""]
    agents = [
        StoredAgent(f"{kind}/{id}", 1_800_000_000_000_001 + n % 3, 0, ended=ended)
        for n, (kind, id) in enumerate(itertools.product(["k", "k-2", "K"], ids))
        for ended in ["failed" if n % 4 == 0 else None]
    ]
    await one.batch(*map(Import, agents))
    agents.sort(key=lambda it: (it.since, it.agent), reverse=not is_rising)
    prefixes = ["", "a", "a_", "ann%2F", "ann%2Fx", "ann%", "%2F", "x", "z"]
    for kind, condition, prefix in itertools.product([None, "k"], [None, "failed"], prefixes):
        found, cursor = [], None
        while page := await one.do(ListAgents(4, kind, condition, prefix, cursor, is_rising)):
            assert len(page) <= 4
            found += [each.agent for each in page]
            cursor = Cursor(page[-1].since, page[-1].agent)
        assert found == [
            it.agent
            for it in agents
            if kind in (None, it.agent.partition("/")[0])
            and condition in (None, it.ended)
            and it.agent.partition("/")[2].startswith(prefix)
        ], (kind, condition, prefix)
    assert await one.batch(ListAgents(0), ListAgents(9, "none")) == [[], []]
    middle = Cursor(1_800_000_000_000_002)
    beyond = await names(one, 99, cursor=middle, is_rising=is_rising)
    assert beyond == [it.agent for it in agents if (it.since >= middle.since) == is_rising]


async def test_a_rare_prefix_is_found_behind_many_other_agents(one):
    old = [StoredAgent(f"k/old{n}", n, 0, ended="failed" if n == 2 else None) for n in range(1, 5)]
    await one.batch(*map(Import, old + [StoredAgent(f"k/{n}", n, 0) for n in range(9, 300)]))
    assert await names(one, 2, prefix="old") == ["k/old4", "k/old3"]
    assert await names(one, 2, "k", "idle", "old", Cursor(400)) == ["k/old4", "k/old3"]
    assert await names(one, 2, "k", "idle", "old", Cursor(3, "k/old3")) == ["k/old1"]


async def test_the_load_is_measured_by_kind(one):
    assert await one.do(Measure()) == []
    await one.turn("1", "idle/1")
    await one.turn("2", "b/1", status="failed")
    await one.turn("3", "b/1", state="failed", status="aborted")
    await one.turn("4", "b/2", state="failed")
    await one.turn("no turn", "b/2", state="failed", is_listed=False)
    await one.start("5", "a/1")
    await one.do(Write(await one.start("6", "a/2"), asked=[ask("x")]))
    await one.do(post("7", "a/1"))
    await trio.sleep(0.1)
    started = time.time()
    await one.batch(post("8", "a/1"), post("9", "a/3", is_listed=False))
    a, b = await one.do(Measure())
    assert (replace(a, oldest=0), b) == (Load("a", 3, 1, 1), Load("b", failed=2))
    assert 0.099 < a.oldest < 60
    _, (a, _) = await one.batch(Abort("a/1", "7", b""), Measure())
    assert (a.queued, a.oldest < time.time() - started + 0.01) == (2, True)


@pytest.mark.parametrize(
    "removal", [Delete(A), Rewind(A, "h", b""), post("h", repeats=True)], ids=type
)
async def test_a_failure_that_is_removed_or_repeated_is_not_counted(one, removal):
    await one.turn("h", state="failed", again=b"")
    before, _, after = await one.batch(Measure(), removal, Measure())
    assert (before, sum(load.failed for load in after)) == ([Load("kind", failed=1)], 0)


async def test_a_failure_that_has_expired_is_not_counted(url):
    async with running(url, retention=0.01) as one:
        await one.turn("h", state="failed")
        await trio.sleep(0.03)
        assert (await one.do(Measure()), (await one.listing()).condition) == ([], "failed")


async def test_only_agents_that_have_long_been_idle_or_failed_are_forgotten(one):
    await one.turn("1", "k/idle")
    await one.turn("2", "other/failed", state="failed")
    await one.start("3", "k/running")
    await one.do(Write(await one.start("4", "k/waiting"), asked=[ask("x")]))
    await one.batch(post("5", "k/queued"), Import(StoredAgent("k/ancient", 1, 0)))
    assert await one.batch(Forget(float("inf")), Forget(3600)) == [[], ["k/ancient"]]
    await trio.sleep(0.02)
    assert sorted(await one.do(Forget(0.01))) == ["k/idle", "other/failed"]
    assert await one.batch(Export("k/idle"), Read("1"), Read("2")) == [None] * 3
    assert await names(one, 9) == ["k/queued", "k/waiting", "k/running"]
    assert await one.do(Write((await one.do(Claim("kind", 1)))[0].lease, settlement=DONE))


async def test_agents_are_forgotten_a_few_at_a_time(one):
    ends = itertools.islice(itertools.cycle(["done", "failed"]), FORGET_AT_ONCE + 5)
    await one.batch(*(Import(StoredAgent(f"k/{n}", n, 0, ended=e)) for n, e in enumerate(ends)))
    assert [len(each) for each in await one.batch(*[Forget(1)] * 3)] == [FORGET_AT_ONCE, 5, 0]
