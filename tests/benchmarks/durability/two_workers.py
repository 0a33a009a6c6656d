"""Turns a second on a server with two worker processes, beside one.

Run `python -m tests.benchmarks.durability.two_workers [LATENCY]` on Linux, with
RETINUE_POSTGRES_BIN and RETINUE_VALKEY_SERVER set. Each worker has the same `max_running`, and a
model that takes LATENCY seconds. A third process sends. The two set-ups take turns, each round on a
new server, and the median counts.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import trio

from retinue import Supervisor
from tests.benchmarks.durability.stores import STORES, add_choice_of_stores
from tests.benchmarks.durability.workload import KIND, converse, host

CONVERSATIONS = 200
MAX_RUNNING = 20
ROUNDS = 3


async def work(latency, url):
    async with Supervisor(store=url) as s:
        host(s, latency=latency, max_running=MAX_RUNNING)
        print("ready", flush=True)
        await trio.sleep_forever()


async def send(url, turns):
    async with Supervisor(store=url) as s, trio.open_nursery() as nursery:
        for id in range(CONVERSATIONS):
            nursery.start_soon(converse, s.address(KIND, str(id)), turns)


def run(open_store, workers, latency):
    """Turns a second, and each turn's milliseconds of CPU in all processes, start-up included."""
    each = math.ceil(1 / latency)  # A round is about as long at any latency.
    with open_store() as store:
        cpu = cpu_seconds() + store.server_seconds()
        with ExitStack() as stack:
            for _ in range(workers):
                command = [sys.executable, "-m", __spec__.name, str(latency), "--worker", store.url]
                worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
                stack.callback(worker.kill)
                assert worker.stdout.readline() == b"ready\n"
            began = time.perf_counter()
            trio.run(send, store.url, each)
            seconds = time.perf_counter() - began
        cpu = cpu_seconds() + store.server_seconds() - cpu
    turns = CONVERSATIONS * each
    return turns / seconds, 1000 * cpu / turns


def cpu_seconds():
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


def compare(open_store, latency):
    runs = {1: [], 2: []}
    for _ in range(ROUNDS):
        for workers, each in runs.items():
            each.append(run(open_store, workers, latency))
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("latency", nargs="?", type=float, default=0.2)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    add_choice_of_stores(parser, ("postgres", "valkey"))
    options = parser.parse_args()
    if options.worker:
        trio.run(work, options.latency, options.worker)
    else:
        for name in options.stores:
            print(name)
            compare(STORES[name], options.latency)
