"""From the cells of a row to its input and its prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from retinue.checks import did_you_mean
from retinue.cli.batch.template import Template, listed

# More than a spreadsheet has. A short row is filled up to the header's width, and costs as much.
MAX_COLUMNS = 20_000


class Entry(NamedTuple):
    input: dict[str, object]
    prompt: str
    has_gap: bool  # a cell that the prompt uses is empty
    fault: str = ""  # why it has no prompt


class Columns:
    """One header, or the keys of one JSON object. `ValueError` if the template does not fit."""

    def __init__(self, header: Sequence[str], template: Template) -> None:
        if len(header) > MAX_COLUMNS:
            raise ValueError(f"A row may have {MAX_COLUMNS:,} columns. Remove the unused ones.")
        header = [name.strip() for name in header]
        if missing := template.missing_from(header):
            raise ValueError(_lacking(missing, [name for name in header if name]))
        self._template = template
        self._positions = template.positions_in(header)
        self._nameless = {at for at, name in enumerate(header) if not name}
        # A column that the template uses takes its spelling, so that results do not vary with it.
        used = {at: name for name, at in self._positions.items()}
        keys: dict[str, None] = {}
        for at, name in enumerate(header):
            key = used.get(at, name or f"column {at + 1}")
            while key in keys or (at not in used and key in self._positions):
                key = f"{key} (column {at + 1})"
            keys[key] = None
        self._keys = list(keys)

    def entry(self, cells: Sequence[object]) -> Entry:
        """Cells that are missing at the end are empty, as some spreadsheets leave them out."""
        cells = [*cells, *[""] * (len(self._keys) - len(cells))]
        input = {
            key: cells[at]
            for at, key in enumerate(self._keys)
            if at not in self._nameless or cells[at] != ""
        }
        values = {
            name: "" if cells[at] is None else cells[at] for name, at in self._positions.items()
        }
        has_gap = any(isinstance(value, str) and not value.strip() for value in values.values())
        return Entry(input, self._template.fill(values), has_gap)


def _lacking(missing: Sequence[str], found: Sequence[str]) -> str:
    return (
        f"--prompt uses {listed(missing)}, but there is no such column. "
        f"Found: {listed(found) or 'none'}.{did_you_mean(missing[0], found)}"
    )
