"""A generated JSON Schema, made fit for a model to read."""

import re
from typing import Any

from msgspec import inspect as types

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
