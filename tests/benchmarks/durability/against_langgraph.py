"""Turns a second on SQLite with 100 concurrent conversations, beside LangGraph.

Run `python -m tests.benchmarks.durability.against_langgraph [PYTHON]`, where PYTHON has `langgraph`
and `langgraph-checkpoint-sqlite`. Both sides use WAL and `synchronous=FULL`, and store each step
before the next begins. They take turns, each round on a new file, and the median counts.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import trio

from retinue import Supervisor
from tests.benchmarks.durability.workload import KIND, MESSAGES, converse, host

CONVERSATIONS = 100
TURNS = 5  # few, because LangGraph stores the whole history at each step
ROUNDS = 3


async def ours(path):
    async with Supervisor(store=f"sqlite:///{path}") as s:
        host(s)
        await converse(s.address(KIND, "warm-up"), 1)
        wall, cpu = time.perf_counter(), time.process_time()
        async with trio.open_nursery() as nursery:
            for id in range(CONVERSATIONS):
                nursery.start_soon(converse, s.address(KIND, str(id)), TURNS)
        seconds = time.perf_counter() - wall, time.process_time() - cpu
    async with Supervisor(store=f"sqlite:///{path}") as s:
        for id in range(CONVERSATIONS):
            assert len(await s.address(KIND, str(id)).history()) == MESSAGES * TURNS
    return seconds


def theirs(python, style, path):
    peer = Path(__file__).with_name("langgraph_peer.py")
    command = [python, peer, style, path, str(CONVERSATIONS), str(TURNS)]
    return map(float, subprocess.check_output(command).split())


def main(python=sys.executable):
    runs = {
        "Retinue": partial(trio.run, ours),
        "LangGraph, asyncio": partial(theirs, python, "asyncio"),
        "LangGraph, threads": partial(theirs, python, "threads"),
    }
    rates, costs = {name: [] for name in runs}, {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                wall, cpu = run(Path(folder, "bench.db"))
            rates[name].append(CONVERSATIONS * TURNS / wall)
            costs[name].append(1000 * cpu / (CONVERSATIONS * TURNS))
    print(f"{'':20}{'turns/s':>8}{'CPU ms':>8}  range of turns/s")
    for name, each in rates.items():
        rate, cost = statistics.median(each), statistics.median(costs[name])
        print(f"{name:20}{rate:8.0f}{cost:8.2f}  {min(each):.0f} to {max(each):.0f}")
    retinue, *peers = map(statistics.median, rates.values())
    ratio = retinue / max(peers)
    print(f"{ratio:.1f} times the faster LangGraph")


if __name__ == "__main__":
    main(*sys.argv[1:])
