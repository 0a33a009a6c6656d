"""What a model is told about its tools."""

from typing import Any

import msgspec


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema whose root is an object."""

    name: str
    description: str
    parameters: dict[str, Any]


class ProviderTool(msgspec.Struct, frozen=True):
    """A tool that runs at the provider. `name` and `config` are in the provider's own words."""

    name: str
    config: dict[str, Any] = {}


WEB_SEARCH = ProviderTool("web_search")
"""What `web_search()` offers. Each protocol turns it into its own search, with its defaults."""
