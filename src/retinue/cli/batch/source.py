"""Reading a file of rows in bounded memory, as lines of text or as CSV records."""

import importlib.util
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from retinue.checks import invalid
from retinue.errors import RetinueError
from retinue.messages.text import encoding_of
from retinue.store_files import check_not_store

MAX_ROW_CHARACTERS = 10_000_000
FENCE = "```"  # A table that was copied from a chat has one above and one below.

_SAMPLE_BYTES = 2**18
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def _own_csv_module() -> Any:
    """A separate instance of the `csv` module's parser, whose cells may be as long as a row.

    `csv.field_size_limit` is a setting of the module, so to raise it on the shared instance would
    change it for the user's tools too.
    """
    spec = cast(Any, importlib.util.find_spec("_csv"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_ROW_CHARACTERS)
    return module


_csv = _own_csv_module()


class Dialect(NamedTuple):
    separator: str
    has_quotes: bool = True  # If not, a double quote is a character like any other.
    is_strict: bool = False  # Then quotes that do not pair up are an error.
    is_spaced: bool = False  # Then the spaces after a separator are dropped.


class Record(NamedTuple):
    """The cells of one row, which lies on the lines from `line` to `end`."""

    line: int
    end: int
    cells: list[str]
    separator: str

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


class Source:
    """A text file that can be read any number of times. Its lines are counted from 1."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        check_not_store(path)
        if not path.is_file():
            raise self.error("It is not an ordinary file. Save the rows to one first.")
        with path.open("rb") as file:
            if file.read(4) in _WORKBOOK_SIGNATURES:
                raise self.error("It is a workbook or an archive. Save the sheet as CSV.")
            file.seek(0)
            self._encoding = encoding or self._guess_encoding(_sample(file))

    def lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding) as file:
                number = 0
                while line := file.readline(MAX_ROW_CHARACTERS + 1):
                    number += 1
                    if _is_too_long(line):
                        raise self._too_long(number)
                    yield line.removeprefix("\ufeff")
        except UnicodeError:
            advice = "Name its encoding with --encoding, or save it as UTF-8."
            raise self.error(f"Not all of it is {self._encoding} text. {advice}") from None
        except LookupError:
            advice = "Try utf-8, utf-16 or cp1252."
            raise invalid(f"--encoding {self._encoding!r} is not known. {advice}") from None

    def records(self, dialect: Dialect, after: int, until: int | None = None) -> Iterator[Record]:
        """The rows that are not empty, below the line `after` and down to the line `until`."""
        start, size = after + 1, 0

        def lines() -> Iterator[str]:
            nonlocal size
            for line in islice(self.lines(), after, until):
                if _is_too_long(line, size):
                    raise self._too_long(start)
                size += len(line)
                yield line

        reader = _csv.reader(
            lines(),
            delimiter=dialect.separator,
            quoting=_csv.QUOTE_MINIMAL if dialect.has_quotes else _csv.QUOTE_NONE,
            strict=dialect.is_strict,
            skipinitialspace=dialect.is_spaced,
        )
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield Record(start, after + reader.line_num, cells, dialect.separator)
                start, size = after + reader.line_num + 1, 0
        except _csv.Error:
            advice = 'Close the cell with a quote, and write each quote inside it as "".'
            raise self.error(f"A cell's double quotes do not pair up. {advice}", start) from None

    def error(self, message: str, line: int | None = None) -> RetinueError:
        return invalid(f"{self.path}{'' if line is None else f', line {line}'}: {message}")

    def _too_long(self, line: int) -> RetinueError:
        return self.error(f"A row may have {MAX_ROW_CHARACTERS:,} characters. Split it.", line)

    def _guess_encoding(self, sample: bytes) -> str:
        try:
            return encoding_of(sample, str(self.path), "name its encoding with --encoding")
        except ValueError as error:
            cause = "it holds NUL bytes, as text does not" if b"\0" in sample else error
            advice = "Save it as UTF-8, or name its encoding with --encoding."
            raise self.error(f"Cannot read it: {cause}. {advice}") from None


def has_unpaired_quotes(line: str, separator: str) -> bool:
    try:
        next(_csv.reader([line], delimiter=separator, strict=True))
    except _csv.Error:
        return True
    return False


def _is_too_long(last_line: str, above: int = 0) -> bool:
    """`above` counts the characters in the row's earlier lines. Its last line break is free."""
    return above + len(last_line) - last_line.endswith("\n") > MAX_ROW_CHARACTERS


def _sample(file: BinaryIO) -> bytes:
    """The first lines that are not plain ASCII, wherever in the file they are."""
    sample = bytearray()
    while len(sample) < _SAMPLE_BYTES and (line := file.readline(4 * MAX_ROW_CHARACTERS)):
        if not line.isascii() or b"\0" in line or b"\0" in sample[:64]:
            sample += line
    if b"\0" in sample:
        sample += file.read(-len(sample) % 4)  # This completes a newline in UTF-16 or UTF-32.
    return bytes(sample)
