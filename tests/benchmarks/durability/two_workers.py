"""Turns a second on Valkey with two worker processes, beside one.

Run `python -m tests.benchmarks.durability.two_workers` with RETINUE_VALKEY_SERVER set. Each worker
has the same `max_running` and a model that takes its time. A third process sends.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import trio

from retinue import Supervisor
from tests.benchmarks.durability.workload import KIND, converse, host, judge
from tests.support.valkey import Valkey

CONVERSATIONS = 200
TURNS = 5
MAX_RUNNING = 20
LATENCY = 0.2
TARGET = 1.7


async def work(url):
    async with Supervisor(store=url) as s:
        host(s, latency=LATENCY, max_running=MAX_RUNNING)
        print("ready", flush=True)
        await trio.sleep_forever()


async def send(url):
    async with Supervisor(store=url) as s, trio.open_nursery() as nursery:
        for id in range(CONVERSATIONS):
            nursery.start_soon(converse, s.address(KIND, str(id)), TURNS)


def rate(workers):
    with tempfile.TemporaryDirectory() as folder, Valkey(folder) as server, ExitStack() as stack:
        for _ in range(workers):
            command = [sys.executable, "-m", __spec__.name, server.url]
            worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(worker.kill)
            assert worker.stdout.readline() == b"ready\n"
        began = time.perf_counter()
        trio.run(send, server.url)
        return CONVERSATIONS * TURNS / (time.perf_counter() - began)


def main():
    one, two = rate(1), rate(2)
    print(f"workers  turns/s\n{1:7}{one:9.1f}\n{2:7}{two:9.1f}")
    judge(f"{two / one:.2f} times one worker, for a target of {TARGET}", two / one >= TARGET)


if __name__ == "__main__":
    if sys.argv[1:]:
        trio.run(work, sys.argv[1])
    else:
        main()
