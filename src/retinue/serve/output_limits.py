"""Limits on the `output` schema that a client sends.

An output is checked against the schema on the loop that every agent shares. The worker limits the
time for that (`agents/output_cost.py`), but can stop only between steps. So what could make one
step long is refused here, before the send is stored. A try of a pattern that passes, at one
position, is linear in the text.
"""

import re
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from retinue.checks import invalid
from retinue.errors import RetinueError

_MAX_VALUES = 2000
_MAX_CHARACTERS = 1_000_000  # A request to a provider may have each `$ref` written out.

_UNBOUNDED = {"$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
_VARYING_REPEAT = re.compile(r"[*+?]|\{\d*,\d*\}")


def check_cost(schema: dict[str, Any]) -> None:
    """Raise unless `schema` is within the limits once each `$ref` in it is written out.

    Any object may be the target of a `$ref`, so each is read as if it were a schema.
    """
    values = characters = 0
    # With each value goes whether it lies in a part with an `$id`, which changes what `$ref` means.
    waiting: list[tuple[object, bool]] = [(schema, False)]
    while waiting:
        value, has_own_id = waiting.pop()
        children, patterns = value if isinstance(value, list) else [], []
        if isinstance(value, dict):
            if unbounded := _UNBOUNDED.intersection(value):
                raise _refused(f"may not use {min(unbounded)}")
            has_own_id |= value is not schema and bool(_texts(value, "$id", "id"))
            targets = [_target(schema, ref, has_own_id) for ref in _texts(value, "$ref")]
            children, patterns = [*value.values(), *targets], _patterns(value)
        values += len(children) + sum(map(len, patterns))
        if values > _MAX_VALUES:
            raise _refused(
                f"may have {_MAX_VALUES:,} values once each `$ref` is written out, and so may not "
                "refer to itself"
            )
        characters += _characters_in(value)
        if characters > _MAX_CHARACTERS:
            raise _refused(
                f"may have {_MAX_CHARACTERS:,} characters once each `$ref` is written out"
            )
        for pattern in filter(_may_backtrack, patterns):
            raise _refused(
                f"may not have the pattern {pattern!r}: a pattern may have no group, and one "
                "repeat whose length varies"
            )
        waiting += [(child, has_own_id) for child in children]


def _characters_in(value: object) -> int:
    """The length of a text, or of an object's keys."""
    if isinstance(value, dict):
        return sum(map(len, value))
    return len(value) if isinstance(value, str) else 0


def _texts(part: dict[str, Any], *keywords: str) -> list[str]:
    return [part[each] for each in keywords if isinstance(part.get(each), str)]


def _patterns(part: dict[str, Any]) -> list[str]:
    of_names = part.get("patternProperties")
    return [*_texts(part, "pattern"), *(of_names if isinstance(of_names, dict) else ())]


def _may_backtrack(pattern: str) -> bool:
    """Whether it has a group, or more than one repeat whose length varies."""
    shape = _ESCAPE_OR_CLASS.sub("x", pattern)
    return "(" in shape or len(_VARYING_REPEAT.findall(shape)) > 1


def _target(schema: dict[str, Any], ref: str, has_own_id: bool) -> object:
    if has_own_id:
        raise _refused("may not have a `$ref` in a part with an `$id` of its own")
    try:
        return Registry().resolver_with_root(Resource.opaque(schema)).lookup(ref).contents
    except (Unresolvable, TypeError, ValueError):
        raise invalid(
            f"output refers to {ref!r}, which is not inside it. The server fetches nothing, so "
            "use a pointer such as '#/$defs/name'."
        ) from None


def _refused(rule: str) -> RetinueError:
    return invalid(
        f"Over HTTP, output {rule}. Simplify it, or make it the agent's `output` in the team file."
    )
