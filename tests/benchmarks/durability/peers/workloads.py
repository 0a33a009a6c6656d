"""What is measured. A workload gives its figures by name, and the first is its headline.

To add one, give each contender the call that it needs, and list it in `WORKLOADS`. `CPU ms` is the
benchmark's own process, which does SQLite's work and not a server's. `Commits` are the transactions
that wrote, and `Statements` include `BEGIN` and `COMMIT`. All three are for one turn or workflow.
"""

import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

import anyio

from tests.benchmarks.durability.peers.contenders import STEPS

ALONE = 100
AT_ONCE = 200
TURNS_EACH = 3
WORKFLOWS = 10


class Workload(NamedTuple):
    title: str
    run: Callable
    better: Callable
    """Picks the best of several headlines."""


async def timed(work, turns, counts):
    """The wall seconds of each turn, and what else it used."""
    before, began, cpu = counts(), time.perf_counter(), time.process_time()
    await work
    seconds, used = time.perf_counter() - began, {"CPU ms": 1000 * (time.process_time() - cpu)}
    used |= {name: count - before[name] for name, count in counts().items()}
    return seconds / turns, {name: amount / turns for name, amount in used.items()}


async def converse(calls, turns):
    id = secrets.token_hex(16)
    for _ in range(turns):
        await calls.turn(id)


async def one_by_one(calls, conversations):
    for _ in range(conversations):
        await converse(calls, 1)


async def all_together(calls, turns):
    async with anyio.create_task_group() as group:
        for _ in range(AT_ONCE):
            group.start_soon(converse, calls, turns)


async def turn(calls, counts):
    await one_by_one(calls, 20)  # This warms it up.
    seconds, used = await timed(one_by_one(calls, ALONE), ALONE, counts)
    return {"wall ms": 1000 * seconds, **used}


async def many(calls, counts):
    await all_together(calls, 1)  # This warms it up.
    seconds, used = await timed(all_together(calls, TURNS_EACH), AT_ONCE * TURNS_EACH, counts)
    return {"turns a second": 1 / seconds, **used}


async def steps(calls, counts):
    async def run(workflows):
        for _ in range(workflows):
            await calls.steps(secrets.token_hex(16))

    await run(2)  # This warms it up.
    seconds, used = await timed(run(WORKFLOWS), WORKFLOWS, counts)
    return {"wall ms": 1000 * seconds, **used}


WORKLOADS = {
    "turn": Workload("One turn at a time", turn, min),
    "many": Workload(f"{AT_ONCE} conversations at once", many, max),
    "steps": Workload(f"A workflow of {STEPS} steps", steps, min),
}
