"""Python types as JSON Schema, and JSON data as values of those types.

msgspec does both for Structs, attrs classes, dataclasses and TypedDicts. The hooks here add
pydantic models, without importing pydantic, and paths.
"""

from pathlib import PurePath
from typing import Any, TypeAlias

import msgspec

Schema: TypeAlias = dict[str, Any]

_JSON_TYPES = {str: "string", int: "integer"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs")
_HOLDERS_OF_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def schema_of(kind: object) -> Schema:
    """A self-contained schema whose root is no `$ref`. Raises `TypeError` if there is none."""
    definitions: Schema = {}

    def describe(custom: Any) -> Schema:
        if hasattr(custom, "model_json_schema"):
            described: Schema = custom.model_json_schema()
            definitions.update(described.pop("$defs", {}))
            return described
        if custom is object:
            return {}
        if issubclass(custom, PurePath):
            return {"type": "string"}
        raise TypeError(f"{custom.__name__} is not a type that JSON can express")

    schema = msgspec.json.schema(kind, schema_hook=describe)
    definitions |= schema.pop("$defs", {})
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        schema = dict(definitions[name])
        if not any(
            part.get("$ref") == f"#/$defs/{name}" for part in _parts({"$defs": definitions})
        ):
            del definitions[name]
    if definitions:
        schema["$defs"] = definitions
    for part in _parts(schema):
        # Several providers refuse an `enum` that has no `type`.
        kinds = {type(choice) for choice in part.get("enum", ())}
        if len(kinds) == 1 and (named := _JSON_TYPES.get(kinds.pop())):
            part.setdefault("type", named)
    return schema


def _parts(schema: Schema) -> list[Schema]:
    """A schema, and every schema inside it."""
    found = [schema]
    for part in found:
        inner = [value for key in _MAPS_OF_SCHEMAS for value in part.get(key, {}).values()]
        for held in map(part.get, _HOLDERS_OF_SCHEMAS):
            inner += held if isinstance(held, list) else [held]
        found += [item for item in inner if isinstance(item, dict)]
    return found


def convert(data: object, kind: Any) -> Any:
    """Build a `kind`, or raise `ValueError`. Lax, since models write `3.0` or `"3"` for `3`."""
    return msgspec.convert(data, kind, strict=False, str_keys=True, dec_hook=_build)


def _build(kind: Any, data: Any) -> Any:
    if not hasattr(kind, "model_validate"):
        return data if kind is object else kind(data)
    try:
        return kind.model_validate(data)
    except ValueError as error:
        # pydantic's own message quotes the data, which may be a child's conversation (G4).
        faults = error.errors()  # type: ignore[attr-defined]
        raise ValueError(
            "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults)
        ) from None
