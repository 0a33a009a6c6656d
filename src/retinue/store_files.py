"""Telling a store's files from others, so that nothing but SQLite opens them.

To close any descriptor of a file drops all of this process's locks on it, SQLite's included, and
the database can then be corrupted. So every path that a user or a model names is checked here.
"""

import os
import re
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from retinue.checks import invalid

STORE_FILE = "belongs to a store, or to another database in use, and to open it could damage it."
APPLICATION_ID = 0x52544E55  # This spells "RTNU" in the header of a SQLite store.
_WAL_STARTS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")

_locked_files: list[tuple[int, int]] = []
_opening = threading.Lock()


@contextmanager
def kept_closed(path: str | os.PathLike[str]) -> Iterator[None]:
    """Have `is_store_file` know, without opening it, a file that SQLite is about to lock.

    A missing file is made. Conversations are private, and SQLite gives its other files this mode.
    """
    with _opening:
        if not os.path.exists(path):
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        _locked_files.append(identity := identity_of(path))
    try:
        yield
    finally:
        _locked_files.remove(identity)


def close_unless_kept(descriptor: int, identity: tuple[int, int]) -> bool:
    """Close it unless its file is `kept_closed`, as by another thread, and say whether it did."""
    with _opening:
        if is_free := identity not in _locked_files:
            os.close(descriptor)
    return is_free


def identity_of(path: str | os.PathLike[str]) -> tuple[int, int]:
    """What all the names of one file have in common."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def is_store_file(path: str | os.PathLike[str]) -> bool:
    """Whether it is, or would be, a file of any process's store or of a database in use.

    Ask this before opening any path that a user or a model has named.
    """
    real = os.path.realpath(path)
    database = re.sub(r"(?i)-(wal|shm|journal)$", "", real)
    return _is_database(database) or (database != real and _is_database(real))


def _is_database(path: str) -> bool:
    with _opening:
        try:
            if not stat.S_ISREG((status := os.stat(path)).st_mode):
                return False
            if (status.st_dev, status.st_ino) in _locked_files:
                return True
            # The host program may have locks on this one, and a young store's header is in its WAL.
            if os.path.exists(f"{path}-shm") and os.path.exists(f"{path}-wal"):
                return True
            with open(path, "rb", buffering=0) as file:
                header = file.read(72)
                file.seek(0)  # On macOS, /dev/stdin shares its position with all who open it.
        except OSError:
            return False
    is_ours = header.startswith(b"SQLite format 3\0") and header[68:] == APPLICATION_ID.to_bytes(4)
    return is_ours or header.startswith(_WAL_STARTS)


def check_not_store(path: str | os.PathLike[str]) -> None:
    if is_store_file(path):
        raise invalid(f"{os.fspath(path)!r} {STORE_FILE} Name another file.")
