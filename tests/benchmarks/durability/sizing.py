"""What a turn with some text in it costs, and what one costs while it only waits.

Run `python -m tests.benchmarks.durability.sizing` on Linux, with RETINUE_POSTGRES_BIN and
RETINUE_VALKEY_SERVER set. Each measure has a new process and a new store.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trio

from retinue import Agent, Supervisor
from retinue.testing import ScriptedModel, call
from tests.benchmarks.durability.stores import STORES, add_choice_of_stores, field
from tests.benchmarks.durability.workload import KIND, host

# PostgreSQL compresses long values, so the text is real prose.
PROSE = (Path(__file__).parents[3] / "docs/durability.md").read_text()
QUESTION, RESULT, ANSWER = PROSE[:500], PROSE[500:3000], PROSE[3000:4000]
CONVERSATIONS = 200
TURNS = 20
WAITING = 2000
SECONDS = 15


async def look_up() -> str:
    """Say where the order is."""
    return RESULT


def reply(request):
    return ANSWER if request.messages[-1].results else call(look_up)


async def converse(address, turns):
    for _ in range(turns):
        assert (await address.ask(QUESTION)).unwrap() == ANSWER


def gauges(store):
    return time.process_time(), store.server_seconds(), store.size(), store.written()


def since(before, store, count):
    return [(now - was) / count for now, was in zip(gauges(store), before, strict=True)]


async def work(store, turns=TURNS, **options):
    model = ScriptedModel(reply, record=False)
    async with Supervisor(store=store.url, **options) as s, trio.open_nursery() as nursery:
        s.host(KIND, lambda id: Agent(model, tools=[look_up]))
        for id in range(CONVERSATIONS):
            nursery.start_soon(converse, s.address(KIND, str(id)), turns)


async def working(store):
    await work(store, turns=0)  # creates the store
    # Each `work` has a new supervisor, which must read the history that the last one stored.
    for name, turns in (("A turn in memory", TURNS), (f"A turn that loads {TURNS} first", 1)):
        before = gauges(store)
        await work(store, turns)
        cpu, on_server, size, written = since(before, store, CONVERSATIONS * turns)
        print(
            f"{name}: {1000 * cpu:.2f} ms of CPU, {1000 * on_server:.2f} on the server, "
            f"{written:,.0f} bytes written, {size:,.0f} kept"
        )


async def expired(store):
    await work(store, turns=0)
    before = store.size_when_packed()
    await work(store, retention=1)
    async with Supervisor(store=store.url) as s:
        host(s)  # A worker sweeps as it looks for work.
        with trio.fail_after(60):
            while {"handles", "handle"} & {name for name, n in store.contents()[0].items() if n}:
                await trio.sleep(0.5)
    size = (store.size_when_packed() - before) / (CONVERSATIONS * TURNS)
    print(f"A turn whose handle has expired: {size:,.0f} bytes kept")


def resident_kib():
    return field("VmRSS", Path("/proc/self/status").read_text())


async def waiting(store):
    async with Supervisor(store=store.url, drain_timeout=0) as s:
        host(s, latency=3600, max_running=WAITING)
        empty = resident_kib()
        handles = [s.address(KIND, str(id)).send("7") for id in range(WAITING)]
        for handle in handles:
            while handle.state == "queued":
                await trio.sleep(0.1)
        await trio.sleep(2)  # for their first writes
        before = gauges(store)
        await trio.sleep(SECONDS)
        cpu, on_server, *_ = since(before, store, WAITING * SECONDS)
        assert {handle.state for handle in handles} == {"running"}
        print(
            f"A waiting turn: {(resident_kib() - empty) / WAITING:.0f} KiB, and each second "
            f"{1e6 * cpu:.0f} microseconds of CPU, {1e6 * on_server:.0f} on the server"
        )


def run(name, measure):
    with STORES[name]() as store:
        trio.run(measure, store)


if __name__ == "__main__":
    add_choice_of_stores(parser := argparse.ArgumentParser(description=__doc__))
    for name in parser.parse_args().stores:
        print(name, flush=True)
        for measure in (waiting, working, expired):
            with ProcessPoolExecutor(1) as apart:  # Freed memory would hide what a turn takes.
                apart.submit(run, name, measure).result()
