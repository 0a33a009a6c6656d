"""Whether a step or a send costs more with a long history.

Run `python -m tests.benchmarks.durability.long_history` on Linux, with RETINUE_POSTGRES_BIN and
RETINUE_VALKEY_SERVER set. A short and a long conversation each have a store of their own, filled by
real turns. They then take one turn each, round after round, so that they share the machine's noise.
"""

import argparse
import statistics
import time
from contextlib import AsyncExitStack

import trio

from retinue import Supervisor
from tests.benchmarks.durability.stores import STORES, add_choice_of_stores
from tests.benchmarks.durability.tables import print_table
from tests.benchmarks.durability.workload import KIND, MESSAGES, STEPS, check, converse, host

TURNS = (1, 1000)
ROUNDS = 200


async def one_turn(store, address):
    """Bytes written for each step, and milliseconds until accepted and until answered."""
    written, began = store.written(), time.perf_counter()
    handle = address.send("7")
    await handle.accepted()
    accepted = time.perf_counter()
    await check(handle, 7)
    answered = time.perf_counter()
    return (store.written() - written) / STEPS, 1000 * (accepted - began), 1000 * (answered - began)


async def measure(open_store):
    async with AsyncExitStack() as stack:
        cases, rounds = {}, {turns: [] for turns in TURNS}
        for turns in TURNS:
            store = stack.enter_context(open_store())
            async with Supervisor(store=store.url) as s:
                host(s)
                await converse(s.address(KIND, "0"), turns)
            host(s := await stack.enter_async_context(Supervisor(store=store.url)))
            cases[turns] = store, s.address(KIND, "0")
        for _ in range(1 + ROUNDS):
            for turns, case in cases.items():
                rounds[turns].append(await one_turn(*case))
        for turns, (_, address) in cases.items():
            assert len(await address.history()) == MESSAGES * (turns + 1 + ROUNDS)

    columns = []
    for (*_, loading), *rest in rounds.values():
        written, *times = zip(*rest, strict=True)
        columns.append((statistics.mean(written), *map(statistics.median, times), loading))
    names = "Bytes written for a step", "A send, ms", "A turn, ms", "The turn that loads it, ms"
    rows = [(*row, row[2] / row[1]) for row in zip(names, *columns, strict=True)]
    print_table(["", *(f"{MESSAGES * turns:,} messages" for turns in TURNS), "Ratio"], rows)


if __name__ == "__main__":
    add_choice_of_stores(parser := argparse.ArgumentParser(description=__doc__))
    for name in parser.parse_args().stores:
        print(f"## {name}")
        trio.run(measure, STORES[name])
