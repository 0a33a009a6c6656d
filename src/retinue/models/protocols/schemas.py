"""JSON Schemas, rewritten in the subset that each provider accepts.

A rewritten schema only guides the model: what it writes is always checked against the original.
OpenAI and Anthropic refuse a schema that they cannot enforce, so their functions return `None` for
one, and the request does without enforcement. Gemini's always returns a schema.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from retinue.messages.text import to_json

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_IGNORED = {"$schema", "$comment", "discriminator"}

# Rewriting a schema raises these if a keyword has another shape than today's JSON Schema gives it.
# Older drafts allow that, and nothing checks the schemas of an MCP server.
_MISSHAPEN = (AttributeError, TypeError)


class _Unsupported(Exception):
    """The provider's subset cannot express the schema."""


def _check_fixed_fields(node: dict[str, Any]) -> None:
    """Raise unless the object has only the properties that it lists, unlike an open mapping."""
    fields = node.get("properties")
    if fields is None or node.get("additionalProperties", False) is not False:
        raise _Unsupported
    if set(node.get("required", ())) - set(fields):
        raise _Unsupported


def _type_of(values: Iterable[object]) -> str | list[str] | None:
    """Return the `type` of an enum, or `None` unless its values are all scalars."""
    names = {_JSON_TYPES.get(type(value), "") for value in values}
    if not names or not all(names):
        return None
    return min(names) if len(names) == 1 else sorted(names)


# OpenAI's strict mode

_OPENAI_DROPPED = {*_IGNORED, "default", "examples"}
_OPENAI_KEPT = {
    "type", "title", "description", "enum", "const", "$ref", "$defs", "anyOf",
    "properties", "required", "additionalProperties", "items", "minItems", "maxItems",
    "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
}  # fmt: skip


def openai_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """Return a copy with all properties required and no others, or `None` if that loses meaning.

    Whatever fits the copy fits the original.
    """
    try:
        return None if "anyOf" in schema else _strict(schema)
    except (_Unsupported, *_MISSHAPEN):
        return None


def _strict(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict) or schema.keys() - _OPENAI_KEPT - _OPENAI_DROPPED:
        raise _Unsupported
    node = {key: value for key, value in schema.items() if key in _OPENAI_KEPT}
    if "format" in node and node["format"] not in _FORMATS:
        raise _Unsupported
    for key in node.keys() & {"properties", "$defs"}:
        node[key] = {name: _strict(child) for name, child in node[key].items()}
    if "$ref" in node:
        return _strict_reference(node)
    if "anyOf" in node:
        return node | {"anyOf": [_strict(option) for option in node["anyOf"]]}
    if "type" not in node:
        node["type"] = _type_of(node.get("enum", [node["const"]] if "const" in node else []))
        if node["type"] is None:
            raise _Unsupported
    if "array" in node["type"]:
        node["items"] = _strict(node.get("items"))
    if "object" in node["type"]:
        _check_fixed_fields(node)
        node |= {"required": list(node["properties"]), "additionalProperties": False}
    return node


def _strict_reference(node: dict[str, Any]) -> dict[str, Any]:
    """Strict mode allows nothing beside a `$ref`."""
    if node.keys() - {"$ref", "title", "description"}:
        raise _Unsupported
    reference = {"$ref": node.pop("$ref")}
    return node | {"anyOf": [reference]} if node else reference


# Anthropic's structured output

_ANTHROPIC_FORMATS = (*_FORMATS, "uri")
_ANTHROPIC_DROPPED = {*_IGNORED, "$defs", "definitions", "$id"}
_ANTHROPIC_REFUSED = {"allOf", "prefixItems", "patternProperties", "if", "dependentSchemas"}

# These two are Anthropic's limits on one request.
_MAX_OPTIONAL = 24
_MAX_UNIONS = 16
# This one is ours, because references can multiply when they are written out.
_MAX_NODES = 2000


def anthropic_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """Return a copy with references written out, and unsupported constraints in descriptions.

    Return `None` if the copy would be refused or could not hold the output, as for an open mapping.
    """
    try:
        return _AnthropicRewriter(schema).rewrite(schema, ())
    except (_Unsupported, RecursionError, *_MISSHAPEN):
        return None


