"""Whether anything costs more in a store of 1,000,000 conversations than in one of 10,000.

Run `python -m tests.benchmarks.durability.growth` on Linux, with RETINUE_POSTGRES_BIN and
RETINUE_VALKEY_SERVER set. `population.py` says what the stores hold. The two take each step in
turn, round after round, so that they share the machine's noise, and the median wall time counts.
Each round picks another conversation, caller and depth at random.
"""

import argparse
import logging
import random
import secrets
import statistics
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import trio

from retinue import Supervisor
from retinue.durable.names import id_in, kind_of
from retinue.stores import ops
from retinue.stores.store import RETENTION
from tests.benchmarks.durability import population
from tests.benchmarks.durability.stores import STORES, add_choice_of_stores
from tests.benchmarks.durability.tables import print_table
from tests.benchmarks.durability.workload import KIND, MESSAGES, converse, host
from tests.stores.processes import running

FEW = 10_000
ROUNDS = 50
PAGE = 200  # `Supervisor.conversations` reads this many at once.


class Subject:
    """A filled store, and the milliseconds that each step took there."""

    def __init__(self, store, copies):
        self.store = store
        self.costs = defaultdict(list)
        usual = copies[population.DORMANT_HAS :]
        done = [copy for copy in usual if copy.original == f"{KIND}/done"]
        self.unused = random.sample(done, 2 * ROUNDS)
        self.depths = random.sample(usual[: len(usual) // 2], ROUNDS)

    async def timed(self, step, work):
        began = time.perf_counter()
        answer = await work
        self.costs[step].append(1000 * (time.perf_counter() - began))
        return answer

    async def operations(self, process):
        def do(step, op):
            return self.timed(step, process.do(op))

        agent, depth = self.unused.pop().agent, self.depths.pop()
        post = ops.Post(agent, KIND, secrets.token_hex(12), bytes(100), "fingerprint")
        assert (await do("A send", post)).status == "new"
        loads = await do("The metrics", ops.Measure())
        assert sum(load.queued for load in loads) == 1
        (claimed,) = await do("A claim", ops.Claim(KIND, 128))
        assert await process.do(ops.Write(claimed.lease, settlement=ops.Settlement("done", b"")))
        assert not await do("A claim that finds nothing", ops.Claim(KIND, 128))
        assert not await do("Forgetting that finds nothing", ops.Forget(100 * RETENTION))
        pages = {
            "A page of the list": {},
            "A page of one kind": {"kind": KIND},
            "A page of one state": {"condition": "failed"},
            "A deep page": {"cursor": ops.Cursor(depth.since, depth.agent)},
            f"A page of a caller's {population.DORMANT_HAS:,}": {"prefix": "dormant%2F"},
        }
        for step, filters in pages.items():
            assert len(await do(step, ops.ListAgents(PAGE, **filters))) == PAGE
        prefix = f"{id_in(agent).partition('/')[0]}%2F"
        own = await do("A page of a usual caller's", ops.ListAgents(PAGE, prefix=prefix))
        assert own[0].agent == agent

    async def turns(self, s):
        agent = self.unused.pop().agent
        old, new = s.address(kind_of(agent), id_in(agent)), s.address(KIND, secrets.token_hex(8))
        await self.timed("A turn in a new conversation", converse(new, 1))
        await self.timed("A turn in a stored conversation", converse(old, 1))
        assert len(await old.history()) == 2 * MESSAGES


async def filled(store, count):
    began = time.perf_counter()
    await population.fill(store, copies := population.copies(count))
    seconds, mib = time.perf_counter() - began, store.size() / 2**20
    print(f"{count:,} conversations take {mib:,.0f} MiB. Filled in {seconds:.0f} s.", flush=True)
    return Subject(store, copies)


async def compare(open_store, many):
    """Prints a table, and returns the highest ratio."""
    async with AsyncExitStack() as stack:
        subjects = [await filled(stack.enter_context(open_store()), n) for n in (FEW, many)]
        processes = [await stack.enter_async_context(running(it.store.url)) for it in subjects]
        for _ in range(ROUNDS):
            for subject, process in zip(subjects, processes, strict=True):
                await subject.operations(process)
        hosts = [await stack.enter_async_context(Supervisor(store=it.store.url)) for it in subjects]
        for s in hosts:
            host(s)
        for _ in range(ROUNDS):
            for subject, s in zip(subjects, hosts, strict=True):
                await subject.turns(s)
    rows = []
    for step in subjects[0].costs:
        small, large = (statistics.median(subject.costs[step]) for subject in subjects)
        rows.append((step, small, large, large / small))
    print_table(["", f"With {FEW:,}, ms", f"With {many:,}, ms", "Ratio"], rows)
    return max(ratio for *_, ratio in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", nargs="?", type=int, default=1_000_000)
    add_choice_of_stores(parser)
    options, ratios = parser.parse_args(), []
    logging.getLogger("retinue").setLevel(logging.CRITICAL)  # Some turns are meant to fail.
    for name in options.stores:
        print(f"## {name}\n", flush=True)
        ratios.append(trio.run(compare, STORES[name], options.conversations))
    print(f"The highest ratio is {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
