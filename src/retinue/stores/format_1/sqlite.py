"""The tables of format 1 in a SQLite file, and their migration.

The migration is a part of the transaction that makes the new tables. So a kill leaves format 1, and
a second process waits for the write lock and then finds format 2. A process of format 1 reads the
format in each of its transactions, and so writes nothing afterwards.
"""

import os
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import trio

from retinue.stores.format_1.reading import PAGE, PAGE_BYTES, Leases, OldAgent, Upgrade
from retinue.stores.ops import Control, Request, StoredAgent, StoredHandle

_TABLES = ("agents", "handles", "journal", "events", "items", "tokens")
_INDEXES = ("agents_leased", "agents_waiting", "handles_inbox", "handles_expiry", "items_approvals")
_TOUCH_SECONDS = 0.1


class LeasedError(Exception):
    def __init__(self, leases: Leases) -> None:
        self.leases = leases


class OldTables:
    """During a migration their names have a `prefix`."""

    def __init__(self, db: sqlite3.Connection, prefix: str = "") -> None:
        self._db = db
        self._prefix = prefix
        self._now = round(time.time() * 1e6)
        [(self._last_item,)] = self._rows("SELECT max(rowid) FROM {}items")

    def _rows(self, sql: str, *values: object) -> list[Any]:
        return self._db.execute(sql.format(self._prefix), values).fetchall()

    def leases(self) -> Leases:
        sql = "SELECT max(due) FROM {0}agents WHERE token IS NOT NULL AND due > ?"
        [row] = self._rows(f"SELECT ({sql}), max(last) FROM {{0}}tokens", time.time())
        return Leases(*row)

    def names_after(self, name: str) -> list[str]:
        sql = "SELECT agent FROM {}agents WHERE agent > ? ORDER BY agent LIMIT ?"
        return [name for (name,) in self._rows(sql, name, PAGE)]

    def read(self, names: list[str]) -> list[OldAgent | None]:
        found, size = [], 0
        for name in names:
            found.append(old := self._agent(name))
            if (size := size + (old.size if old else 0)) >= PAGE_BYTES:
                break
        return found

    def _agent(self, name: str) -> OldAgent | None:
        sql = "SELECT kind, owner, due, length FROM {}agents WHERE agent = ?"
        if not (found := self._rows(sql, name)):
            return None
        [(queue, owner, due, length)] = found
        since = None if due is None else min(self._now, round(due * 1e6))
        sql = "SELECT CAST(entry AS BLOB) FROM {}journal WHERE agent = ? ORDER BY position"
        journal = [entry for (entry,) in self._rows(sql, name)]
        if len(journal) < length:  # What is missing stays as unreadable as it was.
            journal.append(b"")
        sql = (
            "SELECT seq, handle, state, fingerprint, expires, CAST(outcome AS BLOB) FROM {}handles "
            "WHERE agent = ? AND (expires IS NULL OR expires > ?) ORDER BY seq"
        )
        rows = self._rows(sql, name, self._now / 1e6)
        handles = [self._handle(row, since or self._now) for row in rows]
        queue = None if due is None else queue
        return OldAgent(name, self._now, journal, handles, queue, since, owner is not None)

    def _handle(self, row: Any, sent_at: int) -> StoredHandle:
        seq, id, state, fingerprint, expires, outcome = row
        sql = "SELECT CAST(event AS BLOB) FROM {}events WHERE seq = ? ORDER BY position"
        events = [event for (event,) in self._rows(sql, seq)]
        items = defaultdict(list)
        sql = "SELECT role, name, CAST(data AS BLOB), rowid FROM {}items WHERE handle = ?"
        for role, *item in self._rows(f"{sql} ORDER BY rowid", id):
            items[role].append(item)
        sent = {name: data for name, data, _ in items["payload"]}
        # Approvals had only an order, so they are given the times just before now.
        start, approvals = self._now - (self._last_item or 0), items["approval"]
        return StoredHandle(
            id, 0, state, fingerprint, sent_at,
            expires_at=None if expires is None else round(min(expires, 2**33) * 1e6),
            outcome=outcome,
            events=events,
            payload=sent.get(""),
            tried=sent.get("again"),
            again=next((data for _, data, _ in items["again"]), None),
            notes=[data for _, data, _ in items["note"]],
            controls=[Control(name, data) for name, data, _ in items["control"]],
            requests=[Request(name, "approval", data, start + at) for name, data, at in approvals],
            owned=sorted(name for name, _, _ in items["owned"]),
        )  # fmt: skip


class SQLiteReader:
    """A `reading.Reader`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._tables = OldTables(db)

    async def leases(self) -> Leases:
        return await trio.to_thread.run_sync(self._tables.leases)

    async def version(self) -> object:
        return await trio.to_thread.run_sync(self._db.execute("PRAGMA data_version").fetchall)

    async def names(self) -> AsyncGenerator[list[str]]:
        names = [""]
        while names := await trio.to_thread.run_sync(self._tables.names_after, names[-1]):
            yield names

    async def read(self, names: list[str]) -> list[OldAgent | None]:
        return await trio.to_thread.run_sync(self._tables.read, names)


def set_aside(db: sqlite3.Connection) -> None:
    """Make room for the new tables, or raise `LeasedError`."""
    if (leases := OldTables(db).leases()).end is not None:
        raise LeasedError(leases)
    for index in _INDEXES:
        db.execute(f"DROP INDEX {index}")
    for table in _TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    db.execute("CREATE INDEX old_handles_by_agent ON old_handles (agent)")
    db.execute("DROP TABLE notices")


def move(
    db: sqlite3.Connection, upgrade: Upgrade, add: Callable[[list[StoredAgent]], None]
) -> None:
    """Pass each conversation that was set aside to `add`, and remove the old tables."""
    tables, last = OldTables(db, "old_"), ""
    while names := tables.names_after(last):
        trio.from_thread.check_cancelled()
        page = tables.read(names)
        add([upgrade(old) for old in page if old])
        last = names[len(page) - 1]
    # Without `erasures`, the eraser knows that freed pages may hold text. Format 1 left such too.
    db.execute("DROP TABLE IF EXISTS erasures")
    db.execute("PRAGMA secure_delete = OFF")
    for table in _TABLES:
        db.execute(f"DROP TABLE old_{table}")
    db.execute("PRAGMA secure_delete = ON")


@contextmanager
def showing_life(path: str) -> Iterator[None]:
    """Keep the time of the WAL fresh, so that other processes go on waiting for the lock."""

    def touch() -> None:
        while not has_ended.wait(_TOUCH_SECONDS):
            with suppress(OSError):
                os.utime(f"{path}-wal")

    has_ended = threading.Event()
    threading.Thread(target=touch, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
