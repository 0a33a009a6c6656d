"""Opening a file: its settings, its format, and what its errors mean."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path

from retinue.stores.store import FORMAT, too_new, unavailable, unreadable

APPLICATION_ID = 0x52544E55  # "RTNU"
MEMORY = ":memory:"
LOCKED = "End the program that holds its write lock."

_BUSY_SECONDS = 2.0
_WAYS_OUT = {
    sqlite3.SQLITE_BUSY: LOCKED,
    sqlite3.SQLITE_FULL: "Free some space.",
    sqlite3.SQLITE_READONLY: "Let this user write to the file and its folder.",
    sqlite3.SQLITE_CANTOPEN: "Name a file in a folder that this user may write to.",
}


def connect(path: str) -> sqlite3.Connection:
    if path != MEMORY:
        # Conversations are private, and SQLite gives its other files this one's mode.
        with suppress(FileExistsError):
            Path(path).touch(0o600, exist_ok=False)
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        _is_new(db, path)  # before anything is changed
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        with db:
            db.execute("BEGIN IMMEDIATE")
            if _is_new(db, path):
                _create_tables(db)
    except BaseException:
        db.close()
        raise
    return db


def _is_new(db: sqlite3.Connection, path: str) -> bool:
    """Raises unless the file is empty, or is ours and of our format."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application == APPLICATION_ID and version > FORMAT:
        raise too_new(repr(path), version)
    if tables and (application, version) != (APPLICATION_ID, FORMAT):
        raise unreadable(repr(path), "it holds other tables")
    return not tables


def _create_tables(db: sqlite3.Connection) -> None:
    # Not executescript(), which would commit first and so give up the lock.
    for statement in files(__package__).joinpath("schema.sql").read_text().split(";\n"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT}")


@contextmanager
def translated(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unavailable(repr(path), f"{error}. {_WAYS_OUT[sqlite3.SQLITE_CANTOPEN]}") from None
    except sqlite3.OperationalError as error:
        way_out = _WAYS_OUT.get(error.sqlite_errorcode & 0xFF, "Check the file and its disk.")
        raise unavailable(repr(path), f"{error}. {way_out}") from None
    except sqlite3.DatabaseError as error:
        raise unreadable(repr(path), error) from None
