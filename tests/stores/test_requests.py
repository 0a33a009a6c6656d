"""What `ops.py` promises of requests, their answers and their deadlines, on every store."""

import itertools
import random
import time

import pytest
import trio
from msgspec.structs import replace

from retinue.stores import ops
from retinue.stores.ops import (
    Abort,
    Answer,
    Control,
    Delete,
    Fire,
    ListRequests,
    OpenTurn,
    Park,
    ReadOpen,
    Renew,
    Rewind,
    Tell,
    Told,
    Write,
)
from tests.stores.processes import APPROVALS, DONE, A, B, C, ask, durable, post, race, running

YES, NO, LATE = Control("x", b"yes"), Control("x", b"no"), Control("x", b"")
ABORTED = Control(Abort.ABORT, b"")


async def test_a_request_is_answered_once_and_only_in_its_role(one, two):
    a, b = await one.start(), await one.start("i", B)
    await one.batch(Write(a, asked=[ask("x"), ask("w")]), Write(b, asked=[ask("y", "result")]))
    answers = Answer("result", NO, "h"), Answer("approval", YES), Answer("approval", NO, "h")
    assert await two.batch(*answers, APPROVALS) == [False, True, False, [ask("w")]]
    await one.hears(Told(A))
    assert await one.batch(Renew(a), Renew(b)) == [[YES], []]


async def test_asking_again_changes_neither_an_open_request_nor_an_answered_one(one):
    lease = await one.start()
    again = Write(lease, asked=[ask("x", asked_at=2, timeout=0)])
    *_, listed, timer = await one.batch(Write(lease, asked=[ask("x")]), again, APPROVALS, Fire())
    assert (listed, timer) == ([ask("x")], None)
    assert await one.batch(Answer("approval", YES), again, APPROVALS, Fire()) == [
        True,
        True,
        [],
        None,
    ]
    assert (await one.listing()).condition == "running"


async def test_a_request_whose_answer_is_absorbed_can_be_asked_again_in_the_same_write(one):
    lease = await one.start()
    await one.batch(Write(lease, asked=[ask("x")]), Answer("approval", NO))
    await one.do(Write(lease, absorbed=[LATE], asked=[ask("x")]))
    assert await one.batch(Answer("approval", YES), Renew(lease)) == [True, [YES]]


async def test_a_control_that_is_absorbed_without_data_leaves_its_handle_queued(one):
    lease = await one.start()
    await one.batch(post("x", control=YES), Write(lease, absorbed=[LATE]))
    assert (await one.do(Renew(lease)), await one.transcript()) == ([], ["h", "x"])


async def test_a_turn_withdraws_only_its_own_requests_even_as_it_asks(one):
    a, b = await one.start(), await one.start("i", B)
    await one.batch(
        Write(a, asked=[ask("x"), ask("y")], withdrawn=["y"]), Write(b, withdrawn=["x"])
    )
    assert await one.request_ids() == ["x"]


@pytest.mark.parametrize("first", ["withdrawal", "abort", "settlement", "rewind", "delete"])
async def test_a_request_that_has_gone_takes_no_answer_and_has_no_deadline(one, first):
    lease = await one.start()
    ending, controls = {
        "withdrawal": (Write(lease, withdrawn=["x"]), []),
        "abort": (Abort(A, "h", b""), [ABORTED]),
        "settlement": (Write(lease, settlement=DONE), None),
        "rewind": (Rewind(A, "h", b"", True), None),
        "delete": (Delete(A), None),
    }[first]
    await one.batch(Write(lease, asked=[ask("x", timeout=600)]), ending)
    after = await one.batch(Answer("approval", YES, "h"), APPROVALS, Fire(), Renew(lease))
    assert after == [False, [], None, controls]


