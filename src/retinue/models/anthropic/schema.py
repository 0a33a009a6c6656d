"""JSON Schemas, narrowed to what Anthropic's structured output accepts."""

from typing import Any

from retinue.messages.text import to_json
from retinue.models.wire.strict import MISSHAPEN

# The provider's limits on one request.
_MAX_OPTIONAL = 24
_MAX_UNIONS = 16
# Ours: references that are written out can multiply.
_MAX_NODES = 2000

_FORMATS = (
    "date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid",
)  # fmt: skip
_DROPPED = {"$defs", "definitions", "$schema", "$id", "$comment", "discriminator"}
_INEXPRESSIBLE = {"allOf", "prefixItems", "patternProperties", "if", "dependentSchemas"}


class _Unsupported(Exception):
    pass


def accepted_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """A copy with its references written out, and unsupported constraints in its descriptions.

    `None` if the copy would be refused, or could not hold the answer: an open mapping, say.
    """
    try:
        return _Narrowing(schema).narrow(schema, ())
    except (_Unsupported, RecursionError, *MISSHAPEN):
        return None


class _Narrowing:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._nodes = self._optional = self._unions = 0

    def narrow(self, schema: object, within: tuple[str, ...]) -> dict[str, Any]:
        """`within` is the references that led here."""
        self._nodes += 1
        if not isinstance(schema, dict) or schema.keys() & _INEXPRESSIBLE:
            raise _Unsupported
        rest = {key: value for key, value in schema.items() if key not in _DROPPED}
        if (reference := rest.pop("$ref", None)) is not None:
            if reference in within:
                raise _Unsupported
            return self.narrow(self._resolve(reference) | rest, (*within, reference))
        node = self._shape(rest, within) | _take(rest, "title", "description")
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

    def _shape(self, rest: dict[str, Any], within: tuple[str, ...]) -> dict[str, Any]:
        """Move the keywords that the provider enforces out of `rest`."""
        if options := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            if "properties" in rest:
                raise _Unsupported
            self._unions += 1
            return {"anyOf": [self.narrow(option, within) for option in options]}
        node = _take(rest, "type", "enum", "const")
        values = [*node.get("enum", ()), node.get("const")]
        if not node or any(isinstance(value, dict | list) for value in values):
            raise _Unsupported
        kinds = node.get("type", ())
        self._unions += isinstance(kinds, list)
        if rest.get("format") in _FORMATS:
            node |= _take(rest, "format")
        if rest.get("minItems") in (0, 1):
            node |= _take(rest, "minItems")
        if "array" in kinds:
            node["items"] = self.narrow(rest.pop("items", None), within)
        return node | self._fields(rest, within) if "object" in kinds else node

    def _fields(self, rest: dict[str, Any], within: tuple[str, ...]) -> dict[str, Any]:
        fields, required = rest.pop("properties", None), rest.pop("required", [])
        is_mapping = fields is None or rest.pop("additionalProperties", False) is not False
        if is_mapping or set(required) - set(fields):
            raise _Unsupported
        self._optional += len(fields) - len(required)
        return {
            "properties": {name: self.narrow(field, within) for name, field in fields.items()},
            "required": required,
            "additionalProperties": False,
        }


def _take(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source.pop(key) for key in keys if key in source}
