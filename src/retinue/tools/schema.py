"""Python types as JSON Schema, and JSON data as values of those types.

msgspec does both for Structs, attrs classes, dataclasses and TypedDicts. It calls a hook for any
class that it does not know, and that is how pydantic comes in: `adapt` replaces a type that needs
pydantic by a stand-in class, and the hooks pass that class's schema and data to pydantic. pydantic
is imported only if the program has already imported it.

A generated schema is then simplified, because a model reads it and pays for each token.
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

from retinue.actors.user_code import strays_as_errors
from retinue.messages.text import to_json

Schema: TypeAlias = dict[str, Any]

_REF_PREFIX = "#/$defs/"
_PLACEHOLDER = "x-placeholder"
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs")
_HOLDERS_OF_SCHEMAS = (
    "items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf",
)  # fmt: skip


def schema_of(kind: Any) -> Schema:
    """A self-contained schema whose root is no `$ref`. Raises `TypeError` if there is none."""
    kind = _adapted(kind)
    stand_ins: list[_PydanticType] = []

    # pydantic must describe all its types at once, so that they share their definitions. Until then
    # each has a numbered placeholder. Number 0 is the empty schema, which a hook may not return.
    def describe(custom: Any) -> Schema:
        if isinstance(custom := _adapted(custom), _PydanticType):
            stand_ins.append(custom)
            return {_PLACEHOLDER: len(stand_ins)}
        if custom is object:
            return {_PLACEHOLDER: 0}
        if issubclass(custom, PurePath):
            return {"type": "string"}
        raise TypeError(f"{custom.__name__} is not a type that JSON can express")

    schema = msgspec.json.schema(kind, schema_hook=describe)
    _add_time_formats(types.type_info(kind), schema, dict(schema.get("$defs", {})))
    described, definitions = _pydantic_schemas(stand_ins) if stand_ins else ([], {})
    replacements = [{}, *described]
    for part in _subschemas(schema):
        part |= replacements[part.pop(_PLACEHOLDER, 0)] | part
    return _simplify(schema, schema.pop("$defs", {}) | definitions)


def convert(data: object, kind: Any) -> Any:
    """Build a `kind`, or raise `ValueError`. The value shares no list or dict with `data`."""
    try:
        return _decoder(kind).decode(to_json(data))
    except BaseException:
        with strays_as_errors:  # A type's validators are the user's code.
            raise


@functools.lru_cache(maxsize=256)
def exact_decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """For JSON that a program wrote, which must be of the very type. It may raise `TypeError`."""
    return msgspec.json.Decoder(_adapted(kind), dec_hook=_decode_dumped)


def _decode_dumped(kind: Any, data: Any) -> Any:
    """pydantic writes a field under its name, and by default reads it under its alias."""
    if isinstance(adapted := _adapted(kind), _PydanticType):
        return adapted.validate(data, by_name=True)
    return _decode_custom(kind, data)


@functools.lru_cache(maxsize=256)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """The decoder is lax, since models write `3.0` or `"3"` for `3`."""
    return msgspec.json.Decoder(_adapted(kind), strict=False, dec_hook=_decode_custom)


def _decode_custom(kind: Any, data: Any) -> Any:
    if isinstance(kind := _adapted(kind), _PydanticType):
        return kind.validate(data)
    return data if kind is object else kind(data)


class _PydanticType(type):
    """The metaclass of the classes that stand in for pydantic's types."""

    adapter: Any

    def __instancecheck__(cls, value: object) -> bool:
        return True  # msgspec asks this of each value that `validate` has already checked.

    def validate(cls, data: object, *, by_name: bool = False) -> Any:
        import pydantic

        has_option = by_name and tuple(map(int, pydantic.VERSION.split(".")[:2])) >= (2, 11)
        options = {"by_name": True} if has_option else {}
        try:
            # A strict model takes a date or a UUID from a string only if that comes as JSON.
            return cls.adapter.validate_json(to_json(data), **options)
        except pydantic.ValidationError as error:
            # pydantic's own message quotes the data, which may be a child's conversation (G4).
            faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
            raise ValueError("; ".join(": ".join(filter(None, each)) for each in faults)) from None


