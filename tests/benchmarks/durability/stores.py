"""A new store of each kind that syncs every commit to disk, with gauges. They need Linux.

Each has a `url`, and says how many bytes it has `written`, its `size`, and the `server_seconds` of
CPU that it has used. `size_when_packed` leaves out the free space that later rows would use.
`contents` gives the rows and bytes of its parts.
"""

import os
import re
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psycopg

from tests.support.postgres import Postgres
from tests.support.valkey import Valkey


def field(name, report):
    return float(re.search(rf"^{name}:\s*(\S+)", report, re.MULTILINE)[1])


class OnSQLite:
    def __init__(self, folder):
        self.path = Path(folder, "bench.db")
        self.url = f"sqlite:///{self.path}"

    def connect(self):
        return closing(sqlite3.connect(self.path, timeout=60, isolation_level=None))

    def written(self):
        """All that this process has passed to write(): the log, and its checkpoints."""
        return field("wchar", Path("/proc/self/io").read_text())

    def size(self):
        return self.path.stat().st_size

    def size_when_packed(self):
        with self.connect() as db:
            db.execute("VACUUM")
        return self.size()

    def server_seconds(self):
        return 0

    def contents(self):
        with self.connect() as db:
            sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
            names = [name for (name,) in db.execute(sql).fetchall()]
            rows = {name: _count(db, name) for name in names}
            return rows, {"file": self.size(), "WAL": os.path.getsize(f"{self.path}-wal")}


class OnPostgres:
    def __init__(self, server):
        self.url = server.url()
        self._process = server.process

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, options="-c search_path=retinue,public")

    def _number(self, sql):
        with self.connect() as db:
            return float(db.execute(sql).fetchone()[0] or 0)

    def written(self):
        """Its log alone. Checkpoints write the tables' pages later."""
        return self._number("SELECT pg_current_wal_insert_lsn() - '0/0'")

    def size(self):
        return self._number(
            "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables "
            "WHERE schemaname = 'retinue'"
        )

    def size_when_packed(self):
        with self.connect() as db:
            db.execute("VACUUM FULL")
        return self.size()

    def server_seconds(self):
        """The first process's figures include those of its children that have ended."""
        pid, ticks = self._process.pid, 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                fields = path.read_text().rpartition(") ")[2].split()
                if pid in (int(path.parent.name), int(fields[1])):
                    ticks += sum(map(int, fields[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")

    def contents(self):
        sql = (
            "SELECT relname, relkind = 'r', pg_table_size(oid) FROM pg_class "
            "WHERE relnamespace = 'retinue'::regnamespace AND relkind IN ('r', 'i') ORDER BY 1"
        )
        with self.connect() as db:
            parts = db.execute(sql).fetchall()
            rows = {name: _count(db, name) for name, is_table, _ in parts if is_table}
        return rows, {name: size for name, _, size in parts}


def _count(db, table):
    return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


class OnValkey(Valkey):
    def written(self):
        return field("aof_current_size", self.command("INFO"))

    def size(self):
        return field("used_memory", self.command("INFO"))

    def size_when_packed(self):
        self.command("SCAN", 0, "COUNT", 10**6)  # A key that has expired is freed when it is read.
        return self.size()

    def server_seconds(self):
        report = self.command("INFO")
        return field("used_cpu_user", report) + field("used_cpu_sys", report)

    def contents(self):
        keys = Counter(key.split(":")[1] for key in self.command("KEYS", "*").split())
        return dict(sorted(keys.items())), {"memory": self.size()}


@contextmanager
def sqlite():
    with tempfile.TemporaryDirectory() as folder:
        yield OnSQLite(folder)


@contextmanager
def postgres(**settings):
    """It has the server's default settings, and counts statements."""
    with Postgres(fsync="on", shared_preload_libraries="pg_stat_statements", **settings) as server:
        server.query(server.url(), "CREATE EXTENSION pg_stat_statements")
        yield OnPostgres(server)


@contextmanager
def valkey():
    never_rewrite = ("--auto-aof-rewrite-percentage", 0)  # The log's size then counts the writes.
    with tempfile.TemporaryDirectory() as folder, OnValkey(folder, *never_rewrite) as server:
        yield server


STORES = {"postgres": postgres, "sqlite": sqlite, "valkey": valkey}


def add_choice_of_stores(parser, names=tuple(STORES)):
    parser.add_argument("--stores", nargs="+", choices=names, default=names)
