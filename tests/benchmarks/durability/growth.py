"""Whether a step or a send costs more with a long history, or in a store that holds a great deal.

Run `python -m tests.benchmarks.durability.growth [CONVERSATIONS]` on Linux, with
RETINUE_VALKEY_SERVER set. Each case has a store of its own, filled by real turns. The cases then
take one turn each, round after round, so that they share the machine's noise.
"""

import re
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import trio

from retinue import Supervisor
from tests.benchmarks.durability import workload
from tests.benchmarks.durability.workload import KIND, MESSAGES, STEPS, check, converse
from tests.support.valkey import Valkey

LONG_TURNS = 1000
ROUNDS = 200
AT_ONCE = 200


def field(name, report):
    return float(re.search(rf"^{name}:\s*(\S+)", report, re.MULTILINE)[1])


class OnSQLite:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.url = f"sqlite:///{folder}/bench.db"

    def written(self):
        """All that this process has passed to write(): the log, and its checkpoints."""
        return field("wchar", Path("/proc/self/io").read_text())

    def size(self):
        return (self.folder / "bench.db").stat().st_size

    def server_seconds(self):
        return 0


class OnValkey(Valkey):
    def written(self):
        return field("aof_current_size", self.command("INFO"))

    def size(self):
        return field("used_memory", self.command("INFO"))

    def server_seconds(self):
        report = self.command("INFO")
        return field("used_cpu_user", report) + field("used_cpu_sys", report)


@contextmanager
def sqlite():
    with tempfile.TemporaryDirectory() as folder:
        yield OnSQLite(folder)


@contextmanager
def valkey():
    never_rewrite = ("--auto-aof-rewrite-percentage", 0)  # so that the log's size counts writes
    with tempfile.TemporaryDirectory() as folder, OnValkey(folder, *never_rewrite) as server:
        yield server


async def fill(store, conversations, turns):
    """Runs the turns, and says what each cost."""

    async def converse_with_each(ids):
        for id in ids:
            await converse(s.address(KIND, str(id)), turns)

    def gauges():
        return time.perf_counter(), time.process_time(), store.server_seconds(), store.size()

    async with Supervisor(store=store.url) as s:
        workload.host(s)
        before, ids = gauges(), iter(range(conversations))
        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(converse_with_each, ids)
    spent = [
        (now - was) / (conversations * turns) for now, was in zip(gauges(), before, strict=True)
    ]
    seconds, cpu, server, size = spent
    print(
        f"  filled {conversations:,} x {turns:,} turns at {1 / seconds:,.0f} a second. Each: "
        f"{size:,.0f} bytes kept, {1000 * cpu:.2f} ms of CPU, {1000 * server:.2f} on the server"
    )


async def one_turn(store, address):
    """Bytes written for each step, and milliseconds until accepted and until answered."""
    written, began = store.written(), time.perf_counter()
    handle = address.send("7")
    await handle.accepted()
    accepted = time.perf_counter()
    await check(handle, 7)
    answered = time.perf_counter()
    return (store.written() - written) / STEPS, 1000 * (accepted - began), 1000 * (answered - began)


async def measure(open_store, stored):
    """Prints a table, and returns the most that a case costs beside the first."""
    cases = {
        "1 conversation": (1, 1),
        f"{MESSAGES * LONG_TURNS:,} messages": (1, LONG_TURNS),
        f"{stored:,} conversations": (stored, 1),
    }
    async with AsyncExitStack() as stack:
        stores = {name: stack.enter_context(open_store()) for name in cases}
        addresses, rounds = {}, {name: [] for name in cases}
        for name, store in stores.items():
            await fill(store, *cases[name])
        for name, store in stores.items():
            s = await stack.enter_async_context(Supervisor(store=store.url))
            workload.host(s)
            addresses[name] = s.address(KIND, "0")
        for _ in range(1 + ROUNDS):
            for name, store in stores.items():
                rounds[name].append(await one_turn(store, addresses[name]))
        for name, (_, turns) in cases.items():
            assert len(await addresses[name].history()) == MESSAGES * (turns + 1 + ROUNDS)

    print(f"  {'':22}{'bytes/step':>11}{'send ms':>9}{'turn ms':>9}{'first turn ms':>15}")
    costs = []
    for name, (first, *rest) in rounds.items():
        written, sends, turns = zip(*rest, strict=True)
        costs.append((statistics.mean(written), statistics.median(sends), statistics.median(turns)))
        print("  {:22}{:11,.0f}{:9.2f}{:9.2f}{:15.1f}".format(name, *costs[-1], first[-1]))
    return max(cost / base for row in costs[1:] for cost, base in zip(row, costs[0], strict=True))


def main(stored=100_000):
    worst = 0
    for open_store in (sqlite, valkey):
        print(open_store.__name__)
        worst = max(worst, trio.run(measure, open_store, int(stored)))
    print(f"At most {worst:.2f} times the first row")


if __name__ == "__main__":
    main(*sys.argv[1:])
