"""Checks a body against one of the request types of OpenAI's or Anthropic's SDK."""

from collections.abc import Iterable, Sequence
from functools import cache
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from typing_extensions import is_typeddict


def check(value, kind, path="body"):
    """Raise `ValueError` at any depth for a wrong type, a missing key or an unknown one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return
    if origin in (Annotated, Required, NotRequired):
        check(value, arguments[0], path)
    elif origin in (Union, UnionType):
        _check_union(value, arguments, path)
    elif origin is Literal:
        _require(value in arguments, f"{path}: {value!r} is none of {arguments}")
    elif is_typeddict(kind):
        _check_fields(value, kind, path)
    elif origin is dict:
        check(value, dict, path)
        for name, child in value.items():
            check(child, arguments[1], f"{path}.{name}")
    elif origin in (list, Iterable, Sequence) or "SequenceNotStr" in str(origin):
        check(value, list, path)
        for index, child in enumerate(value):
            check(child, arguments[0], f"{path}[{index}]")
    else:
        _require(type(value) is kind or (type(value), kind) == (int, float), f"{path}: not {kind}")


def _check_union(value, options, path):
    faults = []
    for option in options:
        try:
            return check(value, option, path)
        except ValueError as fault:
            faults.append(str(fault))
    raise ValueError(max(faults, key=lambda fault: len(fault.partition(":")[0])))


def _check_fields(value, kind, path):
    check(value, dict, path)
    fields = _fields(kind)
    required = {name for name, field in fields.items() if get_origin(field) is Required}
    _require(value.keys() <= fields.keys(), f"{path}: unknown {value.keys() - fields.keys()}")
    _require(required <= value.keys(), f"{path}: missing {required - value.keys()}")
    for name, child in value.items():
        check(child, fields[name], f"{path}.{name}")


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def _require(holds, fault):
    if not holds:
        raise ValueError(fault)
