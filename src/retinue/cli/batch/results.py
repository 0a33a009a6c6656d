"""What a result depends on, and so whether a later run may reuse it."""

import codecs
import json
import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Annotated, Any, NamedTuple

import msgspec

from retinue.agents.results import Ok, Result
from retinue.checks import check_not_store, invalid, kept_closed
from retinue.cli.batch.template import Entry
from retinue.cli.target import Target
from retinue.cli.terminal import as_text, count, note
from retinue.errors import FailureError, RetinueError, TaskError, text_of
from retinue.messages.failures import ModelFailure
from retinue.messages.text import to_json
from retinue.messages.usage import Usage


def fingerprinter(target: Target) -> Callable[[str], str]:
    """A digest of a row's prompt and of the team's instructions.

    Models, limits and budgets are left out, because people change those to finish the rows that
    failed. Results files keep these digests, so the recipe must never change.
    """
    instructions = [
        [role.name, role.member.description, role.member.system, role.member.output]
        + [sorted(role.tool_names), sorted(role.member.mcp)]
        + [sorted(role.links(key)) for key in ("subagents", "peers", "handoffs")]
        for role in target.roles
    ] or [[target.team.main]]  # of a function, only the name can be seen
    team = sha256(json.dumps(instructions, sort_keys=True).encode()).digest()
    return lambda prompt: sha256(team + prompt.encode()).hexdigest()[:32]


# FOLD: Every row and its result so far, in a temporary database, so that memory stays constant.

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, fingerprint TEXT, input TEXT, prompt TEXT, fault TEXT
);
CREATE TABLE wanted (fingerprint TEXT, number INTEGER, PRIMARY KEY (fingerprint, number))
    WITHOUT ROWID;
