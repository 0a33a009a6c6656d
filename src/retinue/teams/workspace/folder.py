"""The one folder that the file tools may touch. Every path passes through `Folder.locate`."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

import trio

from retinue.messages.decoding import decode
from retinue.tools.tool import CallFailed

MAX_FILE_BYTES = 32 * 2**20

# What programs make. A walk leaves these out unless it starts inside one.
_GENERATED = frozenset(
    {".git", ".hg", ".svn", ".venv", "venv", "node_modules", "__pycache__", ".tox"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache"}
)
_PRIVATE = frozenset({".env", ".env.local"})  # which a search for "key" must not send to a model


class Folder:
    """Its methods block, and belong in one of trio's threads."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def locate(self, name: str) -> Path:
        """The real path, after every link, if that is inside the folder."""
        try:
            path = Path(os.path.realpath(self.root / name, strict=False))
            # `realpath` gives up at a loop of links, and leaves the rest of the name unresolved.
            is_real = not any(map(os.path.islink, (path, *path.parents)))
        except ValueError:
            raise CallFailed(f"{name!r} is not a valid path.") from None
        if not (is_real and path.is_relative_to(self.root)):
            raise CallFailed(f"{name!r} does not lead to a place inside the folder.")
        return path

    def walk(self, name: str) -> Iterator[str]:
        """The files at or below `name`, in order. It does not descend through links."""
        start = self.locate(name)
        if not stat.S_ISDIR(start.stat().st_mode):
            yield start.relative_to(self.root).as_posix()
        for parent, folders, files in os.walk(start):
            folders[:] = sorted(set(folders) - _GENERATED)
            above = Path(parent).relative_to(self.root)
            trio.from_thread.check_cancelled()
            for file in sorted(set(files) - _PRIVATE):
                trio.from_thread.check_cancelled()
                yield (above / file).as_posix()

    def read(self, name: str) -> bytes:
        path = self.locate(name)
        _check_regular(name, path)
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise CallFailed(f"{name!r} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
        return data

    def lines(self, name: str) -> list[str]:
        try:
            text = decode(self.read(name))
        except ValueError:
            raise CallFailed(f"{name!r} is not a text file.") from None
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text.removesuffix("\n").split("\n") if text else []

    def write(self, name: str, data: bytes) -> None:
        """A crash leaves the old content or the new, and a hard link carries neither outside."""
        path = self.locate(name)
        if exists := path.exists():
            _check_regular(name, path)
            if not os.access(path, os.W_OK):
                raise CallFailed(f"{name!r} is read-only.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".retinue-{os.urandom(8).hex()}")
        try:
            with draft.open("xb") as file:
                if exists:
                    draft.chmod(stat.S_IMODE(path.stat().st_mode))
                file.write(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _check_regular(name: str, path: Path) -> None:
    """To open a pipe or a device could block for ever."""
    if stat.S_ISDIR(mode := path.stat().st_mode):
        raise CallFailed(f"{name!r} is a folder. Name a file in it.")
    if not stat.S_ISREG(mode):
        raise CallFailed(f"{name!r} is not a regular file.")
