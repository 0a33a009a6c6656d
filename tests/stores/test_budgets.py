"""The operations on budgets, on every store."""

import random
from datetime import UTC, datetime

import msgspec
import pytest
import trio
from msgspec.structs import replace

from retinue.stores.ops import (
    UNUSED_DAYS,
    DropBudget,
    ImportBudget,
    ListBudgets,
    ReadBudget,
    Share,
    Spend,
    StoredBudget,
)
from tests.stores.processes import durable, running

HOUR = 3600 * 10**6
SPANS = ("hour", "day", "month", "ever")


def take(*shares):
    return Spend(list(shares), {"n": 1}, ["n"])


def everywhere(count):
    return {span: {"n": count} for span in SPANS}


async def now_in(process):
    """The store's time, some seconds before the hour ends."""
    at = (await process.do(Spend([Share("clock", "hour")]))).at["clock"]
    if (left := (HOUR - at % HOUR) / 1e6) < 10:
        await trio.sleep(left + 0.1)
        return await now_in(process)
    return at


async def use_budgets(process):
    """Has a SQL store make each of its statements on budgets."""
    await process.do(ImportBudget(StoredBudget("expired", 0, "day")))
    for _ in range(2):
        await process.batch(take(Share("a", "day")), ReadBudget("a"), ListBudgets(9))
    await process.do(DropBudget("a"))


async def test_all_shares_grant_or_none_does(one, two):
    await now_in(one)
    wide, narrow = Share("a", "day", {"n": 5}), Share("b", "ever", {"n": 2, "other": 0})
    answers = [await each.do(take(wide, narrow)) for each in (one, two, one)]
    assert [each.is_granted for each in answers] == [True, True, False]
    assert answers[2].left == [{"n": 3}, {"n": 0, "other": 0}]
    assert (await two.do(ReadBudget("a"))).counts == everywhere(2)


async def test_a_name_counts_once_and_each_of_its_limits_holds(one):
    await now_in(one)
    shares = Share("a", "hour", {"n": 9}), Share("a", "month", {"n": 2})
    *answers, read = await one.batch(
        *[take(*shares)] * 3,
        ReadBudget("a"),
    )
    assert [each.is_granted for each in answers] == [True, True, False]
    assert (read.counts, read.span, read.is_lasting) == (everywhere(2), "month", False)


async def test_a_look_a_refusal_or_a_return_stores_no_new_name(one):
    share, at = Share("a", "day", {"n": 0}), await now_in(one)
    await one.batch(Spend([share]), take(share), Spend([share], {"n": -1}, taken_at={"a": at}))
    assert await one.batch(ListBudgets(9), ReadBudget("a")) == [[], None]

    # Only its owner makes a private one.
    other = Share("#a", "ever", {"n": 5})
    owner = replace(other, start={"n": 3})
    refused, _, *drawn = await one.batch(
        take(other, Share("b", "ever")), Spend([other], {"n": 1}), Spend([owner])
    )
    assert (refused.is_granted, refused.left, refused.at.keys()) == (False, [{}, {}], {"b"})
    drawn += await one.batch(take(other), take(owner), take(other))
    assert [(each.is_granted, each.left[0]["n"]) for each in drawn] == [
        (True, 2), (True, 1), (True, 0), (False, 0)
    ]  # fmt: skip
    await one.batch(DropBudget("#a"), DropBudget("#b"), Spend([other], {"n": 1}))
    assert await one.do(ListBudgets(9)) == []


async def test_each_span_starts_afresh_by_the_calendar(one):
    now = await now_in(one)
    today = datetime.fromtimestamp(now / 1e6, UTC)
    hour = today.replace(minute=0, second=0, microsecond=0)
    starts = {"hour": hour, "day": hour.replace(hour=0), "month": hour.replace(hour=0, day=1)}
    starts = {span: int(start.timestamp()) * 10**6 for span, start in starts.items()}
    for at in {start + by for start in starts.values() for by in (-1, 0)}:
        for is_lasting in (False, True):
            name = f"{at}-{is_lasting}"
            await one.do(ImportBudget(StoredBudget(name, at, "day", is_lasting, everywhere(7))))
            kept = {span for span, start in starts.items() if at >= start}
            kept |= {"ever"} if is_lasting or "month" in kept else set()
            assert (await one.do(ReadBudget(name))).counts.keys() == kept
            await one.do(take(Share(name, "day")))
            counts = (await one.do(ReadBudget(name))).counts
            assert counts == {span: {"n": 8 if span in kept else 1} for span in SPANS}


