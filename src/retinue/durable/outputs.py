"""Typed output across processes. A send holds its type's schema, and a name to find the type by.

A name is only ever looked up among the modules that the worker has imported for itself.
"""

import functools
import math
import operator
import sys
import types
import typing
from typing import Any
from weakref import WeakValueDictionary

from retinue.agents.output import Output, output_for, output_for_stored
from retinue.durable.formats import corrupt
from retinue.errors import RetinueError
from retinue.tools.schema import Schema

_UNION = "|"

# A schema that was sent as plain data may be a stranger's, so a check against it has a limit.
_CHECK_SECONDS = 1.0

# The classes that this process has named, which covers those that were defined in a function.
_named: WeakValueDictionary[str, type] = WeakValueDictionary()


def name_of(kind: Any) -> Any:
    """`"module:qualname"` for a class, or a list of a generic's origin and its arguments."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return name_of(arguments[0])
    if origin is typing.Literal:
        return [_UNION, *(name_of(type(each)) for each in arguments)]
    if origin is not None:
        is_union = origin in (typing.Union, types.UnionType)
        return [_UNION if is_union else name_of(origin), *map(name_of, arguments)]
    if kind is ...:
        return "builtins:Ellipsis"
    if not hasattr(kind, "__module__") or not hasattr(kind, "__name__"):
        return None
    name = f"{kind.__module__}:{getattr(kind, '__qualname__', kind.__name__)}"
    if isinstance(kind, type):
        _named[name] = kind
    return name


def _find(name: Any) -> Any:
    if isinstance(name, list):
        arguments = tuple(map(_find, name[1:]))
        if name[0] == _UNION:
            return functools.reduce(operator.or_, arguments)
        return _find(name[0])[arguments]
    if name == "builtins:NoneType":
        return types.NoneType
    if known := _named.get(name):
        return known
    module, _, path = name.partition(":")
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = vars(found)[part]  # With getattr, a lazy module could import something.
    is_alias = type(found).__name__ in ("NewType", "TypeAliasType")
    if not (isinstance(found, type) or is_alias or found is ...):
        raise LookupError(name)
    return found


def _output_named(name: Any) -> Output | None:
    try:
        return None if name is None else output_for(_find(name))
    except (LookupError, TypeError, AttributeError, RetinueError):
        return None


class HostedOutput(Output):
    """Builds the real type, if it is at hand, for its validators and for `check_output`.

    What is stored is `data`, the model's own JSON, from which each reader builds the type anew.
    """

    __slots__ = ("_plain", "_typed", "data")

    def __init__(self, schema: Schema, typed: Output | None, seconds: float = math.inf) -> None:
        super().__init__(schema, self._build_both, seconds=seconds)
        try:
            self._plain = output_for_stored(schema, seconds)
        except ValueError as error:  # No sender would have taken a schema that is nested so deeply.
            raise corrupt(error) from None
        self._typed = typed
        self.data: Any = None

    def _build_both(self, data: Any) -> Any:
        value = data
        if self._typed is not None:
            try:
                value = self._typed.of(data)
            except ValueError:
                if self._typed.source == self.source or _fits(self._typed.source, data):
                    raise
                # The type's fields have changed since the send, so only the sender can judge.
        self.data = self._plain.of(data)
        return value


def _fits(schema: Schema, data: Any) -> bool:
    try:
        output_for_stored(schema).of(data)
    except ValueError:
        return False
    return True


def hosted_output(
    schema: Schema, name: Any, sent: Output | None, default: Output | None
) -> HostedOutput:
    """The sender's own type, or else the one of that name, or else the agent's if it fits."""
    found = [sent, named := _output_named(name), default]
    same = (each for each in found if each and each.kind is not None and each.source == schema)
    return HostedOutput(schema, next(same, named), _CHECK_SECONDS if name is None else math.inf)
