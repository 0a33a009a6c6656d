"""Finding a table's header, and with it the separator, by the names that the template uses."""

import re
from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import groupby, islice
from operator import attrgetter

from retinue.cli.batch.columns import Columns
from retinue.cli.batch.records import Record, read_records
from retinue.cli.batch.source import Source
from retinue.cli.batch.template import Template
from retinue.cli.terminal import note

HEADER_WITHIN_LINES = 1000

_WHERE = f"The header must be in the first {HEADER_WITHIN_LINES:,} lines."
_SEPARATORS = ",;\t"
_DECLARED = re.compile(r'sep=([^\w"\n])\s*', re.IGNORECASE)  # a first line that Excel obeys


def read_header(source: Source, template: Template) -> tuple[Record, Columns]:
    declared = _DECLARED.fullmatch(next(source.lines()))
    header = _find(source, template, declared[1] if declared else _SEPARATORS)
    try:
        columns = Columns(header.cells, template)
    except ValueError as error:
        may_be_lower = header.filled == 1 and any(islice(source.lines(), HEADER_WITHIN_LINES, None))
        message = f"{error} {_WHERE}" if may_be_lower else str(error)
        raise source.error(message, header.line) from None
    if next(_top(source, header.separator, 1 if declared else 0), header).line < header.line:
        note(f"The header is on line {header.line}. The lines above it are skipped.")
    return header, columns


def _find(source: Source, template: Template, separators: str) -> Record:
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


def _first_to_fit(source: Source, template: Template, separators: str) -> Record | None:
    """All separators go down the file together, so that a wrong one does not read on for long."""
    line_of = attrgetter("line")
    records = merge(*(_top(source, separator) for separator in separators), key=line_of)
    for _, readings in groupby(records, line_of):
        if fitting := [each for each in readings if not template.missing_from(each.cells)]:
            return max(fitting, key=lambda record: len(record.cells))
    return None


def _likeliest(source: Source, template: Template, separators: str) -> Record:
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


def _unlikeness(record: Record, template: Template) -> tuple[int, bool, int, int]:
    missing = len(template.missing_from(record.cells))
    may_be_title = missing > 0 and record.filled == 1
    return missing, may_be_title, record.line, -len(record.cells)


def _top(source: Source, separator: str, after: int = 0) -> Iterator[Record]:
    """The lines that may hold the header, read leniently, since the separator is only a guess."""
    return read_records(source, separator, after, HEADER_WITHIN_LINES, skipinitialspace=True)
