"""Plain data to the classes of a definition, with the place of whatever does not fit.

`msgspec.convert` would do the same, but its errors hide the keys of a mapping and suggest nothing.
No error here quotes a value that could be a secret.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from msgspec import inspect

from retinue.messages.text import clean
from retinue.teams.places import Place

T = TypeVar("T")

_MAPPING, _LIST, _TEXT = "a mapping of keys to values", "a list", "text"
_WHOLE, _NUMBER, _BOOL = "a whole number", "a number", "true or false"

_VALUES: dict[Any, str] = {
    bool: _BOOL, int: _WHOLE, float: _NUMBER, str: _TEXT, list: _LIST, tuple: _LIST,
    Mapping: _MAPPING, type(None): "nothing",
}  # fmt: skip
_TYPES: dict[type[inspect.Type], str] = {
    inspect.BoolType: _BOOL, inspect.IntType: _WHOLE, inspect.FloatType: _NUMBER,
    inspect.StrType: _TEXT, inspect.ListType: _LIST, inspect.DictType: _MAPPING,
    inspect.StructType: _MAPPING, inspect.DataclassType: _MAPPING,
}  # fmt: skip

_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def shaped(value: object, kind: type[T], place: Place) -> T:
    made: T = _shaped(value, _info(kind), place)
    return made


def _shaped(value: Any, kind: inspect.Type, place: Place) -> Any:
    choices = _choices(kind)
    value = _as_number(value, choices)
    match _fitting(value, choices, place):
        case inspect.StructType() | inspect.DataclassType() as record:
            return _record(value, record, place)
        case inspect.DictType(value_type=inner):
            return {str(key): _shaped(item, inner, place / str(key)) for key, item in value.items()}
        case inspect.ListType(item_type=inner):
            return [_shaped(item, inner, place / index) for index, item in enumerate(value)]
        case inspect.LiteralType(values=valid) if value not in valid:
            raise place.unknown("value", str(value), [str(each) for each in valid])
        case inspect.StrType():
            return clean(str(value))  # an escape can spell half of a character
    return value


def _record(
    value: Mapping[Any, Any], kind: inspect.StructType | inspect.DataclassType, place: Place
) -> Any:
    fields = {field.name: field for field in kind.fields}
    given = {}
    for key, item in value.items():
        if key not in fields:
            raise (place / str(key)).unknown("key", str(key), fields)
        if item is not None:  # YAML's `tools:` with nothing after it
            given[key] = _shaped(item, fields[key].type, place / key)
    for name, field in fields.items():
        if field.required and name not in given:
            raise place.error(f"The key {name!r} is missing. Add it.")
    with place.blamed():
        return kind.cls(**given)


def _choices(kind: inspect.Type) -> list[inspect.Type]:
    match kind:
        case inspect.Metadata(type=inner):
            return _choices(inner)
        case inspect.UnionType(types=inners):
            return [choice for inner in inners for choice in _choices(inner)]
    return [] if isinstance(kind, inspect.NoneType) else [kind]


def _as_number(value: object, choices: list[inspect.Type]) -> object:
    """`"50"` and `50.0` can only mean 50 where nothing but a number fits."""
    wanted = {_word_for_type(each) for each in choices if not isinstance(each, inspect.AnyType)}
    if isinstance(value, str) and wanted == {_WHOLE} and re.fullmatch(r"\d{1,18}", value):
        return int(value)
    if isinstance(value, str) and wanted == {_NUMBER} and re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    if isinstance(value, float) and _WHOLE in wanted and value.is_integer():
        return int(value)
    return value


def _fitting(value: object, choices: list[inspect.Type], place: Place) -> inspect.Type:
    if isinstance(choices[0], inspect.AnyType):
        return choices[0]
    found, wanted = _word_for(value), {_word_for_type(choice): choice for choice in choices}
    # A whole number serves as text too, as a port does in a command.
    for word in (_WHOLE, _NUMBER, _TEXT) if found == _WHOLE else (found,):
        if word in wanted:
            return wanted[word]
    hint = ""
    if _TEXT in wanted and found in (_BOOL, _NUMBER):
        hint = " Put it in quotes."
    elif _LIST in wanted and found == _TEXT:
        hint = " Write it as [first, second]."
    elif found == _TEXT and wanted.keys() & {_WHOLE, _NUMBER}:
        hint = " Write it in digits, with no separators."
    raise place.error(f"Expected {' or '.join(wanted)}, but found {found}.{hint}")


def _word_for(value: object) -> str:
    words = (word for kind, word in _VALUES.items() if isinstance(value, kind))
    return next(words, f"a {type(value).__name__}")


def _word_for_type(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return _word_for(kind.values[0])
    return _TYPES[type(kind)]