class _AnthropicRewriter:
    """Rewrites one schema, and counts what the limits apply to."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._nodes = self._optional = self._unions = 0

    def rewrite(self, schema: object, within: tuple[str, ...]) -> dict[str, Any]:
        """`within` is the references that led here."""
        self._nodes += 1
        if not isinstance(schema, dict) or schema.keys() & _ANTHROPIC_REFUSED:
            raise _Unsupported
        rest = {key: value for key, value in schema.items() if key not in _ANTHROPIC_DROPPED}
        if (reference := rest.pop("$ref", None)) is not None:
            if reference in within:
                raise _Unsupported
            return self.rewrite(self._resolve(reference) | rest, (*within, reference))
        node = self._enforced(rest, within) | _take(rest, "title", "description")
        if rest:
            node["description"] = f"{node.get('description', '')}\n{to_json(rest)}".lstrip()
        if self._nodes > _MAX_NODES or self._optional > _MAX_OPTIONAL or self._unions > _MAX_UNIONS:
            raise _Unsupported
        return node

    def _resolve(self, reference: str) -> dict[str, Any]:
        match str(reference).split("/"):
            case ["#", "$defs" | "definitions" as section, name]:
                if isinstance(target := self._root.get(section, {}).get(name), dict):
                    return target
        raise _Unsupported

    def _enforced(self, rest: dict[str, Any], within: tuple[str, ...]) -> dict[str, Any]:
        """Take the keywords that Anthropic enforces out of `rest`, and return them rewritten."""
        if options := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            if "properties" in rest:
                raise _Unsupported
            self._unions += 1
            return {"anyOf": [self.rewrite(option, within) for option in options]}
        node = _take(rest, "type", "enum", "const")
        values = [*node.get("enum", ()), node.get("const")]
        if not node or any(isinstance(value, dict | list) for value in values):
            raise _Unsupported
        kinds = node.get("type", ())
        self._unions += isinstance(kinds, list)
        if rest.get("format") in _ANTHROPIC_FORMATS:
            node |= _take(rest, "format")
        if rest.get("minItems") in (0, 1):
            node |= _take(rest, "minItems")
        if "array" in kinds:
            node["items"] = self.rewrite(rest.pop("items", None), within)
        return node | self._fields(rest, within) if "object" in kinds else node

    def _fields(self, rest: dict[str, Any], within: tuple[str, ...]) -> dict[str, Any]:
        _check_fixed_fields(rest)
        fields, required = rest.pop("properties"), rest.pop("required", [])
        self._optional += len(fields) - len(required)
        return {
            "properties": {name: self.rewrite(field, within) for name, field in fields.items()},
            "required": required,
            "additionalProperties": rest.pop("additionalProperties", False),
        }


def _take(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source.pop(key) for key in keys if key in source}


# Gemini

_GEMINI_KEPT = {
    "$id", "$anchor", "$defs", "$ref", "type", "format", "title", "description", "enum", "anyOf",
    "items", "prefixItems", "minItems", "maxItems", "minimum", "maximum",
    "properties", "additionalProperties", "required", "propertyOrdering",
}  # fmt: skip
_GEMINI_RENAMED = {"definitions": "$defs", "oneOf": "anyOf"}


def gemini_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with all that Gemini cannot enforce moved into its descriptions."""
    try:
        root = _for_gemini(schema)
        named = {f"#/$defs/{name}": child for name, child in root.get("$defs", {}).items()}
        _loosen_cycles({"#": root, **named})
    except _MISSHAPEN:
        return {"type": "object", "description": to_json(schema)}
    return root


def _for_gemini(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):  # `true` and `false` are schemas too.
        return {}
    node = _respelled(schema)
    for key in node.keys() & {"properties", "$defs"}:
        node[key] = {name: _for_gemini(child) for name, child in node[key].items()}
    for key in node.keys() & {"anyOf", "prefixItems"}:
        node[key] = [_for_gemini(child) for child in node[key]]
    if "items" in node:
        node["items"] = _for_gemini(node["items"])
    if isinstance(node.get("additionalProperties"), dict):
        node["additionalProperties"] = _for_gemini(node["additionalProperties"])
    unenforced = {key: node.pop(key) for key in list(node) if key not in _GEMINI_KEPT}
    if "enum" in node:
        if kind := _type_of(node["enum"]):
            node.setdefault("type", kind)
        if any(type(value) not in (str, int, float) for value in node["enum"]):
            unenforced["enum"] = node.pop("enum")
    if unenforced:
        _describe(node, to_json(unenforced))
    if "$ref" in node and not all(key.startswith("$") for key in node):
        node["anyOf"] = [{"$ref": node.pop("$ref")}]  # Nothing may stand beside a reference.
    return node


def _respelled(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that says the same in Gemini's keywords, where it has any."""
    node = {_GEMINI_RENAMED.get(key, key): schema[key] for key in schema if key not in _IGNORED}
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if len(node.get("allOf", ())) == 1:
        node["anyOf"] = node.pop("allOf")
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    if "$ref" in node:
        node["$ref"] = node["$ref"].replace("#/definitions/", "#/$defs/")
    return node


def _loosen_cycles(targets: dict[str, dict[str, Any]]) -> None:
    """Gemini takes a cycle of references only within a property that is not required."""
    for target, node in targets.items():
        for name, child in node.get("properties", {}).items():
            if name in node.get("required", ()) and target in _reached(child, targets):
                node["required"] = [other for other in node["required"] if other != name]
                _describe(node, f"Always include {to_json(name)}.")


def _reached(start: dict[str, Any], targets: dict[str, dict[str, Any]]) -> set[str]:
    reached: set[str] = set()
    waiting = [start]
    while waiting:
        new = set(_references(waiting.pop())) - reached
        reached |= new
        waiting += [targets[target] for target in new & targets.keys()]
    return reached


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(target := value.get("$ref"), str):
            yield target
        value = [child for key, child in value.items() if key != "$defs"]
    if isinstance(value, list):
        for child in value:
            yield from _references(child)


def _describe(node: dict[str, Any], note: str) -> None:
    node["description"] = f"{node.get('description') or ''} {note}".lstrip()