def adapt(kind: Any) -> Any:
    """A stand-in for `kind` if it names pydantic's types and none of msgspec's, or else `kind`."""
    if "pydantic" not in sys.modules:
        return kind
    parts = [kind]
    for part in parts:
        parts += typing.get_args(part)
    if not any(map(_is_pydantic, parts)) or any(map(_is_msgspec, parts)):
        return kind
    import pydantic

    with contextlib.suppress(pydantic.PydanticUserError):  # msgspec may know the other parts.
        return _PydanticType("Adapted", (), {"adapter": pydantic.TypeAdapter(kind)})
    return kind


_adapted = functools.lru_cache(maxsize=256)(adapt)


def _is_pydantic(part: object) -> bool:
    """Whether this is one of pydantic's classes or constraints, or a class made with it."""
    package = str(getattr(part, "__module__", "")).partition(".")[0]
    return package in ("pydantic", "annotated_types") or hasattr(part, "__pydantic_validator__")


def _is_msgspec(part: object) -> bool:
    return isinstance(part, msgspec.Meta) or hasattr(part, "__struct_fields__")


def _pydantic_schemas(kinds: list[_PydanticType]) -> tuple[list[Schema], dict[str, Schema]]:
    """A schema for each type, and their definitions, under names that msgspec never gives."""
    import pydantic

    try:
        each, shared = pydantic.TypeAdapter.json_schemas(
            [(index, "validation", kind.adapter) for index, kind in enumerate(kinds)],
            ref_template=_REF_PREFIX + ":{model}",
        )
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from None
    return list(each.values()), {f":{name}": one for name, one in shared.get("$defs", {}).items()}


def _simplify(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Inline the root, keep the definitions in use, and drop what tells a model nothing."""
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").removeprefix(_REF_PREFIX)] | schema
    if used := _rename_definitions(schema, definitions):
        schema["$defs"] = used
    for part in _subschemas(schema):
        part.pop("discriminator", None)  # This is OpenAPI's, and each choice already names its tag.
        for name, inner in (part.get("properties", {}) | part.get("$defs", {})).items():
            if _letters(inner.get("title", "")) == _letters(name):
                inner.pop("title", None)
        # Several providers refuse an `enum` that has no `type`.
        kinds = {type(choice) for choice in part.get("enum", ())}
        if len(kinds) == 1 and (json_type := _JSON_TYPES.get(kinds.pop())):
            part.setdefault("type", json_type)
    return schema


def _rename_definitions(schema: Schema, definitions: dict[str, Schema]) -> dict[str, Schema]:
    """Name each definition that `schema` reaches after its class, and return those definitions.

    Classes that share a name are told apart by a number, and not by the path of their module.
    """
    names: dict[str, str] = {}
    parts = list({id(part): part for part in _subschemas(schema)}.values())
    seen = set(map(id, parts))
    for part in parts:
        old = part.get("$ref", "").removeprefix(_REF_PREFIX)
        if old not in definitions:
            continue
        if old not in names:
            title = re.sub(r"\W+", "_", definitions[old].get("title", old), flags=re.A).strip("_")
            choices = (f"{title}{n if n > 1 else ''}" for n in range(1, len(names) + 2))
            names[old] = next(name for name in choices if name not in names.values())
            # A recursive root shares its parts with its own definition.
            unseen = [inner for inner in _subschemas(definitions[old]) if id(inner) not in seen]
            seen.update(map(id, unseen))
            parts += unseen
        part["$ref"] = _REF_PREFIX + names[old]
    return {new: definitions[old] for old, new in names.items()}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _subschemas(schema: Schema) -> list[Schema]:
    """A schema, and every schema inside it."""
    found = [schema]
    for part in found:
        inner = [value for key in _MAPS_OF_SCHEMAS for value in part.get(key, {}).values()]
        for held in map(part.get, _HOLDERS_OF_SCHEMAS):
            inner += held if isinstance(held, list) else [held]
        found += [item for item in inner if isinstance(item, dict)]
    return found


def _add_time_formats(kind: types.Type, schema: Schema, unvisited: dict[str, Schema]) -> None:
    """Give times a `format`. msgspec calls them plain strings unless they need a time zone.

    This walks a type and its schema together. It takes each definition out of `unvisited` as it
    enters it, so that the walk of a recursive type ends.
    """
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
            name = schema.get("$ref", "").removeprefix(_REF_PREFIX)
            if unvisited.get(name, {}).get("title", "").partition("[")[0] == kind.cls.__name__:
                fields = unvisited.pop(name).get("properties", {})
                inner = [(field.type, fields.get(field.encode_name)) for field in kind.fields]
    for one, its_schema in inner:
        if isinstance(its_schema, dict):
            _add_time_formats(one, its_schema, unvisited)
