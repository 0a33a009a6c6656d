"""JSON Schemas, rewritten in the subset that Gemini accepts.

What it cannot enforce goes into the description. The answer is checked against the original.
"""

from collections.abc import Iterator
from typing import Any

from retinue.messages.text import to_json
from retinue.models.wire.strict import JSON_TYPES, MISSHAPEN

_KEPT = {
    "$id", "$anchor", "$defs", "$ref", "type", "format", "title", "description", "enum", "anyOf",
    "items", "prefixItems", "minItems", "maxItems", "minimum", "maximum",
    "properties", "additionalProperties", "required", "propertyOrdering",
}  # fmt: skip
_DROPPED = {"$schema", "$comment", "discriminator"}
_RENAMED = {"definitions": "$defs", "oneOf": "anyOf"}


def adapt_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        root = _adapt(schema)
        named = {f"#/$defs/{name}": child for name, child in root.get("$defs", {}).items()}
        _loosen_cycles({"#": root, **named})
    except MISSHAPEN:
        return {"type": "object", "description": to_json(schema)}
    return root


def _adapt(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):  # `true` and `false` are schemas too
        return {}
    node = _respelled(schema)
    for key in node.keys() & {"properties", "$defs"}:
        node[key] = {name: _adapt(child) for name, child in node[key].items()}
    for key in node.keys() & {"anyOf", "prefixItems"}:
        node[key] = [_adapt(child) for child in node[key]]
    if "items" in node:
        node["items"] = _adapt(node["items"])
    if isinstance(node.get("additionalProperties"), dict):
        node["additionalProperties"] = _adapt(node["additionalProperties"])
    unenforced = {key: node.pop(key) for key in list(node) if key not in _KEPT}
    if "enum" in node:
        unenforced |= _settle_enum(node)
    if unenforced:
        _describe(node, to_json(unenforced))
    if "$ref" in node and not all(key.startswith("$") for key in node):
        node["anyOf"] = [{"$ref": node.pop("$ref")}]  # nothing may stand beside a reference
    return node


def _respelled(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy that says the same in Gemini's keywords, where it has any."""
    node = {_RENAMED.get(key, key): value for key, value in schema.items() if key not in _DROPPED}
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if len(node.get("allOf", ())) == 1:
        node["anyOf"] = node.pop("allOf")
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    if "$ref" in node:
        node["$ref"] = node["$ref"].replace("#/definitions/", "#/$defs/")
    return node


def _settle_enum(node: dict[str, Any]) -> dict[str, Any]:
    """Give an enum its type. Unless it lists strings or numbers, take it out and return it."""
    names = {JSON_TYPES.get(type(value), "") for value in node["enum"]}
    if names and all(names):
        node.setdefault("type", min(names) if len(names) == 1 else sorted(names))
    return {} if names <= {"string", "integer", "number"} else {"enum": node.pop("enum")}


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
