"""JSON Schemas, narrowed to the subset that a provider's strict mode enforces."""

from typing import Any

_DROPPED = {"default", "discriminator", "examples", "$schema", "$comment"}
_KEPT = {
    "type", "title", "description", "enum", "const", "$ref", "$defs", "anyOf",
    "properties", "required", "additionalProperties", "items", "minItems", "maxItems",
    "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
}  # fmt: skip
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}

# What rewriting a schema raises if a keyword has another shape than today's JSON Schema gives it.
# Older drafts allow that, and nothing checks the schemas of an MCP server.
MISSHAPEN = (AttributeError, TypeError)


class _NotStrict(Exception):
    pass


def strict_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """A copy with all properties required and no others, or `None` if that would lose meaning.

    Whatever fits the copy fits the original.
    """
    try:
        return None if "anyOf" in schema else _narrow(schema)
    except (_NotStrict, *MISSHAPEN):
        return None


def _narrow(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict) or schema.keys() - _KEPT - _DROPPED:
        raise _NotStrict
    node = {key: value for key, value in schema.items() if key in _KEPT}
    if "format" in node and node["format"] not in _FORMATS:
        raise _NotStrict
    for key in node.keys() & {"properties", "$defs"}:
        node[key] = {name: _narrow(child) for name, child in node[key].items()}
    if "$ref" in node:
        return _reference(node)
    if "anyOf" in node:
        return node | {"anyOf": [_narrow(option) for option in node["anyOf"]]}
    if "type" not in node:
        node["type"] = _type_of(node.get("enum", [node["const"]] if "const" in node else []))
    if "array" in node["type"]:
        node["items"] = _narrow(node.get("items"))
    return _closed(node) if "object" in node["type"] else node


def _reference(node: dict[str, Any]) -> dict[str, Any]:
    """Strict mode allows nothing beside a `$ref`."""
    if node.keys() - {"$ref", "title", "description"}:
        raise _NotStrict
    reference = {"$ref": node.pop("$ref")}
    return node | {"anyOf": [reference]} if node else reference


def _type_of(values: list[object]) -> str | list[str]:
    if not values or any(type(value) not in JSON_TYPES for value in values):
        raise _NotStrict
    names = sorted({JSON_TYPES[type(value)] for value in values})
    return names[0] if len(names) == 1 else names


def _closed(node: dict[str, Any]) -> dict[str, Any]:
    names = node.get("properties")
    is_mapping = names is None or node.get("additionalProperties", False) is not False
    if is_mapping or set(node.get("required", ())) - set(names or ()):
        raise _NotStrict
    return node | {"required": list(names or ()), "additionalProperties": False}
