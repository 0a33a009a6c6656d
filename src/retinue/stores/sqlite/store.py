"""The connection, its transactions, and the notices of other processes."""

import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
import trio

from retinue.errors import RetinueError
from retinue.stores import ops
from retinue.stores.ops import Missed, Notice, Op, Ready
from retinue.stores.sqlite import owners, senders
from retinue.stores.sqlite.tables import Tables
from retinue.stores.store import FORMAT, Store, Timing, too_new, unavailable, unreadable

T = TypeVar("T")

APPLICATION_ID = 0x52544E55  # "RTNU"

_POLL_SECONDS = 0.02
_SWEEP_SECONDS = 1.0
_BUSY_SECONDS = 2.0

_OPERATIONS: dict[type, Callable[[Tables, Any], Any]] = {
    ops.Post: senders.post,
    ops.Wait: senders.wait,
    ops.Unwait: senders.unwait,
    ops.Read: senders.read,
    ops.Abort: senders.abort,
    ops.Tell: senders.tell,
    ops.Pending: senders.pending,
    ops.Decide: senders.decide,
    ops.ReadJournal: senders.read_journal,
    ops.Delete: senders.delete,
    ops.Claim: owners.claim,
    ops.Renew: owners.renew,
    ops.Write: owners.write,
}


class SQLiteStore(Store):
    def __init__(self, path: str, timing: Timing, notify: Callable[[Notice], None]) -> None:
        super().__init__(timing, notify)
        self._path = path
        self._thread = trio.CapacityLimiter(1)  # our own, so that sync tools cannot hold us up
        self._swept = -math.inf
        self._version = self._last_notice = 0

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._call(self._connect)
        try:
            task_status.started()
            await self._listen()
        finally:
            with trio.CancelScope(shield=True):
                await self._call(self._db.close)

    async def execute(self, number: int, ops: Sequence[Op[Any]]) -> list[Any]:
        answers, notices = await self._call(self._execute, ops, self._now())
        for notice in notices:
            self.notify(notice)
        return answers

    async def _listen(self) -> None:
        while True:
            await trio.sleep(_POLL_SECONDS)
            with suppress(RetinueError):  # the next write reports it
                for notice in await self._call(self._poll):
                    self.notify(notice)

    def _now(self) -> float:
        return time.time()

    async def _call(self, work: Callable[..., T], *arguments: object) -> T:
        with self._translated():
            return await trio.to_thread.run_sync(work, *arguments, limiter=self._thread)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise unavailable(repr(self._path), error) from None
        except sqlite3.DatabaseError as error:
            raise unreadable(repr(self._path), error) from None

    def _connect(self) -> None:
        if self.durable and not os.path.exists(self._path):
            # Conversations are private, and SQLite gives its other files this one's mode.
            os.close(os.open(self._path, os.O_CREAT, 0o600))
        self._db = db = sqlite3.connect(
            self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._is_new()  # before anything is changed
            self._use_wal()
            db.execute("PRAGMA synchronous = FULL")
            with db:
                db.execute("BEGIN IMMEDIATE")
                if self._is_new():
                    schema = files(__package__).joinpath("schema.sql").read_text()
                    for statement in schema.split(";\n"):
                        db.execute(statement)
                    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    db.execute(f"PRAGMA user_version = {FORMAT}")
            self._last_notice = self._newest_notice()
        except BaseException:
            db.close()
            raise

    def _use_wal(self) -> None:
        """Processes that start together race for this, and SQLite does not wait here by itself."""
        give_up = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > give_up:
                    raise
                time.sleep(_POLL_SECONDS)

    def _is_new(self) -> bool:
        """Raises unless the file is empty, or is ours and of our format."""
        application, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application == APPLICATION_ID and version > FORMAT:
            raise too_new(repr(self._path), version)
        if tables and (application, version) != (APPLICATION_ID, FORMAT):
            raise unreadable(repr(self._path), "it holds other tables")
        return not tables

    def _execute(self, batch: Sequence[Op[Any]], now: float) -> tuple[list[Any], list[Notice]]:
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
                raise too_new(repr(self._path), version)
            tables = Tables(db, self.process, self.timing, now)
            answers = [_OPERATIONS[type(op)](tables, op) for op in batch]
            if now - self._swept >= _SWEEP_SECONDS and not tables.sweep():
                self._swept = now
        return answers, tables.notices

    def _poll(self) -> list[Notice]:
        (version,) = self._db.execute("PRAGMA data_version").fetchone()
        if version == self._version:
            return []
        seen, newest = self._last_notice, self._newest_notice()
        rows = self._db.execute(
            "SELECT CASE process WHEN ? THEN notice END FROM notices WHERE id > ? AND id <= ?",
            (self.process, seen, newest),
        ).fetchall()
        self._version, self._last_notice = version, newest
        ours = [msgspec.msgpack.decode(row[0], type=Notice) for row in rows if row[0]]
        return [*ours, Ready()] if len(rows) == newest - seen else [*ours, Missed()]

    def _newest_notice(self) -> int:
        sql = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'notices'"
        return int(self._db.execute(sql).fetchone()[0])


class MemoryStore(SQLiteStore):
    """The same tables with no file and no thread, on trio's clock. A lease here never runs out."""

    durable = False

    def __init__(self, retention: float, notify: Callable[[Notice], None]) -> None:
        super().__init__(":memory:", Timing(lease=math.inf, retention=retention), notify)

    async def _listen(self) -> None:
        await trio.sleep_forever()

    def _now(self) -> float:
        return trio.current_time()

    async def _call(self, work: Callable[..., T], *arguments: object) -> T:
        await trio.lowlevel.cancel_shielded_checkpoint()
        with self._translated():
            return work(*arguments)
