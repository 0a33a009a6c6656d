"""CSV and TSV, as spreadsheets save them."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import Any

from retinue.cli.batch.columns import Entry
from retinue.cli.batch.header import read_header
from retinue.cli.batch.records import Record, read_records
from retinue.cli.batch.source import FENCE, Source
from retinue.cli.batch.template import Template

_NO_SEPARATOR = "\x1f"


def table_rows(source: Source, template: Template) -> Iterator[Entry]:
    header, columns = read_header(source, template)
    width = len(header.cells)
    # A spreadsheet quotes only its own separator, and a single column does not show which it is.
    separator = header.separator if width > 1 else _NO_SEPARATOR
    for record in read_records(source, separator, after=header.end, **_dialect(source, header)):
        if any(cell.strip() for cell in record.cells[width:]):
            raise source.error(
                f"This row has {len(record.cells):,} cells, and the header on line {header.line} "
                f"has {width:,}. Put double quotes around a cell that holds {separator!r}.",
                record.line,
            )
        is_header_again = width > 1 and record.cells == header.cells  # in files that were joined
        if not is_header_again and record.cells != [FENCE]:
            yield columns.entry(record.cells)


def _dialect(source: Source, header: Record) -> dict[str, Any]:
    if header.separator == "\t" and _is_unquoted(source, header):
        return {"quoting": csv.QUOTE_NONE}
    # A file that is typed by hand may have a space after every separator.
    line = next(islice(source.lines(), header.line - 1, None))
    is_spaced = line.count(f"{header.separator} ") == len(header.cells) - 1 > 0
    return {"strict": True, "skipinitialspace": is_spaced}


def _is_unquoted(source: Source, header: Record) -> bool:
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
