"""Python types as JSON Schema, and JSON data as values of those types.

msgspec does both for Structs, attrs classes, dataclasses and TypedDicts. The hooks here add
pydantic's types and paths.
"""

import contextlib
import functools
import re
import sys
import typing
from pathlib import PurePath
from typing import Any, TypeAlias

import msgspec
from msgspec import inspect as types

from retinue.actors.elsewhere import strays_as_errors
from retinue.messages.text import to_json

Schema: TypeAlias = dict[str, Any]

_LATER = "x-later"  # marks a schema that is filled in once all of pydantic's types are known


def schema_of(kind: Any) -> Schema:
    """A self-contained schema whose root is no `$ref`. Raises `TypeError` if there is none."""
    kind = _adapted(kind)
    adapted: list[Adapted] = []

    def describe(custom: Any) -> Schema:
        if isinstance(custom := _adapted(custom), Adapted):
            adapted.append(custom)
            return {_LATER: len(adapted)}
        if custom is object:
            return {_LATER: 0}
        if issubclass(custom, PurePath):
            return {"type": "string"}
        raise TypeError(f"{custom.__name__} is not a type that JSON can express")

    schema = msgspec.json.schema(kind, schema_hook=describe)
    mark_times(msgspec.inspect.type_info(kind), schema, dict(schema.get("$defs", {})))
    described, definitions = schemas(adapted) if adapted else ([], {})
    fillings = [{}, *described]
    for part in parts_of(schema):
        part |= fillings[part.pop(_LATER, 0)] | part
    schema["$defs"] = schema.get("$defs", {}) | definitions
    return polish(schema)


def convert(data: object, kind: Any) -> Any:
    """Build a `kind`, or raise `ValueError`. It shares nothing with `data`, which is history."""
    with strays_as_errors:  # A type may have validators.
        return _decoder(kind).decode(to_json(data))


@functools.lru_cache(maxsize=256)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Lax, since models write `3.0` or `"3"` for `3`."""
    return msgspec.json.Decoder(_adapted(kind), strict=False, dec_hook=_build)


def _build(kind: Any, data: Any) -> Any:
    if isinstance(kind := _adapted(kind), Adapted):
        return validate(kind, data)
    return data if kind is object else kind(data)


# FOLD: Types that only pydantic understands, handed to it. It is imported only if the user has it.


class Adapted(type):
    """Stands for a pydantic type, so that msgspec passes its data and its schema to our hooks."""

    adapter: Any

    def __instancecheck__(cls, value: object) -> bool:
        return True  # the adapter has checked it


def adapt(kind: Any) -> Any:
    """`kind`, as a whole in pydantic's care if it names pydantic's types and none of msgspec's."""
    if "pydantic" not in sys.modules:
        return kind
    parts = [kind]
    for part in parts:
        parts += typing.get_args(part)
    if not any(map(is_pydantic, parts)) or any(map(_is_msgspec, parts)):
        return kind
    import pydantic

    with contextlib.suppress(pydantic.PydanticUserError):  # msgspec may know the other parts
        return Adapted("Adapted", (), {"adapter": pydantic.TypeAdapter(kind)})
    return kind


_adapted = functools.lru_cache(maxsize=256)(adapt)


def is_pydantic(part: object) -> bool:
    """Whether this is one of pydantic's classes or constraints, or a class made with it."""
    home = str(getattr(part, "__module__", "")).partition(".")[0]
    return home in ("pydantic", "annotated_types") or hasattr(part, "__pydantic_validator__")


def _is_msgspec(part: object) -> bool:
    return isinstance(part, msgspec.Meta) or hasattr(part, "__struct_fields__")


