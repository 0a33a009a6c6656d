"""Fills a store with many conversations quickly, as copies of a few that real turns wrote.

They were last changed at even intervals over ten times the retention period, so the latest tenth
still have their handles and events. Their ids are random, as users' are, and so are their places in
the indexes. A caller has about 50. One more caller has 6,000, which are the oldest of all.
"""

import random
import time
from contextlib import suppress
from typing import NamedTuple

import trio
from msgspec.structs import replace

from retinue import RetinueError, Supervisor
from retinue.durable.names import agent_name
from retinue.stores import ops
from retinue.stores.store import RETENTION
from tests.benchmarks.durability.stores import OnPostgres, OnSQLite
from tests.benchmarks.durability.workload import KIND, converse, host
from tests.stores.processes import running

KINDS = {KIND: 0.8, "billing": 0.15, "sales": 0.05}
FAILED = 0.03
PER_CALLER = 50
DORMANT, DORMANT_HAS = "dormant/", 6000


class Copy(NamedTuple):
    agent: str
    original: str
    handle: str
    since: int
    expires_at: int | None
    """`None` if its handle has expired and gone."""


def copies(count):
    """The oldest first."""
    chance, now, retention = random.Random(count), time.time_ns() // 1000, RETENTION * 10**6
    made = []
    for number, kind in enumerate(chance.choices([*KINDS], KINDS.values(), k=count)):
        caller = f"user{chance.randrange((count - DORMANT_HAS) // PER_CALLER)}/"
        if number < DORMANT_HAS:
            kind, caller = KIND, DORMANT
        since = now - 10 * retention * (count - number) // count
        made.append(
            Copy(
                f"{kind}/{caller[:-1]}%2F{chance.randbytes(8).hex()}",
                agent_name(kind, "failed" if chance.random() < FAILED else "done"),
                chance.randbytes(12).hex(),
                since,
                since + retention if since + retention > now else None,
            )
        )
    return made


async def write_originals(url):
    async with Supervisor(store=url) as s:
        for kind in KINDS:
            host(s, kind=kind)
            await converse(s.address(kind, "done"), 1)
            with suppress(RetinueError):
                await s.address(kind, "failed").ask("This is no order's number.")


async def fill(store, made):
    await write_originals(store.url)
    names = sorted({copy.original for copy in made})
    if isinstance(store, OnPostgres):
        await trio.to_thread.run_sync(copy_in_postgres, store, made)
    elif isinstance(store, OnSQLite):
        await trio.to_thread.run_sync(copy_in_sqlite, store, made)
    else:
        await import_into_valkey(store, names, made)
    async with running(store.url) as process:
        await process.batch(*map(ops.Delete, names))


COPIES = "copies (agent TEXT, original TEXT, handle TEXT, since BIGINT, expires_at BIGINT)"
OF_AGENT = "o.agent = c.original"
OF_HANDLE = "o.handle = (SELECT latest FROM agents WHERE agent = c.original)"
IS_KEPT = "c.expires_at IS NOT NULL"

# For each table, these are the rows that are copied, and the columns that differ in a copy.
TABLES = {
    "events": (f"{OF_HANDLE} AND {IS_KEPT}", {"handle": "handle"}),
    "handles": (
        f"{OF_AGENT} AND {IS_KEPT}",
        {"handle": "handle", "agent": "agent", "expires_at": "expires_at"},
    ),
    "turns": (OF_AGENT, {"agent": "agent", "handle": "handle"}),
    "agents": (OF_AGENT, {"agent": "agent", "latest": "handle", "since": "since"}),
}


def multiply(db):
    """Rows go in by age, so they lie where a store that had grown this way would have them."""
    for table, (rows, differing) in TABLES.items():
        columns = [each[0] for each in db.execute(f"SELECT * FROM {table} LIMIT 0").description]
        values = [f"c.{differing[name]}" if name in differing else f"o.{name}" for name in columns]
        db.execute(
            f"INSERT INTO {table} SELECT {', '.join(values)} "
            f"FROM copies AS c CROSS JOIN {table} AS o WHERE {rows} ORDER BY c.since"
        )


def copy_in_postgres(store, made):
    with store.connect() as db:
        db.execute("CREATE TEMPORARY TABLE " + COPIES.replace("TEXT", 'TEXT COLLATE "C"'))
        with db.cursor().copy("COPY copies FROM STDIN") as rows:
            for copy in made:
                rows.write_row(copy)
        db.execute("CREATE INDEX ON copies (since); ANALYZE; SET jit = off")
        multiply(db)
        db.execute("VACUUM ANALYZE")  # Autovacuum would have done so by now.
        db.execute("CHECKPOINT")


def copy_in_sqlite(store, made):
    with store.connect() as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -2000000; BEGIN")
        db.execute(f"CREATE TEMPORARY TABLE {COPIES}")
        db.executemany("INSERT INTO copies VALUES (?, ?, ?, ?, ?)", made)
        db.execute("CREATE INDEX copies_by_age ON copies (since)")
        multiply(db)
        db.execute("COMMIT")


async def import_into_valkey(server, names, made):
    def stored(copy):
        original = originals[copy.original]
        turns = [replace(turn, handle=copy.handle) for turn in original.turns]
        handles = [
            replace(handle, handle=copy.handle, expires_at=copy.expires_at)
            for handle in original.handles
            if copy.expires_at
        ]
        return replace(original, agent=copy.agent, since=copy.since, turns=turns, handles=handles)

    async with running(server.url) as process:
        originals = dict(zip(names, await process.batch(*map(ops.Export, names)), strict=True))
        for start in range(0, len(made), 500):
            imports = [ops.Import(stored(copy)) for copy in made[start : start + 500]]
            assert all(await process.batch(*imports))
