"""For a longer search, set RETINUE_TEST_WORKFLOWS to the number of programs for a store under trio.

The real stores then get a share of those too, on the real clock.
"""

import math
import os
from collections import Counter
from itertools import product
from unittest.mock import patch

import pytest

from retinue.errors import leaves
from tests.durable.conftest import valkey  # noqa: F401
from tests.guarantees.hosts import Asyncio, Trio
from tests.guarantees.real_stores import play_on
from tests.guarantees.workflows.plans import MOMENTS, draw
from tests.guarantees.workflows.play import Play, run

PROGRAMS = int(os.environ.get("RETINUE_TEST_WORKFLOWS", "30"))


def seeds(share, is_asyncio):
    first = PROGRAMS * is_asyncio
    return range(first, first + math.ceil(share * PROGRAMS))


@pytest.mark.parametrize(
    ("place", "host", "share"),
    [
        ("store", Trio, 1),
        ("store", Asyncio, 0.5),
        ("memory", Trio, 0.3),
        ("memory", Asyncio, 0.2),
        ("spawned", Trio, 1),
        ("spawned", Asyncio, 1),
    ],
)
def test_no_action_runs_twice_and_no_outcome_changes(place, host, share):
    counts = Counter()
    for seed in seeds(share, host is Asyncio):
        counts += run(draw(seed), host, place).site.counts
    print(dict(counts))
    assert place != "store" or counts.keys() >= {*MOMENTS, "crash", "replayed", "retried"}


@pytest.mark.parametrize("host", [Trio, Asyncio])
def test_so_it_is_with_a_kill_before_and_after_every_write(host):
    counts = Counter()
    for seed in seeds(1 / 30, host is Asyncio):
        program = draw(seed, size=5, has_faults=False)
        for death in product(range(run(program, host, "store").writes), ("before", "after")):
            counts += run(program, host, "store", death).site.counts
    print(dict(counts))
    assert counts["kill"] and counts["crash"] and counts["replayed"]


def forget_what_was_started(acted, given):
    return False


def count_twice(journal, key):
    return (usage := journal._notes.spent(key).usage) + usage


@pytest.mark.parametrize(
    ("guard", "fault", "seed", "told"),
    [
        ("workflows.calls._was_cut_short", forget_what_was_started, 24, "G7"),
        ("workflows.order._STEPS_TO_ACT", 0, 48, "and is now"),
        ("agents.actions.Arrivals.consume", lambda arrivals, signal: None, 5, "taken twice"),
        ("durable.journal.StoredJournal.spent", count_twice, 1, "counted twice"),
        ("durable.journal.StoredJournal.start_timer", lambda *_: None, 1, "TimeoutError"),
        ("agents.actions.Actions.still_open", lambda actions: [], 0, "has no end"),
    ],
)
def test_the_audit_finds_a_planted_fault(guard, fault, seed, told):
    """`seed` is the first that shows it. The search goes on, since changes in timing move that."""
    with patch(f"retinue.{guard}", fault), pytest.raises(ExceptionGroup) as caught:
        for each in range(seed, seed + 300):
            run(draw(each), Trio, "store")
    assert told in repr(leaves(caught.value))


@pytest.mark.skipif("RETINUE_TEST_WORKFLOWS" not in os.environ, reason="It is a long run.")
@pytest.mark.parametrize("host_loop", ["trio", "asyncio"])
@pytest.mark.parametrize("store", ["sqlite", "valkey", "postgres"])
@pytest.mark.usefixtures("quick_parking")
def test_so_it_is_on_the_real_stores(request, store, host_loop):
    some = seeds(1 / 30, host_loop == "asyncio")
    counts = play_on(request, store, host_loop, some, lambda n, *at: Play(draw(n), *at))
    assert counts["parking"] and counts["replayed"]