def schemas(kinds: list[Adapted]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A schema for each type, and their definitions, under names that msgspec never gives."""
    import pydantic

    try:
        each, shared = pydantic.TypeAdapter.json_schemas(
            [(index, "validation", kind.adapter) for index, kind in enumerate(kinds)],
            ref_template="#/$defs/:{model}",
        )
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from None
    return list(each.values()), {f":{name}": one for name, one in shared.get("$defs", {}).items()}


def validate(kind: Adapted, data: object) -> Any:
    import pydantic

    try:
        # As JSON, because a strict model takes a date or a UUID from a string in no other way.
        return kind.adapter.validate_json(to_json(data))
    except pydantic.ValidationError as error:
        # pydantic's own message quotes the data, which may be a child's conversation (G4).
        faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
        raise ValueError("; ".join(": ".join(filter(None, fault)) for fault in faults)) from None


# FOLD: A generated JSON Schema, made fit for a model to read.

_DEFINED = "#/$defs/"
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs")
_HOLDERS_OF_SCHEMAS = (
    "items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf",
)  # fmt: skip


def polish(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline the root, name definitions after their classes, and drop what tells nothing."""
    definitions = schema.pop("$defs")
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").removeprefix(_DEFINED)] | schema
    named = _gather(schema, definitions)
    if named:
        schema["$defs"] = named
    for part in parts_of(schema):
        part.pop("discriminator", None)  # OpenAPI's word; each choice already names its tag
        for name, inner in (part.get("properties", {}) | part.get("$defs", {})).items():
            if _letters(inner.get("title", "")) == _letters(name):
                inner.pop("title", None)
        # Several providers refuse an `enum` that has no `type`.
        kinds = {type(choice) for choice in part.get("enum", ())}
        if len(kinds) == 1 and (json_type := _JSON_TYPES.get(kinds.pop())):
            part.setdefault("type", json_type)
    return schema


def _gather(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """The definitions in use, renamed. Classes with one name get a number, not a module path."""
    names: dict[str, str] = {}
    referrers = {id(part): part for part in parts_of(schema)}
    waiting = list(referrers.values())
    for part in waiting:
        old = part.get("$ref", "").removeprefix(_DEFINED)
        if old not in definitions:
            continue
        if old not in names:
            title = re.sub(r"\W+", "_", definitions[old].get("title", old), flags=re.A).strip("_")
            choices = (f"{title}{n if n > 1 else ''}" for n in range(1, len(names) + 2))
            names[old] = next(name for name in choices if name not in names.values())
            # A recursive root shares its parts with its own definition.
            fresh = [inner for inner in parts_of(definitions[old]) if id(inner) not in referrers]
            referrers |= {id(inner): inner for inner in fresh}
            waiting += fresh
        part["$ref"] = _DEFINED + names[old]
    return {new: definitions[old] for old, new in names.items()}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def parts_of(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema, and every schema inside it."""
    found = [schema]
    for part in found:
        inner = [value for key in _MAPS_OF_SCHEMAS for value in part.get(key, {}).values()]
        for held in map(part.get, _HOLDERS_OF_SCHEMAS):
            inner += held if isinstance(held, list) else [held]
        found += [item for item in inner if isinstance(item, dict)]
    return found


def mark_times(kind: types.Type, schema: Any, unvisited: dict[str, Any]) -> None:
    """Give times a `format`. msgspec calls them plain strings unless they need a time zone."""
    inner: list[tuple[types.Type, Any]] = []
    match kind:
        case types.DateTimeType(tz=None) if schema.get("type") == "string":
            schema.setdefault("format", "date-time")
        case types.TimeType(tz=None) if schema.get("type") == "string":
            schema.setdefault("format", "time")
        case types.Metadata():
            inner = [(kind.type, schema)]
        case types.UnionType():
            inner = [(one, choice) for one in kind.types for choice in schema.get("anyOf", ())]
        case types.CollectionType():
            inner = [(kind.item_type, schema.get("items"))]
        case types.DictType():
            inner = [(kind.value_type, schema.get("additionalProperties"))]
        case types.StructType() | types.DataclassType() | types.TypedDictType():
            name = schema.get("$ref", "").removeprefix(_DEFINED)
            if unvisited.get(name, {}).get("title", "").partition("[")[0] == kind.cls.__name__:
                fields = unvisited.pop(name).get("properties", {})
                inner = [(field.type, fields.get(field.encode_name)) for field in kind.fields]
    for one, its_schema in inner:
        if isinstance(its_schema, dict):
            mark_times(one, its_schema, unvisited)
