"""What `ops.py` promises of delayed sends, and of sends that follow a failure, on every store."""

import time

import pytest
import trio
from msgspec.structs import replace

from retinue.stores import ops
from retinue.stores.ops import (
    Abort,
    Changed,
    Claim,
    Control,
    Delete,
    Edge,
    Export,
    Fire,
    Forget,
    Fork,
    ListAgents,
    Measure,
    Park,
    Posted,
    Read,
    Ready,
    Restart,
    Rewind,
    Status,
    Write,
)
from tests.stores.processes import DONE, A, B, durable, post, race, running

SOON, LATER = 0.01, 600
NEW, MOVED = Posted("new"), Posted("moved")


def in_seconds(seconds):
    return round((time.time() + seconds) * 1e6)


async def test_a_delayed_send_is_in_no_inbox_transcript_or_count(one):
    assert await one.batch(post("d", delay=LATER), post("e", at=in_seconds(2 * LATER))) == [NEW] * 2
    left, *answers = await one.batch(Fire(), Read("d"), Claim("kind", 9), Measure())
    assert (LATER - 60 < left <= LATER, answers) == (True, [Status(A, "queued", []), [], []])
    listing = await one.listing()
    assert (listing.condition, listing.turns, listing.queued, listing.latest) == (
        "idle",
        0,
        0,
        None,
    )
    assert (await one.turn("h")).number == 1
    assert await one.transcript() == ["h"]
    assert await one.do(Rewind(A, "d", b"")) is None


@pytest.mark.parametrize("when", [{"delay": 0}, {"delay": -1}, {"at": 1}, {"at": -1}], ids=str)
async def test_a_send_whose_time_has_come_is_not_delayed(one, when):
    await one.do(post("h", **when))
    assert (await one.claim()).number == 1


@pytest.mark.parametrize("when", [{"delay": float("inf")}, {"at": 2**62}], ids=str)
async def test_no_send_is_delayed_by_more_than_a_century(one, when):
    await one.do(post("h", **when))
    assert abs(await one.do(Fire()) - 100 * 365 * 86400) < 60


async def test_a_send_that_is_due_joins_the_queue_of_its_kind_and_keeps_its_watchers(one, two):
    await one.do(ops.Post(A, "kind@here", "d", b"p", "f", delay=SOON))
    await trio.sleep(2 * SOON)
    assert await two.batch(Claim("kind", 1), Fire()) == [[], None]
    for process in {one, two}:
        await process.hears(Ready())
    claimed = await two.claim()
    assert (claimed.payload, claimed.number, (await one.listing()).latest) == (b"p", 1, "d")
    await two.do(Write(claimed.lease, settlement=DONE))
    await one.hears(Changed("d", "done", 0, None, DONE.outcome))


@pytest.mark.parametrize("mover", [Fire(), post("last", delay=LATER)], ids=["fire", "post"])
async def test_sends_join_by_their_times_and_then_as_they_were_sent(one, mover):
    at = in_seconds(0.3)
    sends = [post("4", at=at + 1), *(post(name, at=at) for name in "312")]
    await one.batch(*sends, post("unlisted", at=at, is_listed=False))
    late = await one.transcript()  # On a slow machine, they were due when they came.
    await trio.sleep(max(0, at / 1e6 - time.time()) + SOON)
    await one.do(mover)
    assert await one.transcript() == (late or ["3", "1", "2", "4"])
    assert (await one.listing()).queued == 5


async def test_a_later_send_never_overtakes_one_that_is_due(one):
    await one.do(post("d", delay=SOON))
    await trio.sleep(2 * SOON)
    assert await one.batch(post("h"), Fire()) == [NEW, None]
    assert await one.transcript() == ["d", "h"]


@durable
async def test_a_send_joins_once_however_many_processes_fire(one, two):
    for n in range(10):
        await one.do(post(f"d{n}", delay=0.001))
        await trio.sleep(0.002)
        await race((one, Fire()), (two, Fire() if n % 2 else post(f"h{n}", is_listed=False)))
    assert await one.transcript() == [f"d{n}" for n in range(10)]
    assert (await one.listing()).queued == 15


async def test_a_send_that_comes_due_leaves_a_parked_turn_parked(one):
    await one.batch(Write(await one.start(), release=True, park=Park()), post("d", delay=SOON))
    await trio.sleep(2 * SOON)
    assert await one.batch(Fire(), Claim("kind", 1)) == [None, []]
    assert await one.transcript() == ["h", "d"]


async def test_a_key_holds_while_its_send_is_delayed_and_keeps_its_time(one):
    sends = post("d", delay=LATER), post("d"), post("d", fingerprint="other")
    assert await one.batch(*sends, Claim("kind", 1)) == [
        NEW,
        Posted("known"),
        Posted("conflict"),
        [],
    ]


async def test_a_send_that_may_run_again_can_do_so_later(one):
    await one.turn("h", state="failed", again=b"try", retry=b"r")
    posted, status = await one.batch(post("h", repeats=True, delay=SOON), Read("h"))
    assert (posted, status) == (Posted("again"), Status(A, "queued", []))
    listing = await one.listing()
    assert (await one.transcript(), listing.turns, listing.latest) == ([], 0, None)
    await trio.sleep(2 * SOON)
    await one.do(Fire())
    claimed = await one.claim()
    assert (claimed.number, claimed.again) == (2, b"try")