async def test_an_answer_outlasts_a_later_withdrawal_or_abort(one):
    lease = await one.start()
    await one.batch(Write(lease, asked=[ask("x", timeout=600)]), Answer("approval", YES))
    *_, timer, controls = await one.batch(
        Write(lease, withdrawn=["x"]), Abort(A, "h", b""), Fire(), Renew(lease)
    )
    assert (timer, controls) == (None, [YES, ABORTED])


@pytest.mark.parametrize("closer", [Fire(), Answer("approval", YES)], ids=["fired", "answered"])
async def test_a_request_that_is_due_is_closed_by_its_deadline(one, two, closer):
    lease = await one.start()
    await one.do(Write(lease, asked=[ask("x", timeout=0.01)]))
    await trio.sleep(0.02)
    lists = APPROVALS, replace(APPROVALS, ids=["x"]), replace(APPROVALS, agent=A)
    assert await two.batch(*lists) == [[], [], []]
    assert not await two.do(closer)
    await one.hears(Told(A))
    assert await two.batch(Answer("approval", YES, "h"), Renew(lease)) == [False, [LATE]]
    assert (await one.listing()).condition == "running"


@pytest.mark.parametrize("timeout", [600, float("inf")])
async def test_a_deadline_is_listed_and_never_fires_early(one, timeout):
    lease, seconds = await one.start(), min(timeout, 100 * 365 * 86400)
    _, left, (listed,) = await one.batch(
        Write(lease, asked=[ask("x", timeout=timeout)]), Fire(), APPROVALS
    )
    assert seconds - 60 < left <= seconds
    assert listed == ask("x", due=listed.due)
    assert abs(listed.due / 1e6 - time.time() - seconds) < 60


async def test_timers_fire_a_few_at_a_time_the_earliest_first_and_then_by_name(url, monkeypatch):
    monkeypatch.setattr(ops, "FIRE_AT_ONCE", 2)
    async with running(url) as one:
        lease = await one.start()
        asked = [ask("a", timeout=0.002), *(ask(id, timeout=0.001) for id in "dBc")]
        await one.do(Write(lease, asked=[*asked, ask("later", timeout=600)]))
        await trio.sleep(0.01)
        first, some, second, every = await one.batch(Fire(), Renew(lease), Fire(), Renew(lease))
        assert (first, [it.id for it in some], [it.id for it in every]) == (0, [*"Bc"], [*"Bcda"])
        assert 500 < second < 600


async def test_an_early_answer_is_kept_for_a_running_turn_and_the_first_one_wins(one, two):
    early = Answer("result", YES, "h")
    assert (await two.batch(early, post("h"), early))[::2] == [False, False]
    lease = (await one.claim()).lease
    answers = Answer("result", NO), early, Answer("result", NO, "h")
    assert await two.batch(*answers) == [False, True, False]
    await one.hears(Told(A))
    await one.do(Write(lease, asked=[ask("x", "result")]))
    assert (await one.request_ids("result"), await one.do(Renew(lease))) == ([], [YES])


@pytest.mark.parametrize("closer", ["answer", "early answer", "deadline", "withdrawal"])
async def test_an_id_stays_closed_until_its_turn_settles(one, closer):
    lease, early = await one.start(), Answer("approval", YES, "h")
    await one.batch(
        *{
            "answer": [Write(lease, asked=[ask("x")]), Answer("approval", NO)],
            "early answer": [early],
            "deadline": [Write(lease, asked=[ask("x", timeout=0)]), Fire()],
            "withdrawal": [Write(lease, withdrawn=["x"])],
        }[closer],
        Write(lease, absorbed=[LATE]),
    )
    lease = (await one.resume(lease)).lease
    assert await one.batch(early, Renew(lease)) == [False, []]
    await one.batch(Write(lease, settlement=replace(DONE, again=b"")), post("h", repeats=True))
    await one.claim()
    assert await one.do(early)


async def test_an_early_answer_loses_to_a_control_that_has_its_id(one):
    """A turn that was imported has its controls, but not its closed ids."""
    lease = await one.start()
    *_, given, controls = await one.batch(Tell(A, YES), Answer("result", NO, "h"), Renew(lease))
    assert (given, controls) == (False, [YES])


