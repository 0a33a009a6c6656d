"""Names by which another process can find a type.

A name is only ever looked up among the modules that a process has imported for itself.
"""

import functools
import operator
import sys
import types
import typing
from typing import Any
from weakref import WeakValueDictionary

_UNION = "|"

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


def type_named(name: Any) -> Any:
    """`None` if this process has no such type."""
    try:
        return None if name is None else _find(name)
    except (LookupError, TypeError, AttributeError):
        return None
