"""Turns a second on Valkey with two worker processes, beside one.

Run `python -m tests.benchmarks.durability.two_workers [LATENCY]` with RETINUE_VALKEY_SERVER set.
Each worker has the same `max_running`, and a model that takes LATENCY seconds. A third process
sends. The two set-ups take turns, each round on a new server, and the median counts.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import trio

from retinue import Supervisor
from tests.benchmarks.durability.workload import KIND, converse, host
from tests.support.valkey import Valkey

CONVERSATIONS = 200
MAX_RUNNING = 20
ROUNDS = 3


async def work(latency, url):
    async with Supervisor(store=url) as s:
        host(s, latency=float(latency), max_running=MAX_RUNNING)
        print("ready", flush=True)
        await trio.sleep_forever()


async def send(url, turns):
    async with Supervisor(store=url) as s, trio.open_nursery() as nursery:
        for id in range(CONVERSATIONS):
            nursery.start_soon(converse, s.address(KIND, str(id)), turns)


def run(workers, latency):
    """Turns a second, and each turn's milliseconds of CPU in all processes, start-up included."""
    cpu, each = cpu_seconds(), math.ceil(1 / latency)  # a round is about as long at any latency
    with tempfile.TemporaryDirectory() as folder, Valkey(folder) as server, ExitStack() as stack:
        for _ in range(workers):
            command = [sys.executable, "-m", __spec__.name, str(latency), server.url]
            worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(worker.kill)
            assert worker.stdout.readline() == b"ready\n"
        began = time.perf_counter()
        trio.run(send, server.url, each)
        seconds = time.perf_counter() - began
    turns = CONVERSATIONS * each
    return turns / seconds, 1000 * (cpu_seconds() - cpu) / turns


def cpu_seconds():
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


def main(latency=0.2):
    runs = {1: [], 2: []}
    for _ in range(ROUNDS):
        for workers, each in runs.items():
            each.append(run(workers, latency))
    print("workers  turns/s  CPU ms  range of turns/s")
    medians = {}
    for workers, each in runs.items():
        rates, costs = zip(*each, strict=True)
        medians[workers] = rate = statistics.median(rates)
        cost = statistics.median(costs)
        print(f"{workers:7}{rate:9.1f}{cost:8.2f}  {min(rates):.1f} to {max(rates):.1f}")
    ratio = medians[2] / medians[1]
    print(f"{ratio:.2f} times one worker")


if __name__ == "__main__":
    if sys.argv[2:]:
        trio.run(work, *sys.argv[1:])
    else:
        main(*map(float, sys.argv[1:]))
