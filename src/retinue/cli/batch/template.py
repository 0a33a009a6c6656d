"""The prompt's template, and which columns its names mean."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from retinue.checks import did_you_mean, invalid
from retinue.messages.text import clean, to_json

# Wider than `Instruct`'s names, since a column may be called "Price (€)" or "How was it?".
_NAME = re.compile(r'\{\{[ \t]*+([^\s{}"][^{}\n]{0,200}+)\}\}')
_IGNORED = re.compile(r"[\s_\-\u200b\ufeff]+")
_SHOWN = 30

# Ten times a name in the template. A longer cell is data, and slow to compare.
LONGEST_NAME = 2000


def loosely(name: str) -> str:
    """What is left of a name without its letter case, spaces, underscores and hyphens."""
    return _IGNORED.sub("", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(repr(name[:60]) for name in names[:_SHOWN]) + more


class Template:
    def __init__(self, text: str) -> None:
        self._text = clean(text)
        self.names = {name.strip(): loosely(name) for name in _NAME.findall(self._text)}
        if not self.names:
            raise invalid(
                "--prompt names no column, so every row would get the same prompt. Put a column's "
                'name in double braces, as in --prompt "Classify this: {{text}}".'
            )

    def missing_from(self, columns: Iterable[str]) -> list[str]:
        found = {loosely(column) for column in columns if len(column) <= LONGEST_NAME}
        return [name for name, loose in self.names.items() if loose not in found]

    def positions_in(self, columns: Sequence[str]) -> dict[str, int]:
        """Where each name is among `columns`, which lack none. `ValueError` if it is in two."""
        positions = {}
        for name, loose in self.names.items():
            alike = [at for at, column in enumerate(columns) if loosely(column) == loose]
            best = [at for at in alike if columns[at] == name] or alike
            if len(best) > 1:
                twins = listed([columns[at] for at in best])
                raise ValueError(f"{{{{{name}}}}} could be any of {twins}. Rename all but one.")
            positions[name] = best[0]
        return positions

    def fill(self, values: Mapping[str, object]) -> str:
        """In one pass, so a cell that holds braces stays text."""

        def text_for(match: re.Match[str]) -> str:
            value = values[match[1].strip()]
            return value if isinstance(value, str) else to_json(value)

        return _NAME.sub(text_for, self._text)


# FOLD: From the cells of a row to its input and its prompt.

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
