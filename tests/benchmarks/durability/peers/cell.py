"""Runs one workload on one contender, and prints its figures. The URLs come on standard input."""

import json
import sys
from functools import partial
from urllib.parse import urlsplit

import anyio
import psycopg

from tests.benchmarks.durability.peers.contenders import CONTENDERS
from tests.benchmarks.durability.peers.workloads import WORKLOADS

# Only a transaction that writes takes an id. The query runs in another database than it counts.
COUNTS = (
    "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::float8, coalesce(sum(calls), 0)::float8 "
    "FROM pg_stat_statements WHERE dbid = (SELECT oid FROM pg_database WHERE datname = %s)"
)


def server_counts(server, url):
    with psycopg.connect(server, autocommit=True) as db:
        commits, statements = db.execute(COUNTS, [urlsplit(url).path[1:]]).fetchone()
    return {"Commits": commits, "Statements": statements}


async def measure(contender, workload, server, url):
    counts = dict if contender.is_on_sqlite else partial(server_counts, server, url)
    async with contender.open(url) as calls:
        return await workload.run(calls, counts)


def main(name, workload):
    contender = CONTENDERS[name]
    arguments = contender, WORKLOADS[workload], *json.load(sys.stdin)
    print(json.dumps(anyio.run(measure, *arguments, backend=contender.loop)))


if __name__ == "__main__":
    main(*sys.argv[1:])
