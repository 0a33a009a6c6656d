"""Whether any table or index grows without bound while turns run as fast as they can.

Run `python -m tests.benchmarks.durability.steady` on Linux, with RETINUE_POSTGRES_BIN and
RETINUE_VALKEY_SERVER set. Two processes each send and run turns in ever new conversations, which
expire and are forgotten within seconds. In the third of five periods, another program holds a
transaction open. After the last, the sending stops, and the store must become empty.

PostgreSQL's autovacuum wakes every 10 seconds in place of 60, so a period stands for six times its
length. A claim is timed from a third process, which gives back what it gets.
"""

import argparse
import secrets
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import trio

from retinue import Supervisor
from retinue.stores import ops
from tests.benchmarks.durability.stores import STORES, OnPostgres, OnValkey, add_choice_of_stores
from tests.benchmarks.durability.tables import print_table
from tests.benchmarks.durability.workload import KIND, converse, host
from tests.stores.processes import linked, running

WORKERS = 2
RETENTION, FORGET_AFTER = 3, 6
PERIODS = ("Load", "Load", "Held", "Load", "Load")
SAMPLES = 2  # Each period has this many.
LONGEST_DRAIN = 60

# These are the pages that the server has looked at, in all and for each query of a queue.
PAGES = (
    "SELECT sum(pages)::float8, sum(pages) FILTER (WHERE is_claim)::float8, "
    "sum(calls) FILTER (WHERE is_claim)::float8 FROM (SELECT calls, "
    "shared_blks_hit + shared_blks_read AS pages, "
    "query LIKE '%FROM agents WHERE queue%ORDER BY due%' AS is_claim "
    "FROM pg_stat_statements WHERE query NOT LIKE 'SELECT count(*)%') AS each"
)


async def work(url, at_once):
    """Answers each line of input with its count of turns. The line `stop` ends the sending."""
    turns, is_sending = 0, True

    async def keep_sending():
        nonlocal turns
        while is_sending:
            await converse(s.address(KIND, secrets.token_hex(12)), 1)
            turns += 1

    async with (
        Supervisor(store=url, retention=RETENTION, forget_after=FORGET_AFTER) as s,
        trio.open_nursery() as nursery,
    ):
        host(s)
        for _ in range(at_once):
            nursery.start_soon(keep_sending)
        while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            is_sending = line != "stop\n"
            print(turns, flush=True)


def turns_of(workers, line="count"):
    for worker in workers:
        print(line, file=worker.stdin, flush=True)
    return sum(int(worker.stdout.readline()) for worker in workers)


@contextmanager
def held_open(store):
    """A reader's snapshot, as a backup or a report holds one. Valkey has no such thing."""
    if isinstance(store, OnValkey):
        yield
        return
    with store.connect() as db:
        is_postgres = isinstance(store, OnPostgres)
        db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ" if is_postgres else "BEGIN")
        db.execute("SELECT count(*) FROM agents").fetchall()
        yield


async def claim_ms(link, seconds):
    costs, end = [], trio.current_time() + seconds
    while trio.current_time() < end:
        began = time.perf_counter()
        claims = await link.do(ops.Claim(KIND, 1))
        costs.append(1000 * (time.perf_counter() - began))
        for claimed in claims:
            await link.do(ops.Write(claimed.lease, release=True))
        await trio.sleep(0.5)
    return statistics.median(costs)


def counters(store, workers):
    pages = ()
    if isinstance(store, OnPostgres):
        with store.connect() as db:
            pages = db.execute(PAGES).fetchone()
    return time.perf_counter(), turns_of(workers), *(each or 0 for each in pages)


def contents(store):
    rows, sizes = store.contents()
    unit = "keys" if isinstance(store, OnValkey) else "rows"
    counts = {f"{name}, {unit}": count for name, count in rows.items()}
    return counts | {f"{name}, MiB": round(size / 2**20, 1) for name, size in sizes.items()}


async def sample(store, workers, link, seconds):
    before = counters(store, workers)
    claim = await claim_ms(link, seconds)
    after = counters(store, workers)
    elapsed, turns, *pages = (now - was for now, was in zip(after, before, strict=True))
    figures = {"Turns a second": turns / elapsed, "A claim, wall ms": claim}
    if pages:
        every, of_claims, claims = pages
        figures["Pages for each turn"] = every / max(turns, 1)
        figures["Pages for each query of a queue"] = of_claims / claims
    return figures | contents(store)


async def drain(store, workers):
    turns, began = turns_of(workers, "stop"), time.perf_counter()
    while True:
        rows, _ = store.contents()
        if not any(rows.get(name) for name in ("agents", "agent", "handles", "handle")):
            break
        assert time.perf_counter() - began < LONGEST_DRAIN, f"The store still holds {rows}."
        await trio.sleep(0.5)
    print(f"{turns:,} turns ran. The last was gone {time.perf_counter() - began:.0f} s after them.")


async def watch(store, seconds, at_once):
    samples = {}
    async with running(store.url) as process, linked(process) as link:
        with ExitStack() as stack:
            command = [sys.executable, "-m", __spec__.name, "--worker", f"--at-once={at_once}"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers = [
                stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(WORKERS)
            ]
            for worker in workers:
                stack.callback(worker.kill)
                print(store.url, file=worker.stdin, flush=True)
            turns_of(workers)
            began = time.perf_counter()
            for period in PERIODS:
                with held_open(store) if period == "Held" else ExitStack():
                    for _ in range(SAMPLES):
                        figures = await sample(store, workers, link, seconds / SAMPLES)
                        samples[f"{period}, {time.perf_counter() - began:.0f} s"] = figures
            try:
                await drain(store, workers)
            finally:
                print_samples(samples | {"Stopped": contents(store)})


def print_samples(samples):
    names = dict.fromkeys(name for figures in samples.values() for name in figures)
    rows = [[name, *(figures.get(name) for figures in samples.values())] for name in names]
    print_table(["", *samples], [row for row in rows if len(set(row[1:])) > 1])
    print("What never changed is left out.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="the length of a period")
    parser.add_argument("--at-once", type=int, default=200, help="each process's open turns")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    add_choice_of_stores(parser)
    options = parser.parse_args()
    if options.worker:
        trio.run(work, input(), options.at_once)
        return
    stores = STORES | {"postgres": partial(STORES["postgres"], autovacuum_naptime=10)}
    for name in options.stores:
        print(f"## {name}\n", flush=True)
        with stores[name]() as store:
            trio.run(watch, store, options.seconds, options.at_once)


if __name__ == "__main__":
    main()
