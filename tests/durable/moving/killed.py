"""Opens each store in a process of its own, which dies one stage later than the one before.

A stage is a step of Valkey's script, or an SQL statement that writes and differs from the last in
its first word. It prints the stage at which each died, and ends after the first that lives.
"""

import os
import signal
import sqlite3
import sys

import trio

import retinue.stores.valkey  # noqa: F401
from retinue import Supervisor
from retinue.stores.format_1 import sqlite, valkey

WRITES = ("DROP", "ALTER", "CREATE", "INSERT", "COMMIT", "VACUUM")
# How many pages there are depends on what else the server holds.
STEPS = {"lock": 1, "write": 4, "forget": 1, "finish": 1}


def die_at(last):
    stages, connect, step = [], sqlite3.connect, valkey.ValkeyReader.step

    def reach(stage):
        stages.append(stage)
        if len(stages) == last:
            print(stage, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def trace(sql):
        if (word := sql.split()[0]) in WRITES and [word] != stages[-1:]:
            reach(word)

    def traced(*arguments, **options):
        (db := connect(*arguments, **options)).set_trace_callback(trace)
        return db

    async def stepped(self, name, *arguments, **fields):
        answer = await step(self, name, *arguments, **fields)
        if stages.count(name) < STEPS.get(name, 0):
            reach(name)
        return answer

    sqlite3.connect, valkey.ValkeyReader.step = traced, stepped


async def open_store(url):
    async with Supervisor(store=url):
        pass


if __name__ == "__main__":
    sqlite.PAGE = valkey.PAGE = 5
    for number, url in enumerate(sys.argv[1:], 1):
        if not os.fork():
            die_at(number)
            trio.run(open_store, url)
            os._exit(0)
        if not os.wait()[1]:
            break
