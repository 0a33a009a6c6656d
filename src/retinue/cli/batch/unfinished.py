"""The rows that have begun and have no good result, kept so that none repeats its tool calls.

A private folder beside the results holds an empty file for each, named after its conversation and
its attempt. The file is made before the row is sent, and removed once it may start afresh. Unless
`--store` names another, the store with those conversations lies in the folder too.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import chain, count, filterfalse
from pathlib import Path
from typing import NamedTuple

from retinue.checks import invalid
from retinue.cli.batch.results import Row, Sheet
from retinue.errors import RetinueError

_MARK = re.compile(r"(row-(\d+)-[0-9a-f]{8}([0-9a-f]{16})(?:_\d+)?)\.(\d+)")
_OWN_STORE = "rows.db"
_PLACE = "place"


class Attempt(NamedTuple):
    id: str  # of the conversation
    number: int  # how many attempts have ended before this one


class Unfinished:
    """With no `store`, it keeps nothing."""

    def __init__(self, out: Path, sheet: Sheet, store: str | None, has_tools: bool) -> None:
        self._folder = out.absolute().with_name(f"{out.name}.unfinished")
        self._sheet = sheet
        self._batch = sha256(os.fsencode(out.absolute())).hexdigest()[:8]
        self.has_own_store = store is None and (has_tools or any(self._marks()))
        own = str(self._folder / _OWN_STORE).replace("%", "%25").replace("?", "%3F")
        self.store = f"sqlite:///{own}" if self.has_own_store else store

    @contextmanager
    def kept(self, place: str) -> Iterator[None]:
        """Hold the lock on the results, and leave the store, within this.

        `place` names the team and the folder that it acts on, or is empty if it acts on none.
        """
        record = self._folder / _PLACE
        before = os.fsdecode(record.read_bytes()) if record.exists() else ""
        if not any(self._marks()):
            self.discard()
        elif (self._folder / _OWN_STORE).exists() != self.has_own_store:
            fix = "Add the same --store" if self.has_own_store else "Drop --store"
            raise self._refusal(f"in another store. {fix}")
        elif before and place and before != place:
            raise self._refusal(f"with {before}. Run that team from that folder")
        if self.store is None:
            yield
            return
        self._folder.mkdir(0o700, exist_ok=True)
        (self._folder / ".gitignore").write_text("*\n")
        record.write_bytes(os.fsencode(place))
        try:
            yield
        finally:
            if not any(self._marks()):
                self.discard()

    def _refusal(self, where_and_fix: str) -> RetinueError:
        return invalid(
            f"Some rows are unfinished {where_and_fix} to let them go on. To start them again, "
            f"and repeat their tool calls, remove {self._folder}."
        )

    def discard(self) -> None:
        """Remove the folder, but nothing that someone else has put in it."""
        ours = [*(mark[0] for mark in self._marks()), ".gitignore", _PLACE]
        ours += [f"{_OWN_STORE}{ending}" for ending in ("-wal", "-shm", "")]
        with suppress(OSError):
            for name in ours:
                (self._folder / name).unlink(missing_ok=True)
            self._folder.rmdir()

    def match(self) -> list[Attempt]:
        """Give each attempt to a waiting row with its prompt, and return those that have none."""
        marks = sorted(self._marks(), key=lambda mark: int(mark[2]))
        for in_place in (True, False):  # among rows with the same prompt, as results are matched
            marks = [
                mark
                for mark in marks
                if not self._sheet.assign(mark[3], int(mark[2]) if in_place else None, mark[0])
            ]
        return [_attempt(mark[0]) for mark in marks]

    def begin(self, row: Row) -> Attempt:
        """A new id is the same in every run, so a turn is rejoined even if its file is lost."""
        if name := self._sheet.assigned_to(row):
            attempt = _attempt(name)
        else:
            id = f"row-{row.number}-{self._batch}{row.fingerprint[:16]}"
            ids = chain([id], (f"{id}_{twin}" for twin in count(1)))
            # A row with the same prompt may have moved from this number, with its id.
            attempt = Attempt(next(filterfalse(self._sheet.is_assigned, ids)), 0)
        self.mark(attempt)
        return attempt

    def mark(self, attempt: Attempt) -> None:
        if self.store is not None:
            self._file(attempt).touch()

    def end(self, attempt: Attempt) -> Attempt:
        """The row's next attempt will go on in this one's conversation."""
        following = attempt._replace(number=attempt.number + 1)
        self._file(attempt).replace(self._file(following))
        return following

    def forget(self, attempt: Attempt) -> None:
        if self.store is not None:
            self._file(attempt).unlink(missing_ok=True)

    def _file(self, attempt: Attempt) -> Path:
        return self._folder / f"{attempt.id}.{attempt.number}"

    def _marks(self) -> Iterator[re.Match[str]]:
        if self._folder.is_dir():
            with os.scandir(self._folder) as files:
                yield from filter(None, (_MARK.fullmatch(file.name) for file in files))


def _attempt(name: str) -> Attempt:
    id, _, number = name.partition(".")
    return Attempt(id, int(number))
