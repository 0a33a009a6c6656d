"""For a longer search, set RETINUE_TEST_WAITS to the number of programs for a store under trio.

The real stores then get a share of those too, on the real clock.
"""

import math
import os
from collections import Counter

import anyio
import pytest

from tests.durable.conftest import valkey  # noqa: F401
from tests.guarantees.hosts import Asyncio, Trio
from tests.guarantees.waiting.audit import audit
from tests.guarantees.waiting.plans import MOMENTS, draw
from tests.guarantees.waiting.play import Play
from tests.guarantees.waiting.runs import run

PROGRAMS = int(os.environ.get("RETINUE_TEST_WAITS", "50"))
UNIT = 0.1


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
def test_so_it_is_on_the_real_stores(request, tmp_path, store, host_loop):
    first, counts = PROGRAMS * (host_loop == "asyncio"), Counter()
    seeds = range(first, first + math.ceil(PROGRAMS / 20))
    if store == "sqlite":
        urls = {seed: f"sqlite:///{tmp_path}/{seed}.db?patience=30" for seed in seeds}
    elif store == "valkey":
        urls = {seed: f"{request.getfixturevalue(store).url}?prefix=w{seed}" for seed in seeds}
    else:
        urls = {seed: request.getfixturevalue(store).store_url() for seed in seeds}

    async def play_some():
        while urls:
            seed, url = urls.popitem()
            play = Play(draw(seed), f"{url}&lease={10 * UNIT}", UNIT)
            try:
                await play.run(audit)
            except Exception as error:
                error.add_note(f"in {play.program}")
                raise
            counts.update(play.site.counts)

    async def play_all():
        async with anyio.create_task_group() as group:
            for _ in range(6):
                group.start_soon(play_some)

    anyio.run(play_all, backend=host_loop)
    print(dict(counts))
    assert counts["parking"] and counts["waking"]