async def test_every_mix_of_filters_is_read_in_pages_even_through_equal_times(one):
    chance, asked = random.Random(0), {}
    tools, owners = ["", "t", "t&owner=o"], [None, "", "o", "é" * 3000]
    for agent in (A, B, "k/c"):
        some = [
            ask(
                f"{chance.choice('aBé')}{agent}{n}", chance.choice(["approval", "result"]),
                1_800_000_000_000_001 + n % 3, tool=chance.choice(tools),
                owner=chance.choice(owners),
            )
            for n in range(16)
        ]  # fmt: skip
        await one.do(Write(await one.start(agent, agent), asked=some))
        asked |= dict.fromkeys(some, agent)
    ids = [it.id for it in chance.sample(list(asked), 30)] * 2 + ["absent"]
    mixes = [None, ids], [None, "kind"], [None, B], [None, *tools], owners
    for filters in itertools.product(*mixes):
        found, after = [], None
        while page := await one.do(ListRequests("result", 4, after, *filters)):
            assert len(page) <= 4
            found, after = found + page, (page[-1].asked_at, page[-1].id)
        wanted = [
            it
            for it, agent in asked.items()
            if it.role == "result" and it.id in (filters[0] or [it.id])
            if all(
                given in (None, has)
                for given, has in zip(
                    filters[1:], (agent.split("/")[0], agent, it.tool, it.owner), strict=True
                )
            )
        ]
        assert found == sorted(wanted, key=lambda it: (it.asked_at, it.id)), filters
    nothing = ListRequests("result", 0), replace(APPROVALS, ids=[]), replace(APPROVALS, agent=C)
    assert await one.batch(*nothing, replace(APPROVALS, after=(2**62, ""))) == [[]] * 4
    assert await one.request_ids(after=(-1, "z")) == await one.request_ids()


async def test_a_page_goes_on_past_requests_that_are_due(one):
    due = [ask(str(n), timeout=0) for n in range(300)]
    await one.do(Write(await one.start(), asked=[*due, ask("x"), ask("y"), ask("z")]))
    assert await one.request_ids(count=2) == ["x", "y"]


async def test_open_turns_are_read_in_the_order_given(one):
    await one.turn("settled")
    a, b = await one.start(), await one.start("i", B)
    await one.batch(Write(a, b"e", b"n"), Write(b, note=b"m", release=True, park=Park()))
    await one.do(post("queued"))
    assert await one.do(ReadOpen(["i", "absent", "queued", "settled", "h"])) == [
        OpenTurn("i", [], [b"m"]),
        OpenTurn("h", [b"e"], [b"n"]),
    ]


@durable
@pytest.mark.parametrize("rival", ["answer", "early answer", "deadline", "withdrawal", "abort"])
async def test_of_an_answer_and_its_rival_in_another_process_exactly_one_wins(one, two, rival):
    for n in range(10):
        lease = await one.start(f"h{n}", f"kind/{n}")
        yes, no = Control(f"x{n}", b"yes"), Control(f"x{n}", b"no")
        if rival != "early answer":
            timeout = 0.002 * n if rival == "deadline" else None
            await one.do(Write(lease, asked=[ask(yes.id, timeout=timeout)]))
        other, instead = {
            "deadline": (Fire(), [Control(yes.id, b"")]),
            "withdrawal": (Write(lease, withdrawn=[yes.id]), []),
            "abort": (Abort(lease.agent, None, b""), []),
        }.get(rival, (Answer("approval", no, lease.handle), [no]))
        won, theirs = await race((one, Answer("approval", yes, lease.handle)), (two, other))
        controls = [it for it in await one.do(Renew(lease)) if it != ABORTED]
        assert controls == ([yes] if won else instead)
        assert not isinstance(other, Answer) or theirs != won
    assert await one.batch(APPROVALS, Fire()) == [[], None]
