"""A limit on the time that it takes to check an output against a stranger's schema.

The check runs on the loop that every agent shares, and nothing can interrupt it from outside. So
it is cut into short steps, and reads a stopwatch between them. A step is one subschema, one item
of `uniqueItems`, or one try of a pattern at one position.

The last is short only for the patterns that the server accepts (`serve/output_limits.py`). They
stay with `re`, since other engines give other verdicts, and `regex` can take a gigabyte to compile
a dozen characters.
"""

import math
import re
import time
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import attrs

_MAX_MATCH_STEPS = 300_000_000  # `re` does about this many comparisons in a second.
_MAX_MESSAGE = 2000

_FIXED_REPEAT = re.compile(r"\{(\d+)\}")
_TOO_COSTLY = "It takes too long to check against the schema. Give a shorter one."


class Stopwatch:
    """Counts this thread's processor time, so a busy machine changes no verdict."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds if seconds < math.inf else seconds
        self._look_at = time.perf_counter() + seconds  # This clock is cheaper, and never slower.

    def check(self) -> None:
        if time.perf_counter() > self._look_at:
            if (left := self._end - time.thread_time()) <= 0:
                raise ValueError(_TOO_COSTLY)
            self._look_at = time.perf_counter() + left


_stopwatch: ContextVar[Stopwatch] = ContextVar("retinue.stopwatch")


def errors_within(seconds: float, validator: Any, data: Any) -> list[Any]:
    """What `validator.iter_errors` gives. Raises `ValueError` if that takes more than `seconds`."""
    validator = _as_timed(validator)
    token = _stopwatch.set(Stopwatch(seconds))
    try:
        return list(validator.iter_errors(data))
    finally:
        _stopwatch.reset(token)


def _as_timed(validator: Any) -> Any:
    dialect: Any = type(validator)
    fields = [field for field in attrs.fields(dialect) if field.init]
    return _timed(dialect)(**{field.alias: getattr(validator, field.name) for field in fields})


@cache
def _timed(dialect: Any) -> Any:
    """A validator class with the same verdicts as `dialect`, which reads the stopwatch."""
    import jsonschema

    stock = dialect.VALIDATORS

    def pattern(validator: Any, wanted: str, data: Any, schema: Any) -> Iterator[Any]:
        if isinstance(data, str) and not _is_found(wanted, data):
            yield jsonschema.ValidationError(f"{data!r} does not match {wanted!r}")

    def unique_items(validator: Any, is_wanted: bool, data: Any, schema: Any) -> Iterator[Any]:
        if is_wanted and isinstance(data, list) and len(set(map(_identity, data))) < len(data):
            yield jsonschema.ValidationError(f"{data!r} has non-unique elements")

    def pattern_properties(validator: Any, parts: Any, data: Any, schema: Any) -> Iterator[Any]:
        for wanted, part in parts.items() if isinstance(data, dict) else ():
            for name, value in data.items():
                if _is_found(wanted, name):
                    yield from validator.descend(value, part, path=name, schema_path=wanted)

    def additional_properties(validator: Any, part: Any, data: Any, schema: Any) -> Any:
        if isinstance(data, dict) and (patterns := schema.get("patternProperties")):
            matched = [name for name in data if any(_is_found(each, name) for each in patterns)]
            schema = {"properties": {*schema.get("properties", ()), *matched}}
        return stock["additionalProperties"](validator, part, data, schema)

    made: Any = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        dialect,
        {
            "pattern": pattern,
            "uniqueItems": unique_items,
            "patternProperties": pattern_properties,
            "additionalProperties": additional_properties,
        },
    )
    stock_descend, stock_iter_errors, stock_evolve = made.descend, made.iter_errors, made.evolve

    def descend(validator: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        _stopwatch.get().check()
        return map(_shortened, stock_descend(validator, *arguments, **options))

    def iter_errors(validator: Any, data: Any) -> Iterator[Any]:
        _stopwatch.get().check()
        return map(_shortened, stock_iter_errors(validator, data))

    def evolve(validator: Any, **changes: Any) -> Any:
        evolved = stock_evolve(validator, **changes)
        # A part with a `$schema` of its own gets that dialect's class, which is not timed.
        return evolved if type(evolved) is made else _as_timed(evolved)

    made.descend, made.iter_errors, made.evolve = descend, iter_errors, evolve
    return made


def _is_found(pattern: str, text: str) -> bool:
    """Like `re.search`. A try may go back over all the text, with the whole pattern each time."""
    repeats = max(map(int, _FIXED_REPEAT.findall(pattern)), default=1)
    if len(text) * len(pattern) * repeats > _MAX_MATCH_STEPS:
        raise ValueError(_TOO_COSTLY)
    match, check = re.compile(pattern).match, _stopwatch.get().check
    for position in range(len(text) + 1):
        check()
        if match(text, position):
            return True
    return False


def _identity(data: Any) -> Hashable:
    """What equal JSON values have in common. 1 equals 1.0, but not `true`."""
    _stopwatch.get().check()
    if isinstance(data, list):
        return tuple(map(_identity, data))
    if isinstance(data, dict):
        return frozenset((name, _identity(value)) for name, value in data.items())
    return isinstance(data, bool), data


def _shortened(error: Any) -> Any:
    """A message may quote all the data, and there may be thousands at once."""
    _stopwatch.get().check()
    if len(error.message) > _MAX_MESSAGE:
        message = error.message.replace(repr(error.instance), "The value", 1)
        error.message = message if len(message) <= _MAX_MESSAGE else f"{message[:_MAX_MESSAGE]}…"
        error.args = ()  # They have the old message too.
    return error