async def test_the_capacity_applies_to_the_inbox_and_to_delayed_sends_apart(url, monkeypatch):
    monkeypatch.setattr(ops, "INBOX_CAPACITY", 2)
    async with running(url) as one:
        await one.do(Write(await one.start(), release=True, park=Park()))
        sends = [post(name, delay=LATER) for name in "123"] + [post(name) for name in "456"]
        answers = await one.batch(*sends, post("7", delay=SOON, bounded=False))
        assert [it.status for it in answers] == [*["new", "new", "full"] * 2, "new"]
        await trio.sleep(2 * SOON)
        await one.do(Fire())  # A send that was accepted joins even a full inbox.
        assert await one.transcript() == ["h", "4", "5", "7"]


async def test_an_abort_can_spare_the_delayed_sends(one):
    await one.start()
    await one.batch(post("d", delay=LATER), post("z"))
    aborts = Abort(A, None, b"", spares_delayed=True), Abort(A, None, b"")
    assert await one.batch(*aborts) == [["h", "z"], ["d"]]


async def test_an_abort_ends_delayed_sends_last_and_leaves_no_turn_of_them(one):
    await one.start()
    await one.batch(*(post(name, delay=LATER) for name in "cbBa"), post("z"))
    aborts = Abort(A, "b", b"one"), Abort(A, None, b"all"), Abort(A, None, b"")
    assert await one.batch(*aborts, Fire()) == [["b"], ["h", "z", "B", "a", "c"], [], None]
    await one.hears(Changed("b", "aborted", 0, None, b"one"))
    assert await one.batch(Read("a"), post("a")) == [
        Status(A, "aborted", [], b"all"),
        Posted("known"),
    ]
    assert await one.transcript() == ["h", "z"]


async def test_a_delayed_send_is_not_absorbed_and_is_aborted_with_its_owner(one):
    lease = await one.start()
    await one.batch(post("x", delay=LATER), post("child", B, waiter=Edge("w", lease), delay=LATER))
    await one.do(Write(lease, absorbed=[Control("x", b"taken")], settlement=DONE))
    assert [it.state for it in await one.batch(Read("x"), Read("child"))] == ["queued", "aborted"]


async def test_delete_aborts_and_removes_delayed_sends(one):
    await one.batch(post("d", delay=LATER), Delete(A))
    await one.hears(Changed("d", "aborted", 0, None, b""))
    assert await one.batch(Read("d"), Fire(), Export(A)) == [None] * 3


async def test_a_rewind_a_restart_and_a_fork_leave_a_delayed_send_alone(one):
    await one.do(post("d", delay=LATER))
    before = (await one.do(Export(A))).handles
    await one.turn("1")
    await one.turn("2", restart=Restart([], b"gone"))
    *_, stored, copy = await one.batch(Fork(A, B), Rewind(A, "2", b""), Export(A), Export(B))
    assert (stored.handles[:1], copy.handles) == (before, [])
    assert await one.do(Forget(-1)) == [B]


@pytest.mark.parametrize("condition", ["idle", "failed"])
async def test_an_agent_with_a_delayed_send_is_listed_as_ever_but_not_forgotten(one, condition):
    for agent in (A, B):
        await one.turn(agent, agent, "failed" if condition == "failed" else "done")
    lists = [ListAgents(9, None, c, prefix) for c in (None, condition) for prefix in ("", "a")]
    before = await one.batch(*lists)
    await one.do(post("d", delay=LATER))
    assert await one.batch(*lists, Forget(-1)) == [*before, [B]]
    assert await one.batch(Abort(A, "d", b""), Forget(-1)) == [["d"], [A]]


async def test_a_settled_handle_has_its_retry_until_a_restart(one):
    await one.turn("h", state="failed", retry=b"\xffr")
    status = Status(A, "failed", [], b"outcome", b"\xffr")
    assert await one.batch(Read("h"), Read("h", ops.PAST_EVERY_EVENT)) == [status] * 2
    await one.turn("reset", restart=Restart([], b"gone"))
    assert await one.do(Read("h")) == replace(status, outcome=b"gone", retry=None)


async def test_a_send_follows_only_the_latest_turn_of_an_agent_at_rest(one):
    retry = post("r", follows="2")
    assert await one.batch(retry, Export(A)) == [MOVED, None]
    await one.turn("1")
    assert await one.batch(retry, post("2"), retry) == [MOVED, NEW, MOVED]
    lease = (await one.claim()).lease
    assert await one.batch(retry, Write(lease, settlement=DONE)) == [MOVED, True]
    assert await one.batch(post("u", is_listed=False), retry) == [NEW, MOVED]
    await one.batch(Abort(A, "u", b""), post("d", delay=LATER))
    assert await one.batch(post("r", follows="1"), retry, retry) == [MOVED, NEW, MOVED]


async def test_a_handle_that_has_been_followed_cannot_run_again(one):
    await one.turn("h", state="failed", again=b"try")
    assert await one.batch(post("r", follows="h"), post("h", repeats=True)) == [
        NEW,
        Posted("known"),
    ]


async def test_a_send_that_is_due_has_moved_its_agent_on(one):
    await one.turn("h")
    await one.do(post("d", delay=SOON))
    await trio.sleep(2 * SOON)
    assert await one.do(post("r", follows="h")) == MOVED


@durable
async def test_of_two_sends_that_follow_one_turn_only_one_is_taken(one, two):
    for n in range(10):
        await one.turn(last := f"h{n}", agent := f"kind/{n}")
        sends = [(it, post(f"{id(it)}{n}", agent, follows=last)) for it in (one, two)]
        assert sorted(it.status for it in await race(*sends)) == ["moved", "new"]
        await one.do(Delete(agent))
