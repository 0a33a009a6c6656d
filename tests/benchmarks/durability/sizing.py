"""What a turn with some text in it costs, and what one costs while it only waits.

Run `python -m tests.benchmarks.durability.sizing` on Linux, with RETINUE_VALKEY_SERVER set.
"""

import time
from pathlib import Path

import trio

from retinue import Agent, Supervisor
from retinue.testing import ScriptedModel, call
from tests.benchmarks.durability.growth import field, sqlite, valkey
from tests.benchmarks.durability.workload import KIND, host

QUESTION, RESULT, ANSWER = "q" * 500, "r" * 2500, "a" * 1000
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


async def expired(server):
    before = gauges(server)
    await work(server, retention=1)
    await trio.sleep(2)
    assert not server.command("KEYS", "retinue:handle:*")
    server.command("SCAN", 0, "COUNT", 10**6)  # a key that has expired is freed when it is read
    _, _, size, _ = since(before, server, CONVERSATIONS * TURNS)
    print(f"A turn whose handle has expired: {size:,.0f} bytes kept")


def resident_kib():
    return field("VmRSS", Path("/proc/self/status").read_text())


async def waiting(server):
    async with Supervisor(store=server.url, drain_timeout=0) as s:
        host(s, latency=3600, max_running=WAITING)
        empty = resident_kib()
        handles = [s.address(KIND, str(id)).send("7") for id in range(WAITING)]
        for handle in handles:
            while handle.state == "queued":
                await trio.sleep(0.1)
        await trio.sleep(2)  # for their first writes
        before = gauges(server)
        await trio.sleep(SECONDS)
        cpu, on_server, *_ = since(before, server, WAITING * SECONDS)
        assert {handle.state for handle in handles} == {"running"}
        print(
            f"A waiting turn: {(resident_kib() - empty) / WAITING:.0f} KiB, and each second "
            f"{1e6 * cpu:.0f} microseconds of CPU, {1e6 * on_server:.0f} on the server"
        )


if __name__ == "__main__":
    # `waiting` comes first, while no freed memory can hide what it takes.
    for open_store, measures in ((valkey, (waiting, working, expired)), (sqlite, (working,))):
        print(open_store.__name__)
        for measure in measures:
            with open_store() as store:
                trio.run(measure, store)
