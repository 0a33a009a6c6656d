"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

from retinue.cli.batch.columns import Columns, Entry
from retinue.cli.batch.source import FENCE, MAX_ROW_CHARACTERS, Source, is_too_long
from retinue.cli.batch.template import Template
from retinue.cli.terminal import note

HEADER_WITHIN_LINES = 1000

_WHERE = f"The header must be in the first {HEADER_WITHIN_LINES:,} lines."
_SEPARATORS = ",;\t"
_DECLARED = re.compile(r'sep=([^\w"\n])\s*', re.IGNORECASE)  # a first line that Excel obeys
_NO_SEPARATOR = "\x1f"


class _Record(NamedTuple):
    line: int  # where it starts
    end: int
    cells: list[str]
    separator: str

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def table_rows(source: Source, template: Template) -> Iterator[Entry]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    declared = _DECLARED.fullmatch(next(source.lines()))
    header = _find_header(source, template, declared[1] if declared else _SEPARATORS)
    try:
        columns = Columns(header.cells, template)
    except ValueError as error:
        may_be_lower = header.filled == 1 and any(islice(source.lines(), HEADER_WITHIN_LINES, None))
        raise source.error(
            f"{error} {_WHERE}" if may_be_lower else str(error), header.line
        ) from None
    if next(_top(source, header.separator, 1 if declared else 0), header).line < header.line:
        note(f"The header is on line {header.line}. The lines above it are skipped.")
    width = len(header.cells)
    # A spreadsheet quotes only its own separator, and a single column does not show which it is.
    separator = header.separator if width > 1 else _NO_SEPARATOR
    for record in _records(source, separator, after=header.end, **_dialect(source, header)):
        if any(cell.strip() for cell in record.cells[width:]):
            raise source.error(
                f"This row has {len(record.cells):,} cells, and the header on line {header.line} "
                f"has {width:,}. Put double quotes around a cell that holds {separator!r}.",
                record.line,
            )
        is_header_again = width > 1 and record.cells == header.cells  # in files that were joined
        if not is_header_again and record.cells != [FENCE]:
            yield columns.entry(record.cells)


def _records(
    source: Source, separator: str, after: int, until: int | None = None, **dialect: Any
) -> Iterator[_Record]:
    """Those that are not empty, below the line `after`."""
    start, size = after + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(source.lines(), after, until):
            if is_too_long(line, size):
                raise source.too_long(start)
            size += len(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, **dialect)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Record(start, after + reader.line_num, cells, separator)
            start, size = after + reader.line_num + 1, 0
    except csv.Error:
        advice = 'Close the cell with a quote, and write each quote inside it as "".'
        raise source.error(f"A cell's double quotes do not pair up. {advice}", start) from None


def _find_header(source: Source, template: Template, separators: str) -> _Record:
    """The first row that holds every name, by any separator, or else the one most like it."""
    header = _first_to_fit(source, template, separators)
    if header is None:
        return _likeliest(source, template, separators)
    if header.filled == 1:
        for separator in separators:
            below = next(_top(source, separator, header.end), None)
            if below and below.filled > 1 and not template.missing_from(below.cells):
                advice = "Remove it if it is a title, or else put that line in double quotes."
                message = f"Both this and line {below.line} could be the header. {advice}"
                raise source.error(message, header.line)
    return header


def _first_to_fit(source: Source, template: Template, separators: str) -> _Record | None:
    """All separators go down the file together, so that a wrong one does not read on for long."""
    line_of = attrgetter("line")
    records = merge(*(_top(source, separator) for separator in separators), key=line_of)
    for _, readings in groupby(records, line_of):
        if fitting := [each for each in readings if not template.missing_from(each.cells)]:
            return max(fitting, key=lambda record: len(record.cells))
    return None


def _likeliest(source: Source, template: Template, separators: str) -> _Record:
    """No row will do. For the message, the header is likely to be as wide as most rows."""
    found = []
    for separator in separators:
        if widths := Counter(len(record.cells) for record in _top(source, separator)):
            usual = max(widths, key=lambda width: (widths[width], width))
            alike = (record for record in _top(source, separator) if len(record.cells) == usual)
            found.append(min(alike, key=lambda record: _unlikeness(record, template)))
    header = min(found, key=lambda record: _unlikeness(record, template), default=None)
    if header is None:
        raise source.error(f"There is no header. {_WHERE}")
    return header


def _unlikeness(record: _Record, template: Template) -> tuple[int, bool, int, int]:
    missing = len(template.missing_from(record.cells))
    may_be_title = missing > 0 and record.filled == 1
    return missing, may_be_title, record.line, -len(record.cells)


def _top(source: Source, separator: str, after: int = 0) -> Iterator[_Record]:
    """The lines that may hold the header, read leniently, since the separator is only a guess."""
    return _records(source, separator, after, HEADER_WITHIN_LINES, skipinitialspace=True)


def _dialect(source: Source, header: _Record) -> dict[str, Any]:
    if header.separator == "\t" and _is_unquoted(source, header):
        return {"quoting": csv.QUOTE_NONE}
    # A file that is typed by hand may have a space after every separator.
    line = next(islice(source.lines(), header.line - 1, None))
    is_spaced = line.count(f"{header.separator} ") == len(header.cells) - 1 > 0
    return {"strict": True, "skipinitialspace": is_spaced}


def _is_unquoted(source: Source, header: _Record) -> bool:
    """Many programs write TSV with no quoting. Then each line is a row, and quotes may be odd."""
    has_odd_quotes = False
    for line in islice(source.lines(), header.end, None):
        if line.strip() and line.count("\t") != len(header.cells) - 1:
            return False
        try:
            next(csv.reader([line], delimiter="\t", strict=True))
        except csv.Error:
            has_odd_quotes = True
    return has_odd_quotes
