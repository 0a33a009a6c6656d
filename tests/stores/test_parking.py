"""What `ops.py` promises of parked turns, on every store."""

import pytest
import trio

from retinue.stores.ops import (
    Abort,
    Answer,
    Backlog,
    Claim,
    Control,
    Delete,
    Edge,
    Fire,
    Forget,
    Leased,
    Load,
    Measure,
    Park,
    Posted,
    ReadTurns,
    Ready,
    Renew,
    Rewind,
    Tell,
    Wait,
    Write,
)
from tests.stores.processes import DONE, A, B, C, ask, durable, post, race

X = Control("x", b"x")


def park(lease, *, queue=None, **fields):
    return Write(lease, release=True, queue=queue, park=Park(**fields))


async def claimable(process, queue="kind"):
    return sorted(it.lease.handle for it in await process.do(Claim(queue, 9)))


async def test_a_parked_turn_waits_with_no_lease_and_in_no_queue_whatever_is_sent(one):
    lease = await one.start()
    await one.batch(park(lease), post("next"), post("gone"), Abort(A, "gone", b""))
    assert await one.batch(
        Leased(), Renew(lease), Claim("kind", 9), Backlog(["kind"], B), Fire(), Forget(-1)
    ) == [False, None, [], False, None, []]
    listing, (load,) = await one.listing(), await one.do(Measure())
    assert (listing.condition, listing.running, listing.queued) == ("waiting", "h", 1)
    assert load == Load("kind", waiting=1)
    assert (await one.do(ReadTurns(A, 9))).is_waiting


async def test_sends_behind_a_turn_are_load_only_while_it_does_not_wait(one):
    lease = await one.start()
    await one.batch(post("before"), park(lease), post("after"))
    assert await one.do(Measure()) == [Load("kind", waiting=1)]
    _, (load,) = await one.batch(Abort(A, "h", b""), Measure())
    assert load == Load("kind", queued=2, running=1, oldest=load.oldest) and 0 < load.oldest < 60


async def test_a_write_that_keeps_its_lease_or_settles_parks_nothing(one):
    lease = await one.start()
    assert await one.batch(Write(lease, park=Park(seconds=9)), Renew(lease)) == [True, []]
    await one.batch(post("next"), Write(lease, settlement=DONE, release=True, park=Park(seconds=9)))
    assert (await one.do(Fire()), await claimable(one)) == (None, ["next"])


WAKERS = {
    "steer": lambda other: Tell(A, X),
    "send with a control": lambda other: post("next", control=X),
    "answer": lambda other: Answer("approval", X),
    "early answer": lambda other: Answer("result", Control("y", b"y"), "h"),
    "abort": lambda other: Abort(A, "h", b""),
    "rewind": lambda other: Rewind(A, "h", b""),
    "live data": lambda other: Write(other, events=[b"e"], live=b"", serial=0),
    "settlement": lambda other: Write(other, settlement=DONE),
    "delete": lambda other: Delete(other.agent),
}


@pytest.mark.parametrize("is_early", [False, True], ids=["parked", "parking"])
async def test_news_wakes_a_turn_whether_it_comes_before_or_after(one, two, is_early):
    for name, waker in WAKERS.items():
        lease, other = await one.start(), await two.start("i", B)
        parking = park(lease, awaited=[("i", 0)], seconds=600)
        await one.do(Write(lease, asked=[ask("x")]))
        if not is_early:
            await one.do(parking)
            assert await claimable(one) == []
        one.notices.clear()
        await two.do(waker(other))
        if is_early:
            await one.do(parking)
        await one.hears(Ready())
        (claimed,) = await two.do(Claim("kind", 9))
        assert (claimed.lease.handle, claimed.crashed, await one.do(Fire())) == (
            "h",
            False,
            None,
        ), name
        await one.batch(Delete(A), Delete(B))


@durable
async def test_no_wake_up_is_lost_that_races_with_the_parking(one, two):
    for name, waker in [*WAKERS.items()] * 3:
        lease, other = await one.start(), await two.start("i", B)
        await one.do(Write(lease, asked=[ask("x")]))
        await race((one, park(lease, awaited=[("i", 0)])), (two, waker(other)))
        assert await claimable(one) == ["h"], name
        await one.batch(Delete(A), Delete(B))


