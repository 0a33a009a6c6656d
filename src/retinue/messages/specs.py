"""What a model is told about its tools."""

from typing import Any

import msgspec


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema whose root is an object."""

    name: str
    description: str
    parameters: dict[str, Any]
