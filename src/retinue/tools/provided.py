"""Tools that run at the provider."""

from collections.abc import Callable
from typing import Any

from retinue.actors.root import Root
from retinue.checks import json_object
from retinue.errors import RetinueError
from retinue.messages.specs import WEB_SEARCH, ProviderTool
from retinue.tools.context import ToolContext
from retinue.tools.function import from_function
from retinue.tools.source import ToolSource
from retinue.tools.tool import CallFailed, Tool


class Provided(Tool):
    def __init__(self, spec: ProviderTool) -> None:
        super().__init__(spec.name, "", {})
        self._offer = ProviderTool(spec.name, json_object("config", spec.config))

    async def _invoke(self, arguments: dict[str, Any], context: ToolContext) -> object:
        raise CallFailed(f"{self.name} runs at the provider, and cannot be called as a function.")


def web_search(fallback: Tool | Callable[..., Any] | None = None) -> ToolSource:
    """The provider's own web search. A model that has none gets the tool `fallback` instead."""
    return _WebSearch(None if fallback is None else from_function(fallback))


class _WebSearch(ToolSource):
    name = WEB_SEARCH.name

    def __init__(self, fallback: Tool | None) -> None:
        self._native = Provided(WEB_SEARCH)
        self._fallback = fallback

    def _prepare(self, root: Root) -> None:
        if self._fallback is not None:
            self._fallback._prepare(root)

    async def _tools(self, root: Root, native_search: bool) -> list[Tool]:
        if native_search:
            return [self._native]
        if self._fallback is None:
            raise RetinueError(
                "This model cannot search the web itself. Give it a tool to use instead, with "
                "web_search(fallback=my_search).",
                code="WEB_SEARCH_FALLBACK_NOT_CONFIGURED",
            )
        return [self._fallback]
