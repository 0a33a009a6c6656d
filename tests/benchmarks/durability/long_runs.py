"""Whether a workflow's run of 100,000 actions costs ten times as much as one of 10,000.

Run `python -m tests.benchmarks.durability.long_runs` on Linux, with RETINUE_POSTGRES_BIN and
RETINUE_VALKEY_SERVER set. Each size has a new process and a new store. A run does its actions and
then waits. A second supervisor resumes it, lists its actions, lets it fail, and retries it.
"""

import argparse
import logging
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

import anyio

from retinue import ActionError, Supervisor, Workflow
from tests.benchmarks.durability.stores import STORES, add_choice_of_stores, field
from tests.benchmarks.durability.tables import print_table


async def add_one(n: int) -> int:
    return n + 1


async def in_a_row(flow, count):
    for n in range(count):
        await flow.run(f"add {n}", add_one, n)


async def in_a_map(flow, count):
    await flow.map("all", lambda flow, n: flow.run("add", add_one, n), range(count), concurrency=64)


async def with_timers(flow, count):
    await flow.map("all", lambda flow, _: flow.sleep("rest", 0.1), range(count), concurrency=1000)


SHAPES = {"row": in_a_row, "map": in_a_map, "timers": with_timers}


def mib(name):
    return field(name, Path("/proc/self/status").read_text()) / 1024


async def measure(url, shape, count):
    figures, before, passes, checks = {}, mib("VmRSS"), [], iter([False, True])

    @contextmanager
    def timed(what):
        began = time.perf_counter()
        yield
        figures[f"{what}, s"] = time.perf_counter() - began

    async def check() -> None:
        assert next(checks)

    async def work(flow):
        await SHAPES[shape](flow, count)
        passes.append(None)
        await flow.wait("go on")
        await flow.run("check", check)

    async def until_passes(number):
        while len(passes) < number:
            await anyio.sleep(0.01)

    async with Supervisor(store=url) as s:
        s.host("long", lambda id: Workflow(work))
        with timed("The first pass"):
            id = s.address("long", "1").send(None).id
            await until_passes(1)
    async with Supervisor(store=url) as s:
        with timed("A resume"):
            s.host("long", lambda id: Workflow(work))
            await s.address("long", "1").signal("any wakes it")
            await until_passes(2)
        with timed("Listing the actions"):
            handle = await s.handle(id)
            assert len(await handle.actions()) > count
        await s.address("long", "1").signal("go on")
        with suppress(ActionError):
            await handle.result()
        del handle
        with timed("A retry"):
            assert (await (await s.retry(id)).result()).ok
    return figures | {"Most memory added, MiB": mib("VmHWM") - before}


def cell(loop, *arguments):
    logging.getLogger("retinue.workflows").addFilter(
        lambda record: "'check'" not in record.getMessage()
    )
    return anyio.run(measure, *arguments, backend=loop)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_choice_of_stores(parser)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--actions", type=int, default=100_000)
    parser.add_argument("--loop", choices=["trio", "asyncio"], default="trio")
    options, rows = parser.parse_args(), []
    sizes = options.actions // 10, options.actions
    for name in options.stores:
        for shape in options.shapes:
            found = []
            for count in sizes:
                with STORES[name]() as store, ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    found.append(pool.submit(cell, options.loop, store.url, shape, count).result())
            few, many = found
            rows += [(name, shape, key, few[key], many[key], many[key] / few[key]) for key in few]
    print_table(["Store", "Shape", "", *(f"{size:,}" for size in sizes), "Ratio"], rows)


if __name__ == "__main__":
    main()
