"""Where a value stands in a team file, and the errors that point there."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from retinue.checks import MAX_NUMBER, STORE_FILE, did_you_mean, is_store_file
from retinue.errors import RetinueError
from retinue.messages.decoding import decode
from retinue.messages.secrets import redact

Keys = tuple[str | int, ...]


@attrs.frozen
class Place:
    """`place / "tools" / 0` goes deeper. A reader that knows line numbers fills in `lines`."""

    file: str
    keys: Keys = ()
    lines: dict[Keys, int] = attrs.Factory(dict)

    def __truediv__(self, key: str | int) -> "Place":
        return Place(self.file, (*self.keys, key), self.lines)

    def error(self, problem: str, line: int | None = None) -> RetinueError:
        line = line or self.lines.get(self.keys)
        path = "".join(map(_step, self.keys)).removeprefix(".")
        where = self.file + (f", line {line}" if line else "") + (f", at {path}" if path else "")
        return RetinueError(
            redact(f"{where}: {problem}"),
            code="INVALID_DEFINITION",
            details={"file": self.file, "line": line, "place": path},
        )

    def unknown(self, what: str, word: str, valid: Collection[str]) -> RetinueError:
        hint = did_you_mean(word, valid)
        choices = ", ".join(list(valid)[:20]) + (", and more" if len(valid) > 20 else "")
        return self.error(f"Unknown {what} {word[:80]!r}.{hint} Choose from: {choices}.")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn the complaint of a constructor, such as `Limits`, into a mistake at this place."""
        try:
            yield
        except RetinueError as error:
            if error.code == "INVALID_DEFINITION":
                raise
            raise self.error(error.message) from None


def _step(key: str | int) -> str:
    return f".{key}" if isinstance(key, str) and key and key.isprintable() else f"[{key!r}]"


# FOLD: The limits on a definition, whether it comes from a file or a mapping.

MAX_DEPTH = 64
MAX_VALUES = 100_000  # with each alias counted as all that it stands for

TOO_DEEP = f"The nesting is deeper than {MAX_DEPTH} levels. Flatten it, as with $defs in a schema."
TOO_MANY = f"There are over {MAX_VALUES:,} values, counting what aliases repeat. Split the team."


def check_size(data: object, place: Place) -> None:
    """Bounds the work of all that follows. It also finds a mapping that holds itself."""
    level, count = [data], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, Mapping | list | tuple):
                below += value.values() if isinstance(value, Mapping) else value
            elif isinstance(value, int) and abs(value) > MAX_NUMBER:
                raise place.error(f"A number is beyond {MAX_NUMBER:g}. Use a smaller one.")
            if count + len(below) > MAX_VALUES:
                raise place.error(TOO_MANY)
        level, count = below, count + len(below)
    if level:
        raise place.error(TOO_DEEP)


# FOLD: The usual causes of a syntax error, which the parsers do not name.

DUPLICATE = "The key {!r} appears twice. Remove or rename one."

_CAUSES = [
    (r"^\s*```", "Remove the ``` lines of Markdown."),
    ("\xa0", "The line has a no-break space, as copied from a web page. Type a plain one."),
    ("[\u201c\u201d]", "The line has curly quotes. Type straight ones."),
]
_BY_FORMAT = {
    "YAML": [
        (r"^ *\t", "Indent with spaces, not tabs."),
        (r"^[ -]*\w+: +[^\"'{\[].*: ", "Put text that has a colon in quotes."),
        (r"[\[{].*\$\{", "Put ${NAME} in quotes."),
    ],
    "JSON": [
        (r"^\s*(//|/\*|#)", "JSON has no comments. Remove it, or use YAML."),
        (r"^\s*[\]}]|,\s*[\]}]", "If a comma comes before a closing bracket, remove it."),
    ],
}


def not_valid(format: str, problem: str, text: str, line: int | None) -> str:
    """Never quotes the line, which may hold a key."""
    written = "".join(text.split("\n")[line - 1 : line])[:1000] if line else ""
    causes = _CAUSES + _BY_FORMAT.get(format, [])
    hint = next((f" {advice}" for sign, advice in causes if re.search(sign, written)), "")
    if not hint and format == "YAML" and (at := text.find(":\xa0")) >= 0:  # noticed a line late
        line = text.count("\n", 0, at) + 1
        hint = f" Line {line} has a no-break space after its colon. Type a plain one."
    return f"This is not valid {format}: {problem}.{hint}"


# FOLD: A team file to plain data.

MAX_BYTES = 2**20


def read(path: Path, place: Place) -> Any:
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise place.error(f"The name of a team file ends in one of {', '.join(_PARSERS)}.")
    try:
        if is_store_file(path):
            raise place.error(f"The file {STORE_FILE} Name a team file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise place.error(f"A team file may have {MAX_BYTES >> 20} MiB. Split the team.")
        text = re.sub("\r\n?", "\n", decode(data, str(path)))
    except OSError as error:
        raise place.error(f"The file cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise place.error(f"The file cannot be read: {error}. Save it as UTF-8.") from None
    try:
        return parse(text, place) if text.strip() else None
    except RecursionError:
        raise place.error(TOO_DEEP) from None
    except (ValueError, OverflowError) as error:  # the second for an escape beyond Unicode
        line = int(found[1]) if (found := re.search(r"line (\d+),? column", str(error))) else None
        problem = not_valid(path.suffix[1:].upper(), str(error), text, line)
        raise place.error(problem, line) from None


def _yaml(text: str, place: Place) -> Any:
    from retinue.teams.yaml_reader import parse  # PyYAML is slow to import

    return parse(text, place)


def _toml(text: str, place: Place) -> Any:
    return tomllib.loads(text)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as it was written, repeated keys and all."""


def _json(text: str, place: Place) -> Any:
    return _without_repeats(json.loads(text, object_pairs_hook=_Pairs), place)


def _without_repeats(value: Any, place: Place) -> Any:
    if not isinstance(value, list):
        return value
    if not isinstance(value, _Pairs):
        return [_without_repeats(item, place / index) for index, item in enumerate(value)]
    mapping = {}
    for key, item in value:
        if key in mapping:
            raise (place / key).error(DUPLICATE.format(key))
        mapping[key] = _without_repeats(item, place / key)
    return mapping


_PARSERS = {".yaml": _yaml, ".yml": _yaml, ".toml": _toml, ".json": _json}