async def test_what_a_turn_has_heard_and_seen_is_no_news(one):
    lease, other = await one.start(), await one.start("i", B)
    await one.batch(Tell(A, X), Write(other, events=[b"e"]), post("j", B), post("k", B, delay=600))
    await one.do(park(lease, heard=["x"], awaited=[("i", 1), ("j", 0), ("k", 0)]))
    await one.do(Write(other, entry=b"e", serial=1))
    assert await claimable(one) == []
    await one.do(Abort(B, "k", b""))
    assert await claimable(one) == ["h"]


@pytest.mark.parametrize("timer", ["seconds", "deadline"])
async def test_a_timer_wakes_a_turn_when_it_is_fired(one, timer):
    lease = await one.start()
    await one.do(Write(lease, asked=[ask("x", timeout=0.01 if timer == "deadline" else None)]))
    await one.do(park(lease, seconds=0.01 if timer == "seconds" else 600))
    await trio.sleep(0.02)
    assert await one.batch(Claim("kind", 1), Fire()) == [[], None]
    assert await claimable(one) == ["h"]


async def test_the_seconds_of_an_earlier_parking_wake_nothing(one):
    await one.batch(park(await one.start(), seconds=0), Tell(A, X))
    await one.do(park((await one.claim()).lease, heard=["x"], seconds=600))
    assert 500 < await one.do(Fire()) <= 600
    assert await claimable(one) == []


async def test_what_an_earlier_turn_awaited_does_not_wake_the_next(one):
    lease, other = await one.start(), await one.start("i", B)
    await one.batch(park(lease, awaited=[("i", 0)]), Delete(A))
    await one.batch(park(await one.start("next")), Write(other, settlement=DONE))
    assert await claimable(one) == []


async def test_all_that_await_a_handle_are_woken_and_each_once(one):
    a, b, c = [await one.start(name, name) for name in (A, B, C)]
    await one.batch(park(a, awaited=[(C, 0), (C, 0)]), park(b, awaited=[(C, 0)]), Tell(A, X))
    assert (await one.listing()).condition == "running"
    await one.batch(Write(c, live=b""), Write(c, settlement=DONE))
    assert await claimable(one) == [A, B]


@pytest.mark.parametrize(
    ("news", "queue"),
    [([], "kind@here"), ([post("next")], "kind"), ([Abort(A, "h", b"")], "kind")],
    ids=["none", "send", "abort"],
)
async def test_a_turn_wakes_in_the_queue_of_its_place_unless_there_was_news(one, news, queue):
    await one.batch(park(await one.start(), queue="kind@here"), *news, Tell(A, X))
    assert await claimable(one, queue) == ["h"]


@pytest.mark.parametrize("removal", [Delete(A), Rewind(A, "h", b"", True)], ids=type)
async def test_a_parked_turn_that_is_removed_leaves_no_timer_and_frees_its_agent(one, removal):
    await one.batch(park(await one.start(), seconds=600), removal)
    assert await one.batch(Fire(), Measure(), post("next")) == [None, [], Posted("new")]
    assert await claimable(one) == ["next"]


async def test_a_parked_child_is_woken_by_the_end_of_the_turn_that_owns_it(one):
    lease = await one.start()
    await one.do(post("child", B, waiter=Edge("w", lease)))
    await one.batch(park((await one.claim()).lease), Write(lease, settlement=DONE))
    assert (await one.claim()).controls == [Control(Abort.ABORT, b"")]


@pytest.mark.parametrize("has_news", [False, True])
async def test_a_cycle_through_parked_turns_is_found_until_one_is_claimed(one, has_news):
    a, b, c = [Edge("w", await one.start(name, name)) for name in (A, B, C)]
    await one.batch(Wait(a, B), Wait(b, C), *[Tell(A, X)] * has_news)
    await one.batch(park(a.lease, awaited=[(B, 0)]), park(b.lease, awaited=[(C, 0)]))
    assert await one.batch(post("ca", A, waiter=c), Tell(A, X), Wait(c, A)) == [
        Posted("deadlock", [C, A, B]),
        A,
        [C, A, B],
    ]
    assert (await claimable(one), await one.do(Wait(c, A))) == ([A], [])