async def test_a_return_goes_only_to_the_spans_that_it_was_taken_from(one):
    share = Share("a", "ever")
    now = await now_in(one)
    await one.batch(take(share), take(share), take(share))
    await one.do(Spend([share], {"n": -1}, taken_at={"a": now}))
    await one.do(Spend([share], {"n": -1}, taken_at={"a": now - 40 * 24 * HOUR}))
    assert (await one.do(ReadBudget("a"))).counts == everywhere(2) | {"ever": {"n": 1}}


@pytest.mark.parametrize("ahead", [0.9 * HOUR, 1000 * HOUR])
async def test_a_clock_that_steps_back_refills_nothing(one, ahead):
    now = await now_in(one)
    await one.do(
        ImportBudget(StoredBudget("a", at := now + int(ahead), "hour", False, everywhere(1)))
    )
    drawn = await one.do(take(Share("a", "hour", {"n": 1})))
    assert not drawn.is_granted
    assert (drawn.at["a"] == at) == (ahead < HOUR)


async def test_new_names_remove_those_that_have_expired(one):
    long_ago = await now_in(one) - 70 * 24 * HOUR
    old = StoredBudget("", long_ago, "day", False, everywhere(1))
    await one.batch(*(ImportBudget(replace(old, name=f"old{n}")) for n in range(150)))
    await one.do(ImportBudget(replace(old, name="kept", is_lasting=True)))
    await one.do(ImportBudget(replace(old, name="#waits", is_lasting=True)))
    unused = replace(old, name="#unused", at=long_ago - UNUSED_DAYS * 24 * HOUR, is_lasting=True)
    await one.do(ImportBudget(unused))
    await one.batch(take(Share("new1", "day"), Share("old7", "day")))
    await one.batch(take(Share("#new2", "ever", {}, {"n": 1})))
    names = [each.name for each in await one.do(ListBudgets(999))]
    assert sorted(names) == ["#new2", "#waits", "kept", "new1", "old7"]


async def test_budgets_are_listed_in_pages_and_imported_once(one):
    counts = {"day": {"usd": 0.1 + 0.2, "n": 2.0**53}}
    names = ["a", "b", "c" * 3000 + "1", "c" * 3000 + "2", "d"]
    stored = [StoredBudget(name, 1_700_000_000_000_001, "day", True, counts) for name in names]
    stored.append(StoredBudget("e", 1, "hour"))
    assert await one.batch(*map(ImportBudget, [*stored, stored[0]])) == [True] * 6 + [False]
    listed = await one.do(ListBudgets(3))
    listed += await one.do(ListBudgets(9, listed[-1].name))
    assert sorted(listed, key=lambda each: each.name) == stored
    assert await one.do(ReadBudget(names[2], is_raw=True)) == stored[2]


@pytest.mark.parametrize("url", ["valkey", "postgres"], indirect=True)
async def test_a_batch_whose_reply_was_lost_takes_effect_once(one):
    batch = [take(Share("a", "ever", {"n": 1})), ReadBudget("a")]
    answers = [await one.store.execute(5, batch) for _ in range(2)]
    assert [(drawn.is_granted, read.counts["ever"]) for drawn, read in answers] == [
        (True, {"n": 1})
    ] * 2


@durable
async def test_random_operations_get_the_same_answers_as_in_memory(one):
    chance = random.Random(0)

    def operation():
        if chance.random() < 0.2:
            return chance.choice([ReadBudget(chance.choice("abcd")), ListBudgets(2, "a")])
        limits = [{}, {"n": chance.randrange(40)}, {"n": 30, "usd": 1.5}]
        shares = [
            Share(chance.choice("abcd"), chance.choice(SPANS), chance.choice(limits))
            for _ in range(chance.randint(1, 3))
        ]
        amounts = chance.choice([{}, {"n": 1}, {"n": -2}, {"usd": chance.random() / 10}])
        return Spend(shares, amounts, chance.choice([[], ["n"], ["n", "usd"]]))

    def timeless(answer):
        if isinstance(answer, list):
            return list(map(timeless, answer))
        return answer and msgspec.to_builtins(replace(answer, at=None))

    await now_in(one)
    async with running(None) as memory:
        for _ in range(40):
            batch = [operation() for _ in range(8)]
            assert timeless(await one.batch(*batch)) == timeless(await memory.batch(*batch))