CREATE TABLE lines (number INTEGER PRIMARY KEY, line BLOB);
CREATE TABLE attempts (number INTEGER PRIMARY KEY, name TEXT UNIQUE);
"""


class Row(NamedTuple):
    number: int
    fingerprint: str
    input: str  # JSON
    prompt: str
    fault: str


class Sheet:
    """`done` of its `total` rows have a good result from an earlier run."""

    def __init__(self) -> None:
        self.total = self.done = 0
        # With no name, it is a file that goes with the process. One thread uses it at a time.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_SCHEMA)

    def fill(self, entries: Iterable[Entry], fingerprint: Callable[[str], str]) -> None:
        rows = (
            Row(number, "" if fault else fingerprint(prompt), to_json(input), prompt, fault)
            for number, (input, prompt, _, fault) in enumerate(entries, 1)
        )
        self.total = self._db.executemany("INSERT INTO rows VALUES (?,?,?,?,?)", rows).rowcount
        self._db.execute("INSERT INTO wanted SELECT fingerprint, number FROM rows ORDER BY 1, 2")

    def claim(self, fingerprint: str, number: int | None) -> Row | None:
        """Count as done a row that an earlier result fits: the row `number`, or else any."""
        found = self._db.execute(
            "SELECT rows.* FROM wanted JOIN rows USING (number) "
            "WHERE wanted.fingerprint = ? AND wanted.number BETWEEN ? AND ? LIMIT 1",
            (fingerprint, number or 1, number or self.total),
        ).fetchone()
        if found is None:
            return None
        row = Row(*found)
        self._db.execute(
            "DELETE FROM wanted WHERE fingerprint = ? AND number = ?", (fingerprint, row.number)
        )
        self.done += 1
        return row

    def assign(self, prefix: str, number: int | None, name: str) -> bool:
        """Give an attempt to the waiting row `number`, or else any, whose fingerprint fits."""
        added = self._db.execute(
            "INSERT INTO attempts SELECT number, ? FROM wanted WHERE fingerprint BETWEEN ? AND ? "
            "AND number BETWEEN ? AND ? AND number NOT IN (SELECT number FROM attempts) LIMIT 1",
            (name, prefix, f"{prefix}~", number or 1, number or self.total),
        )
        return added.rowcount > 0

    def assigned_to(self, row: Row) -> str | None:
        query = "SELECT max(name) FROM attempts WHERE number = ?"
        name: str | None = self._db.execute(query, (row.number,)).fetchone()[0]
        return name

    def is_assigned(self, id: str) -> bool:
        """Whether an attempt in this conversation is."""
        query = "SELECT 1 FROM attempts WHERE name BETWEEN ? AND ?"
        return self._db.execute(query, (f"{id}.", f"{id}.~")).fetchone() is not None

    def waiting(self) -> Iterator[Row]:
        """The rows that have no line, in order."""
        query = (
            "SELECT * FROM rows WHERE number > ? AND number NOT IN (SELECT number FROM lines) "
            "ORDER BY number LIMIT 1"
        )
        number = 0
        while found := self._db.execute(query, (number,)).fetchone():
            number = found[0]
            yield Row(*found)

    def put(self, row: Row, line: bytes) -> None:
        self._db.execute("INSERT INTO lines VALUES (?, ?)", (row.number, line))

    def lines(self) -> Iterator[bytes]:
        return (line for (line,) in self._db.execute("SELECT line FROM lines ORDER BY number"))

    def close(self) -> None:
        self._db.close()


# FOLD: One line of a results file.

START = b'{"row":'


class Stamp(msgspec.Struct):
    """What a later run needs to know of a line."""

    row: Annotated[int, msgspec.Meta(ge=1, lt=2**62)]
    ok: bool
    fingerprint: str


def stamp_of(line: bytes) -> Stamp | None:
    """`None` if the line is not a whole result."""
    try:
        return msgspec.json.decode(line, type=Stamp)
    except (ValueError, RecursionError):
        return None


def line_for(row: Row, outcome: object, error: TaskError | None, usage: Usage) -> bytes:
    fields: dict[str, object] = {**_identity(row), "ok": error is None}
    if error is not None:
        fields["error"] = error.to_dict()
    elif isinstance(outcome, Ok):
        fields["response"] = outcome.response
    return _encode(fields | {"usage": usage, "fingerprint": row.fingerprint})


def moved_to(row: Row, line: bytes) -> bytes:
    """An earlier result, for the row as it is now."""
    return _encode(msgspec.json.decode(line, type=dict[str, msgspec.Raw]) | _identity(row))


def error_for(row: Row, outcome: Result[Any] | Exception) -> TaskError | None:
    """`None` for a good result. An answer that is empty or was cut short is not one."""
    cause: Exception
    if isinstance(outcome, Exception):
        cause = outcome
    elif not isinstance(outcome, Ok):
        details = msgspec.structs.asdict(outcome.error) | {"kind": outcome.error.kind}
        if isinstance(outcome.error, ModelFailure):
            del details["usage"], details["raw"], details["retryable"]
        del details["message"]
        cause = FailureError(failure=outcome.error, details=details)
    elif outcome.stopped:
        details = {"stopped": outcome.stopped, "text": outcome.response}
        cause = RetinueError(f"The turn stopped early ({outcome.stopped}).", details=details)
    elif isinstance(outcome.response, str) and not outcome.response.strip():
        cause = RetinueError("The answer is empty.")
    else:
        return None
    message = f"Row {row.number}: {text_of(cause) or type(cause).__name__}"
    return TaskError(message, task_type="row", task_index=row.number, cause=cause)


def _identity(row: Row) -> dict[str, Any]:
    return {"row": row.number, "input": msgspec.Raw(row.input)}


def _encode(fields: dict[str, Any]) -> bytes:
    return to_json(fields).encode() + b"\n"


# FOLD:
# The results file. At every moment it has at most one line for each row, and no line is lost.


class Results:
    def __init__(self, path: Path, sheet: Sheet) -> None:
        self.path = path
        self._sheet = sheet

    def add(self, row: Row, line: bytes) -> None:
        """The line is with the operating system on return, so no signal can lose it."""
        check_not_store(self.path)  # which it becomes if a new --store has the same name
        with self.path.open("ab") as file:
            file.write(line)
        self._sheet.put(row, line)

    def put_in_order(self) -> None:
        """Replace the file, in one step, with the lines that the sheet has."""
        draft = _beside(self.path, "tmp")
        try:
            with draft.open("wb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(self.path, draft)
                file.writelines(self._sheet.lines())
                _sync(file)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def reconcile(self) -> None:
        """Keep each good result that fits a row. Every other line moves to FILE.old."""
        with self.path.open("a+b") as file, TemporaryFile() as moved, TemporaryFile() as unused:
            self._check_is_ours(file)
            # Among rows with the same prompt, one that has not moved keeps its own result.
            moved.writelines(line for line in _lines(file) if not self._reuse(line, in_place=True))
            unused.writelines(line for line in _lines(moved) if not self._reuse(line))
            self._retire(unused)
        self.put_in_order()

    def _check_is_ours(self, file: IO[bytes]) -> None:
        if any(stamp_of(line) for line in _lines(file)):
            return
        file.seek(0)
        first = file.readline().strip(b"\0")
        is_torn = not first.endswith(b"\n") and START.startswith(first[: len(START)])
        if not is_torn and any(_lines(file)):
            raise invalid(
                f"{self.path} holds something other than a batch's results, and was left as it "
                "is. Give --out another name."
            )

    def _reuse(self, line: bytes, in_place: bool = False) -> bool:
        stamp = stamp_of(line)
        if stamp is None or not stamp.ok:
            return False
        if row := self._sheet.claim(stamp.fingerprint, stamp.row if in_place else None):
            self._sheet.put(row, moved_to(row, line))
        return row is not None

    def _retire(self, unused: IO[bytes]) -> None:
        if not unused.tell():
            return
        old, reasons = _beside(self.path, "old"), Counter[str]()
        old.touch(self.path.stat().st_mode)
        with old.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                file.write(b"" if file.read(1) == b"\n" else b"\n")
            for line in _lines(unused):
                file.write(line)
                stamp = stamp_of(line)
                reason = "damaged" if stamp is None else "outdated" if stamp.ok else "failed"
                reasons[reason] += 1
            _sync(file)
        moved = ", ".join(count(number, f"{reason} result") for reason, number in reasons.items())
        note(f"Moved {moved} to {as_text(old.name)}.")


@contextmanager
def open_results(path: Path, sheet: Sheet, source: Path) -> Iterator[Results]:
    """Take the file for this run alone, and give the sheet what can be reused."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise invalid("--out must be an ordinary file, which a second run can read.")
    check_not_store(path)
    if path.exists() and path.samefile(source):
        raise invalid("--out names the file of rows. Give the results another name.")
    if path.suffix.lower() in (".csv", ".tsv", ".xls", ".xlsx"):
        raise invalid(f"The results are JSON Lines. Give --out {path.with_suffix('.jsonl')}")
    results = Results(path.resolve() if path.is_symlink() else path, sheet)
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(results.path))
            results.reconcile()
        except OSError as error:
            raise invalid(f"Cannot write {path}: {error.strerror}.") from None
        yield results


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """SQLite's lock works on every system, and ends with its process."""
    lock = _beside(path, "lock")
    lock.touch()
    with (
        kept_closed(lock),
        ExitStack() as stack,
        closing(sqlite3.connect(lock, timeout=0)) as holder,
    ):
        try:
            holder.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            advice = "Let it finish, or give --out another name."
            raise invalid(f"Another batch is writing {path}. {advice}") from None
        stack.callback(lock.unlink, missing_ok=True)
        yield


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """From the start, without what an editor may have added."""
    file.seek(0)
    for line in file:
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            yield text + b"\n"


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
