"""YAML to plain data. No tag is obeyed, so a file can make nothing else.

PyYAML's own reading follows YAML 1.1, where `no` is false, `007` is seven and `2030-01-01` is a
date. That would quietly change the labels in a schema, so here they stay text.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from retinue.teams.reading import (
    DUPLICATE,
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY,
    Place,
    not_valid,
)

_DIGITS = r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)"
_PLAIN: list[tuple[re.Pattern[str], Callable[[str], object]]] = [
    (re.compile("|~|null|Null|NULL"), lambda text: None),
    (re.compile("true|True|TRUE"), lambda text: True),
    (re.compile("false|False|FALSE"), lambda text: False),
    (re.compile(_DIGITS), int),
    (re.compile(rf"({_DIGITS}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?"), float),
]


def parse(text: str, place: Place) -> Any:
    try:
        return _Reader(text).document(place)
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, and any key in it
        problem, line = str(error.problem), mark.line + 1 if (mark := error.problem_mark) else None
        if error.context_mark:
            problem += f" ({error.context}, from line {error.context_mark.line + 1})"
        raise place.error(not_valid("YAML", problem, text, line), line) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise place.error("YAML allows no control character. Remove it.", line) from None


class _Reader:
    """Reads the parser's events, so that it can stop as soon as a limit is passed."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, yaml.SafeLoader)
        self._anchors: dict[str | None, tuple[Any, int]] = {}  # a value, and how many it holds
        self._count = 0

    def document(self, place: Place) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, place)
                if found is not None and value is not None:
                    raise place.error("A second document begins. Keep one.", _line(event))
                found = value if found is None else found
        return found

    def _value(self, event: Any, place: Place) -> Any:
        place.lines.setdefault(place.keys, _line(event))
        before, self._count = self._count, self._count + 1
        if len(place.keys) > MAX_DEPTH:
            raise Place(place.file).error(TOO_DEEP, _line(event))
        if self._count > MAX_VALUES:
            raise place.error(TOO_MANY)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(f"The alias *{event.anchor} needs a finished anchor above it.")
            value, size = self._anchors[event.anchor]
            self._count += size - 1
            return value
        if event.tag is not None:
            raise place.error("A team file has no YAML tags. Put text that has a ! in quotes.")
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(place)
        else:
            value = self._mapping(place)
        self._anchors[event.anchor] = value, self._count - before
        return value

    def _list(self, place: Place) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._value(event, place / len(items)))
        return items

    def _mapping(self, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise place.error("A key must be text. Put any {{ in quotes.", _line(event))
            key, at = event.value, place / event.value
            at.lines[at.keys] = _line(event)
            if key in own:
                raise at.error(DUPLICATE.format(key))
            own[key] = self._value(next(self._events), at)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise (place / "<<").error("Only a mapping can be merged, as in `<<: *reader`.")
            own |= {key: value for key, value in other.items() if key not in own}
        return own


def _scalar(event: yaml.ScalarEvent) -> object:
    if event.style is None:  # not quoted
        for pattern, convert in _PLAIN:
            if pattern.fullmatch(event.value):
                return convert(event.value)
    return event.value


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
