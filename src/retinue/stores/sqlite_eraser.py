"""Removes from a SQLite file the bytes that deleted rows leave in it."""

import os
import sqlite3
import struct
import threading
from collections.abc import Iterable, Iterator

from retinue.store_files import close_unless_kept, identity_of

_CHECKPOINT_SECONDS = 0.05  # It is short, because all writers wait for as long.
_CHUNK_BYTES = 2**20
_LEAVES = (0x0A, 0x0D)  # A page that holds an index's or a table's rows starts with one of these.


def begin_counting_erasures(db: sqlite3.Connection) -> None:
    """A file has this table only if all that was ever freed in it has been overwritten."""
    db.execute("CREATE TABLE IF NOT EXISTS erasures AS SELECT 0 AS count")


def vacuum(db: sqlite3.Connection) -> None:
    """Remove what was freed with `secure_delete` off."""
    db.execute("VACUUM")
    begin_counting_erasures(db)


# These are the erasers' descriptors. To close one would drop SQLite's locks, so it stays open until
# nothing uses its file. The key has the process's id too, since a forked child would otherwise
# share its parent's position in the file.
_descriptors: dict[tuple[int, tuple[int, int]], int] = {}
_seeking = threading.Lock()


class Eraser:
    """Removes the copies of deleted rows that `secure_delete` leaves.

    Old versions of pages stay in the WAL. And when SQLite moves rows between pages, it leaves their
    bytes in the unused middle of a page, where no later delete reaches them. Only `VACUUM` would,
    but that holds the write lock for as long as it takes to copy the store, and leases would lapse.
    So this zeroes those unused bytes itself. See https://sqlite.org/fileformat2.html#b_tree_pages.
    """

    def __init__(self, db: sqlite3.Connection, path: str) -> None:
        self._db = db
        self._path = os.path.realpath(path)
        self._identity = identity_of(path)
        self._key = os.getpid(), self._identity
        self._page_size = 0

    def prepare(self) -> bool:
        """Bring the main file up to date, and say whether other connections allowed that."""
        db = self._db
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'erasures'").fetchall():
            vacuum(db)
        (self._page_size,) = db.execute("PRAGMA page_size").fetchone()
        return self._empty_wal()

    def find(self) -> list[int]:
        """Where the pages with leftovers start. This takes no lock, and may run beside writes."""
        found: list[int] = []
        for start in range(0, os.fstat(self._descriptor()).st_size, _CHUNK_BYTES):
            chunk = self._read(start, _CHUNK_BYTES)
            found += (start + page for page, _, _ in self._leftovers(chunk))
        return found

    def zero(self, pages: Iterable[int]) -> bool:
        """Overwrite their leftovers, and say whether other connections allowed that."""
        if not self._empty_wal():
            return False
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            # With the write lock and an empty WAL, the main file is whole and cannot change.
            if os.path.getsize(f"{self._path}-wal"):
                return False
            descriptor = self._descriptor()
            for page in pages:
                for _, start, end in self._leftovers(self._read(page, self._page_size)):
                    with _seeking:
                        os.lseek(descriptor, page + start, os.SEEK_SET)
                        os.write(descriptor, bytes(end - start))
            os.fsync(descriptor)
            # A cached page would bring its leftovers back. A commit has the others drop theirs.
            db.execute("PRAGMA shrink_memory")
            db.execute("UPDATE erasures SET count = count + 1")
        return True

    def close(self) -> None:
        """Call this after the connection has closed. The last one to close removes `-shm`."""
        with _seeking:
            is_unused = self._key in _descriptors and not os.path.exists(f"{self._path}-shm")
            if is_unused and close_unless_kept(_descriptors[self._key], self._identity):
                del _descriptors[self._key]

    def _empty_wal(self) -> bool:
        (usual,) = self._db.execute("PRAGMA busy_timeout").fetchone()
        self._db.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_SECONDS * 1000:.0f}")
        try:
            return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {usual}")

    def _leftovers(self, chunk: bytes) -> Iterator[tuple[int, int, int]]:
        """The start of each page whose unused bytes are not all zero, and their range."""
        size = self._page_size
        zeroes = memoryview(bytes(size))
        # Other pages start with a page's number, which only in a vast file looks like one of these.
        leaves = [each for each in _LEAVES if each << 24 > os.path.getsize(self._path) // size]
        for page in range(0, len(chunk) - size + 1, size):
            if chunk[page] in leaves:
                cells, content = struct.unpack_from(">HH", chunk, page + 3)
                start, end = page + 8 + 2 * cells, page + (content or 65536)
                if start < end <= page + size and not chunk.startswith(
                    zeroes[: end - start], start
                ):
                    yield page, start, end

    def _read(self, start: int, size: int) -> bytes:
        descriptor = self._descriptor()
        with _seeking:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size)

    def _descriptor(self) -> int:
        with _seeking:
            if self._key not in _descriptors:
                if identity_of(self._path) != self._identity:
                    raise FileNotFoundError("another file has taken its place")
                flags = os.O_RDWR | getattr(os, "O_BINARY", 0)
                _descriptors[self._key] = os.open(self._path, flags)
            return _descriptors[self._key]
