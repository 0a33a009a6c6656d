"""A file of rows as lines of text, in bounded memory."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from retinue.checks import check_not_store, invalid
from retinue.errors import RetinueError
from retinue.messages.decoding import encoding_of

MAX_ROW_CHARACTERS = 10_000_000
FENCE = "```"  # around a table that was copied from a chat

_SAMPLE_BYTES = 2**18
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Source:
    """It can be read any number of times."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        check_not_store(path)
        if not path.is_file():
            raise self.error("It is not an ordinary file. Save the rows to one first.")
        with path.open("rb") as file:
            if file.read(4) in _WORKBOOKS:
                raise self.error("It is a workbook or an archive. Save the sheet as CSV.")
            file.seek(0)
            self._encoding = encoding or self._guess(_sample(file))

    def _guess(self, sample: bytes) -> str:
        try:
            return encoding_of(sample, str(self.path), "name its encoding with --encoding")
        except ValueError as error:
            cause = "it holds NUL bytes, as text does not" if b"\0" in sample else error
            advice = "Save it as UTF-8, or name its encoding with --encoding."
            raise self.error(f"Cannot read it: {cause}. {advice}") from None

    def lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding) as file:
                number = 0
                while line := file.readline(MAX_ROW_CHARACTERS + 1):
                    number += 1
                    if is_too_long(line):
                        raise self.too_long(number)
                    yield line.removeprefix("\ufeff")
        except UnicodeError:
            advice = "Name its encoding with --encoding, or save it as UTF-8."
            raise self.error(f"Not all of it is {self._encoding} text. {advice}") from None
        except LookupError:
            advice = "Try utf-8, utf-16 or cp1252."
            raise invalid(f"--encoding {self._encoding!r} is not known. {advice}") from None

    def error(self, message: str, line: int | None = None) -> RetinueError:
        return invalid(f"{self.path}{'' if line is None else f', line {line}'}: {message}")

    def too_long(self, line: int) -> RetinueError:
        return self.error(f"A row may have {MAX_ROW_CHARACTERS:,} characters. Split it.", line)


def is_too_long(last_line: str, above: int = 0) -> bool:
    """Whether a row is, with `above` characters in its earlier lines. Its ending is not counted."""
    return above + len(last_line) - last_line.endswith("\n") > MAX_ROW_CHARACTERS


def _sample(file: BinaryIO) -> bytes:
    """The first lines that are not plain ASCII, wherever in the file they are."""
    sample = bytearray()
    while len(sample) < _SAMPLE_BYTES and (line := file.readline(4 * MAX_ROW_CHARACTERS)):
        if not line.isascii() or b"\0" in line or b"\0" in sample[:64]:
            sample += line
    if b"\0" in sample:
        sample += file.read(-len(sample) % 4)  # the rest of a newline in UTF-16 or UTF-32
    return bytes(sample)


# FOLD: The cells of a table's rows, by a given separator.


class Record(NamedTuple):
    line: int  # where it starts
    end: int
    cells: list[str]
    separator: str

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def read_records(
    source: Source, separator: str, after: int, until: int | None = None, **dialect: Any
) -> Iterator[Record]:
    """Those that are not empty, below the line `after`."""
    start, size = after + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(source.lines(), after, until):
            if is_too_long(line, size):
                raise source.too_long(start)
            size += len(line)
            yield line

    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(lines(), delimiter=separator, **dialect)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Record(start, after + reader.line_num, cells, separator)
            start, size = after + reader.line_num + 1, 0
    except csv.Error:
        advice = 'Close the cell with a quote, and write each quote inside it as "".'
        raise source.error(f"A cell's double quotes do not pair up. {advice}", start) from None
