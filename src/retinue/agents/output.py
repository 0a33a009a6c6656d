"""Typed output: the schema that a model is given, and the reading of what it wrote."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from retinue.checks import invalid, is_type, json_object, shown
from retinue.errors import RetinueError, text_of
from retinue.messages.text import from_json, to_json
from retinue.tools.schema import Schema, convert, schema_of

_FENCE = re.compile(r"```[a-zA-Z]*")
_CLOSING_LINE = re.compile(r"^[ \t]*```", re.MULTILINE)  # which no JSON string can hold


class Output:
    """Providers want an object at the root, so any other schema goes inside `{"value": ...}`."""

    __slots__ = ("_build", "_wrapped", "schema", "source")

    def __init__(self, schema: Schema, build: Callable[[Any], Any]) -> None:
        self.source = schema
        self._build = build
        self._wrapped = schema.get("type") != "object"
        self.schema = _wrap(schema) if self._wrapped else schema

    def parse(self, text: str) -> Any:
        """The value that `text` holds. Raises `ValueError` with the reason if there is none."""
        try:
            data = from_json(text)
        except ValueError:
            if (fenced := _inside_fence(text)) is None:
                raise
            data = from_json(fenced)
        return self.build(data)

    def build(self, data: Any) -> Any:
        if self._wrapped and isinstance(data, dict) and list(data) == ["value"]:
            data = data["value"]
        try:
            return self._build(data)
        except (ValueError, RetinueError):
            raise
        except Exception as error:  # a validator tripped over the data, so the data does not fit
            raise ValueError(f"{type(error).__name__}: {text_of(error)}") from None


def _inside_fence(text: str) -> str | None:
    if (opening := _FENCE.search(text)) is None:
        return None
    closing = _CLOSING_LINE.search(text, opening.end())
    end = closing.start() if closing else text.rfind("```")
    return text[opening.end() : end] if end >= opening.end() else None


def output_for(kind: Any) -> Output | None:
    """What `output=kind` asks for. `None` is plain text."""
    if kind is None or kind is str:
        return None
    if isinstance(kind, Mapping):
        return _for_schema(json_object("output", kind))
    if not is_type(kind):
        raise invalid(f"output must be a type or a JSON Schema, not {shown(kind)}.")
    try:
        return _for_type(kind)
    except (TypeError, NameError) as error:
        raise invalid(f"output must be a type or a JSON Schema, not {kind!r}: {error}.") from None


def output_for_stored(schema: Schema | None) -> Output | None:
    """The same for a schema that came through a store, as one does with every send."""
    return None if schema is None else _for_text(to_json(schema))


@functools.lru_cache(maxsize=256)
def _for_text(schema: str) -> Output:
    return _for_schema(from_json(schema))


@functools.lru_cache(maxsize=256)
def _for_type(kind: Any) -> Output:
    return Output(schema_of(kind), functools.partial(convert, kind=kind))


def _for_schema(schema: Schema) -> Output:
    import jsonschema
    import referencing.exceptions

    try:
        dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        dialect.check_schema(schema)
    except Exception as error:  # an odd `$schema` or `pattern` trips the check itself
        cause = error.message if isinstance(error, jsonschema.SchemaError) else text_of(error)
        raise invalid(f"output is not a valid JSON Schema: {cause}.") from None
    validator = dialect(schema, registry=referencing.Registry())  # which fetches no `$ref`

    def build(data: Any) -> Any:
        try:
            fault = jsonschema.exceptions.best_match(validator.iter_errors(data))
        except referencing.exceptions.Unresolvable as error:
            raise invalid(f"output refers to {error.ref!r}, which is not inside it.") from None
        if fault is not None:
            # jsonschema quotes the data, which may be a child's conversation (G4).
            reason = fault.message.replace(repr(fault.instance), "The value", 1)
            raise ValueError(f"{reason} - at `{fault.json_path}`")
        return data

    return Output(schema, build)


def _wrap(schema: Schema) -> Schema:
    inner = dict(schema)
    hoisted: Schema = {
        key: inner.pop(key) for key in ("$schema", "$defs", "definitions") if key in inner
    }
    fixed = {"type": "object", "required": ["value"], "additionalProperties": False}
    return {**fixed, "properties": {"value": inner}, **hoisted}
