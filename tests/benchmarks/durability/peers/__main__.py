"""The same durable turns on Retinue, DBOS and LangGraph, on one PostgreSQL server.

    pip install dbos langgraph langgraph-checkpoint-postgres 'psycopg[pool]'
    python -m tests.benchmarks.durability.peers

Set RETINUE_POSTGRES_BIN, and it starts a server with the default settings. Or give the URL of an
idle one that has loaded pg_stat_statements, as a user who may create databases. Each figure comes
from a new process on a new database. The contenders take turns, and the median round counts.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psycopg

from tests.benchmarks.durability.peers.contenders import CONTENDERS
from tests.benchmarks.durability.peers.workloads import WORKLOADS
from tests.benchmarks.durability.stores import postgres
from tests.benchmarks.durability.tables import print_table, shown
from tests.benchmarks.peers.sandbox import QUIET_ENV


@contextmanager
def new_store(server, contender):
    if contender.is_on_sqlite:
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/bench.db"
        return
    name = f"bench_{secrets.token_hex(8)}"
    with psycopg.connect(server, autocommit=True) as db:
        db.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        db.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            db.execute(f"DROP DATABASE {name} WITH (FORCE)")


def run_cell(python, server, name, workload):
    """The URLs may hold a password, and so stay out of the command line."""
    with new_store(server, CONTENDERS[name]) as url:
        output = subprocess.check_output(
            [python, "-m", f"{__package__}.cell", name, workload],
            input=json.dumps([server, url]),
            env=os.environ | QUIET_ENV,
            text=True,
        )
    return json.loads(output.splitlines()[-1])


def rows_for(workload, rounds):
    """`rounds` has each contender's figures from each round."""

    def across(figure, summarize=statistics.median):
        columns = ([each[figure] for each in runs if figure in each] for runs in rounds.values())
        return [summarize(column) if column else None for column in columns]

    headline, *others = dict.fromkeys(key for runs in rounds.values() for key in runs[0])
    medians, contenders = across(headline), [CONTENDERS[name] for name in rounds]
    yield f"**{workload.title}**, {headline}", *medians
    pairs = list(zip(contenders, medians, strict=True))
    if peers := [median for contender, median in pairs if contender.is_peer and median]:
        best = workload.better(peers)
        ratios = [f"**{it / best:.2f}**" if it and not each.is_peer else None for each, it in pairs]
        yield "Times the better peer's", *ratios
    yield "Range", *across(headline, lambda column: f"{shown(min(column))} to {shown(max(column))}")
    for figure in others:
        yield figure, *across(figure)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("server", nargs="?", help="a PostgreSQL URL")
    parser.add_argument("--python", default=sys.executable, help="one that has the peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    options, rows = parser.parse_args(), []
    with ExitStack() as stack:
        server = options.server or stack.enter_context(postgres()).url
        for workload in options.workloads:
            rounds = {name: [] for name in options.contenders}
            for _ in range(options.rounds):
                for name, runs in rounds.items():
                    runs.append(run_cell(options.python, server, name, workload))
                    print(workload, name, *map(shown, runs[-1].values()), file=sys.stderr)
            rows += rows_for(WORKLOADS[workload], rounds)
    print_table(["", *(CONTENDERS[name].title for name in options.contenders)], rows)


if __name__ == "__main__":
    main()
