"""Finding a table's header, and with it the separator, by the names that the template uses.

The first row that holds every name is the candidate. But a title, a row of data or one level of a
taller header can hold them too, and then rows would be lost or asked about in the wrong column. So
the candidate is compared with the rows around it. Where they suggest another reading, nothing is
guessed: the error names both, and `--header-row` settles it.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from itertools import groupby, islice, zip_longest
from operator import attrgetter
from typing import NamedTuple

from retinue.cli.batch.source import Record, Source, read_records
from retinue.cli.batch.template import LONGEST_NAME, MAX_COLUMNS, Columns, Template, loosely
from retinue.cli.terminal import note

HEADER_WITHIN_LINES = 1000

_WHERE = f"The header must be in the first {HEADER_WITHIN_LINES:,} lines."
_SEPARATORS = ",;\t"
_DECLARED = re.compile(r'sep=([^\w"\n])\s*', re.IGNORECASE)  # a first line that Excel obeys
_NEARBY_LINES = 100

# The kinds of cell. Dates and amounts count as numbers.
_EMPTY, _NUMBER, _UNKNOWN, _WORDS = " 9?a"
_FIGURES = re.compile(r"\W{0,9}\d[\d\W]{0,40}")
_DIGITS = re.compile(r"\d+")
_EMAIL = re.compile(r"[^\s@]+@[^\s@]+")
_NO_VALUE = re.compile(
    r"[-\u2013\u2014?.]{1,3}|#\S{1,20}|n/?a|nan|null|none|unknown|tb[ad]", re.IGNORECASE
)


class Header(NamedTuple):
    record: Record  # with one name for each column, however many levels there are
    columns: Columns
    levels: list[list[str]]
    titles: set[int]  # the hashes of the lone cells above it


class _Shape(NamedTuple):
    """A row without its text, which may be long."""

    line: int
    end: int
    kinds: str  # a character for each cell
    fits: bool  # it holds every name

    @property
    def filled(self) -> int:
        return len(self.kinds) - self.kinds.count(_EMPTY)

    def kind(self, column: int) -> str:
        return self.kinds[column : column + 1] or _EMPTY


def read_header(source: Source, template: Template, lines: range | None) -> Header:
    """It is on `lines`, if the user has said so."""
    declared = _DECLARED.fullmatch(next(source.lines()))
    separators, start = (declared[1], 1) if declared else (_SEPARATORS, 0)
    if lines is None:
        found = _first_to_fit(source, template, separators)
        header = found or _likeliest(source, template, separators)
        levels = [header.cells]
    else:
        header, levels = _given(source, template, separators, lines)
    try:
        columns = Columns(header.cells, template)
    except ValueError as error:
        advice = "" if lines else _where_else(source, template, header)
        raise source.error(f"{error}{advice}", header.line) from None
    if lines is None and (doubt := _doubt(source, template, separators, start, header)):
        raise source.error(doubt, header.line)
    titles, has_lines_above = set(), False
    for record in _between(source, header.separator, start, header.line - 1):
        has_lines_above = True
        if record.filled == 1:
            titles.add(hash("".join(record.cells).strip()))
    if has_lines_above and lines is None:
        note(f"The header is on line {header.line}. The lines above it are skipped.")
    return Header(header, columns, levels, titles)


def either(first: int, second: int) -> str:
    return (
        f"Both this and line {second} could be the header. Say which, with --header-row "
        f"{min(first, second)} or --header-row {max(first, second)}."
    )


def _given(
    source: Source, template: Template, separators: str, lines: range
) -> tuple[Record, list[list[str]]]:
    readings = []
    for separator in separators:
        below = _between(source, separator, lines.start - 1, lines.stop + _NEARBY_LINES)
        levels = []
        for record in below:
            if record.line in lines:
                levels.append(record)
            if record.end >= lines[-1]:
                break
        if levels:
            readings.append((_joined(levels, template), [level.cells for level in levels]))
    if not readings:
        message = "--header-row names this line, but it is empty or past the end."
        raise source.error(message, lines.start)
    return min(readings, key=lambda reading: _unlikeness(reading[0], template))


def _joined(levels: Sequence[Record], template: Template) -> Record:
    """A column is named by all its levels, or by one that the template uses and no other has."""
    if len(levels) == 1:
        return levels[0]
    paths: list[list[str]] = []
    for cells in zip_longest(*(level.cells for level in levels), fillvalue=""):
        path = [cell.strip() for cell in cells]
        # A merged cell is saved in its first column only.
        gap = next((at for at, name in enumerate(path) if name), 0)
        paths.append([*paths[-1][:gap], *path[gap:]] if paths else path)
    uses = Counter(loose for path in paths for loose in set(map(loosely, path)))
    wanted = {loose for loose in template.names.values() if uses[loose] == 1}
    names = [
        next((name for name in path if loosely(name) in wanted), None)
        or " ".join(dict.fromkeys(filter(None, path)))
        for path in paths
    ]
    return levels[0]._replace(end=levels[-1].end, cells=names)


def _where_else(source: Source, template: Template, header: Record) -> str:
    """Advice for a header that the template does not fit."""
    above = deque(_between(source, header.separator, 0, header.line - 1), maxlen=1)
    below = islice(_top(source, header.separator, header.end), 1)
    for upper, lower in [*((each, header) for each in above), *((header, each) for each in below)]:
        is_level = not has_number(lower.cells) and upper.filled > 1
        if is_level and not template.missing_from([*upper.cells, *lower.cells]):
            return f" If the header has two levels, add --header-row {upper.line}-{lower.line}."
    may_be_lower = header.filled == 1 and any(islice(source.lines(), HEADER_WITHIN_LINES, None))
    return f" {_WHERE} Otherwise give its line with --header-row." if may_be_lower else ""


def _doubt(
    source: Source, template: Template, separators: str, start: int, candidate: Record
) -> str | None:
    """Why the candidate may not be the header, or not all of it."""

    def shapes(separator: str, after: int, until: int) -> list[_Shape]:
        records = _between(source, separator, after, until)
        # A repeat of the candidate says nothing against it.
        others = (each for each in records if each.line <= line or names_in(each.cells) != names)
        return [_shape(record, template) for record in others]

    header, line, names = _shape(candidate, template), candidate.line, names_in(candidate.cells)
    above = shapes(candidate.separator, start, line - 1)
    below = shapes(candidate.separator, candidate.end, candidate.end + _NEARBY_LINES)
    if above and above[-1].filled > 1 and _leaves_names_to(above[-1], header):
        return _two_levels(above[-1].line, line)
    rival = _header_below(header, below) or _header_above(above, header, below)
    # In a row that has all its cells, another separator is text, unless it too gives a table.
    whole = [row for row in below if len(row.kinds) == len(header.kinds) > 1]
    within = {at for row in whole for at in range(row.line, row.end + 1)}
    for separator in separators.replace(candidate.separator, ""):
        lower = shapes(separator, candidate.end, candidate.end + _NEARBY_LINES)
        is_table = len(lower) > 1 and len({len(row.kinds) for row in lower}) == 1
        others = [row for row in lower if is_table or row.line not in within]
        rival = rival or _header_below(header, others)
        for same_line in shapes(separator, line - 1, line):
            if same_line.filled > 1:
                rival = rival or _header_above(shapes(separator, start, line - 1), same_line, lower)
    if rival:
        return either(line, rival.line)
    if below and _is_lower_level(source, candidate, header, below):
        return _two_levels(line, below[0].line)
    starts_with_number = below and header.kind(0) == below[0].kind(0) == _NUMBER
    if starts_with_number and loosely(candidate.cells[0]) not in template.names.values():
        return (
            "This row holds the names that --prompt uses, but begins like a row of data. Put a "
            f"header above the rows or, if this is one, add --header-row {line}."
        )
    return None


def _two_levels(upper: int, lower: int) -> str:
    return (
        f"The header may have two levels, on lines {upper} and {lower}. If so, add --header-row "
        f"{upper}-{lower}. If not, give --header-row its one line."
    )


def _header_below(header: _Shape, below: Sequence[_Shape]) -> _Shape | None:
    """The true one, if `header` is a title. A cell of data that equals a name does not make one."""
    for at, row in enumerate(below):
        if not row.fits or row.filled < 2:
            continue
        before, after = below[:at], below[at + 1 :]
        if len(header.kinds) == 1:
            return row
        if _NUMBER not in row.kinds and (
            row.filled > len(header.kinds)
            or header.filled == 1
            or _opens_a_block(row, [header, *before], after)
            or _heads_numbers(row, before, after)
        ):
            return row
    return None


def _header_above(above: Sequence[_Shape], row: _Shape, below: Sequence[_Shape]) -> _Shape | None:
    """The true one, if `row` is data: a row above that is too wide to be a title."""
    if not above or (_NUMBER not in row.kinds and _heads_numbers(row, above, below)):
        return None
    for each in above:
        # A column of row numbers often has no name.
        if each.filled + each.kinds.startswith(_EMPTY) >= max(2, row.filled):
            return each
    # With one column, only an empty line sets a title apart.
    return above[0] if row.filled == 1 and not _opens_a_block(row, above, below) else None


def _is_lower_level(source: Source, upper: Record, header: _Shape, below: Sequence[_Shape]) -> bool:
    """Whether the row under the header holds more names or units, and not data."""
    if len(header.kinds) == 1:
        return False
    row = below[0]
    lower, *after = _between(source, upper.separator, row.line - 1, below[:2][-1].end)
    if after and have_like_ids(lower.cells, after[-1].cells):
        return False
    pairs = list(zip(upper.cells, lower.cells, strict=False))
    is_under_merged = any(
        cell.strip() and name.strip() in ("", pairs[at][0].strip())
        for at, (name, cell) in enumerate(pairs[1:])
    )
    has_gap = _leaves_names_to(header, row)
    if _NUMBER in row.kinds:
        return is_under_merged and has_gap
    repeats_a_name = any(name.strip() and name.strip() == cell.strip() for name, cell in pairs)
    heads_numbers = _heads_numbers(row, (), below[1:], least=1 if has_gap else 2)
    return is_under_merged or repeats_a_name or heads_numbers


def _leaves_names_to(upper: _Shape, lower: _Shape) -> bool:
    """Whether a column has a cell in the upper row and none in the lower."""
    pairs = zip(upper.kinds, lower.kinds, strict=False)
    return any(above != _EMPTY and below == _EMPTY for above, below in pairs)


def _opens_a_block(row: _Shape, above: Sequence[_Shape], below: Sequence[_Shape]) -> bool:
    """Whether it has an empty line above it, and none below."""
    return above[-1].end + 1 < row.line and (not below or below[0].line == row.end + 1)


def _heads_numbers(
    row: _Shape, above: Sequence[_Shape], below: Sequence[_Shape], least: int = 1
) -> bool:
    """Whether it has words in a column whose numbers begin just there, as a header does."""
    for column, kind in enumerate(row.kinds):
        if kind == _WORDS and all(each.kind(column) != _NUMBER for each in above):
            kinds = [each.kind(column) for each in below]
            if kinds.count(_NUMBER) >= least and _WORDS not in kinds:
                return True
    return False


def _shape(record: Record, template: Template) -> _Shape:
    kinds = "".join(map(_kind, islice(record.cells, MAX_COLUMNS)))
    return _Shape(record.line, record.end, kinds, not template.missing_from(record.cells))


def _kind(cell: str) -> str:
    if not (cell := cell.strip()):
        return _EMPTY
    return (
        _NUMBER if _FIGURES.fullmatch(cell) else _UNKNOWN if _NO_VALUE.fullmatch(cell) else _WORDS
    )


def has_number(cells: Iterable[str]) -> bool:
    return _NUMBER in map(_kind, cells)


def have_like_ids(row: Sequence[str], other: Sequence[str]) -> bool:
    """Whether both have, in one column, an email address or a code of one form, such as T-17."""
    for cells in zip(row, other, strict=False):
        first, second = (_DIGITS.sub("0", cell[:LONGEST_NAME].strip()) for cell in cells)
        is_code = "0" in first and first == second and _kind(first) == _WORDS
        if is_code or (_EMAIL.fullmatch(first) and _EMAIL.fullmatch(second)):
            return True
    return False


def names_in(cells: Iterable[str]) -> list[str]:
    """What two spellings of one header have in common, in whatever order they are."""
    return sorted(loosely(cell[:LONGEST_NAME]) for cell in cells if cell.strip())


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
    """The lines that may hold the header."""
    return _between(source, separator, after, HEADER_WITHIN_LINES)


def _between(source: Source, separator: str, after: int, until: int) -> Iterator[Record]:
    """They are read leniently, since the separator is only a guess."""
    return read_records(source, separator, after, max(after, until), skipinitialspace=True)
