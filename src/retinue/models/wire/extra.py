"""How `ModelOptions.extra` changes a request's body."""

from collections.abc import Mapping
from typing import Any


def merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge at any depth, `None` removes a field of `body`, and all else replaces."""
    result = dict(body)
    for name, value in extra.items():
        if value is None and name in body:
            del result[name]
        elif isinstance(value, Mapping) and isinstance(body.get(name), Mapping):
            result[name] = merged(body[name], value)
        else:
            result[name] = value
    return result
