"""The cells of a table's rows, by a given separator."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from retinue.cli.batch.source import MAX_ROW_CHARACTERS, Source, is_too_long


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
