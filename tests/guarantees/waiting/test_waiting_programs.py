"""For a longer search, set RETINUE_TEST_WAITS to the number of programs for a store under trio.

The real stores then get a share of those too, on the real clock.
"""

import math
import os
from collections import Counter

import pytest

from tests.durable.conftest import valkey  # noqa: F401
from tests.guarantees.hosts import Asyncio, Trio
from tests.guarantees.real_stores import play_on
from tests.guarantees.waiting.audit import audit
from tests.guarantees.waiting.plans import MOMENTS, draw
from tests.guarantees.waiting.play import Play
from tests.guarantees.waiting.runs import run

PROGRAMS = int(os.environ.get("RETINUE_TEST_WAITS", "50"))


@pytest.mark.parametrize(
    ("place", "host", "share"),
    [
        ("store", Trio, 1),
        ("store", Asyncio, 0.3),
        ("memory", Trio, 0.4),
        ("memory", Asyncio, 0.2),
        ("spawned", Trio, 1),
        ("spawned", Asyncio, 0.5),
    ],
)
def test_of_all_that_race_for_a_waiting_call_one_wins(place, host, share):
    first, counts = PROGRAMS * (host is Asyncio), Counter()
    for seed in range(first, first + math.ceil(share * PROGRAMS)):
        counts += run(draw(seed), host, place).site.counts
    print(dict(counts))
    assert place != "store" or counts.keys() >= {*MOMENTS, "crash"}


@pytest.mark.skipif("RETINUE_TEST_WAITS" not in os.environ, reason="Set RETINUE_TEST_WAITS.")
@pytest.mark.parametrize("host_loop", ["trio", "asyncio"])
@pytest.mark.parametrize("store", ["sqlite", "valkey", "postgres"])
@pytest.mark.usefixtures("quick_parking")
def test_so_it_is_on_the_real_stores(request, store, host_loop):
    first = PROGRAMS * (host_loop == "asyncio")
    seeds = range(first, first + math.ceil(PROGRAMS / 20))
    counts = play_on(request, store, host_loop, seeds, lambda n, *at: Play(draw(n), *at), audit)
    assert counts["parking"] and counts["waking"]
