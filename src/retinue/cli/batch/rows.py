"""The rows of a file, in whichever format it has."""

import functools
from collections.abc import Iterator
from pathlib import Path

from retinue.cli.batch.columns import Columns, Entry
from retinue.cli.batch.source import Source
from retinue.cli.batch.tables import table_rows
from retinue.cli.batch.template import Template
from retinue.messages.text import from_json

MAX_ROWS = 10_000_000

_ONE_A_LINE = 'JSON Lines has one whole object on each line, such as {"text": "Hello"}.'


def read_rows(path: Path, template: Template, encoding: str | None) -> Iterator[Entry]:
    """Every row that is not empty. A fault raises `INVALID_OPTIONS`, which names its line."""
    source = Source(path, encoding)
    first = next((line.strip() for line in source.lines() if line.strip()), None)
    if first is None:
        raise source.error("It is empty.")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or first.startswith('{"')
    for number, entry in enumerate((_json_rows if is_json else table_rows)(source, template), 1):
        if number > MAX_ROWS:
            raise source.error(f"A batch may have {MAX_ROWS:,} rows. Split the file.")
        yield entry


def _json_rows(source: Source, template: Template) -> Iterator[Entry]:
    columns_for = functools.lru_cache(64)(lambda keys: Columns(keys, template))
    for number, line in enumerate(source.lines(), 1):
        if not line.strip():
            continue
        try:
            row = from_json(line.strip())
        except ValueError as error:
            raise source.error(f"{error}. {_ONE_A_LINE}", number) from None
        if not isinstance(row, dict):
            raise source.error(f"This is not an object. {_ONE_A_LINE}", number)
        try:
            if row:
                yield columns_for(tuple(row)).entry(list(row.values()))
        except ValueError as error:
            raise source.error(str(error), number) from None
