"""The set of tools that an agent has."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import msgspec

from retinue.actors.root import Root
from retinue.checks import invalid, shown
from retinue.errors import RetinueError
from retinue.messages.specs import ProviderTool, ToolSpec
from retinue.tools.function import from_function
from retinue.tools.provided import Provided
from retinue.tools.source import ToolSource
from retinue.tools.tool import Tool

ToolLike: TypeAlias = Tool | ToolSource | ProviderTool | Callable[..., Any]


class Toolset(msgspec.Struct, frozen=True):
    """The tools of one step, and what its model is told of them."""

    tools: dict[str, Tool]
    offers: tuple[ToolSpec | ProviderTool, ...]


class ToolRegistry:
    """A set of tools by name. An agent sees each change at its next step."""

    __slots__ = ("_entries", "_fixed")

    def __init__(self, tools: Iterable[ToolLike] = ()) -> None:
        if not hasattr(tools, "__iter__") or isinstance(tools, str):
            raise invalid(f"tools must be a list, such as tools=[my_tool], not {shown(tools)}.")
        self._entries: dict[str, Tool | ToolSource] = {}
        self._fixed: Toolset | None = None  # kept while no source can change it
        for item in tools:
            self.add(item)

    def add(self, tool: ToolLike) -> None:
        """Add a function or a tool, whose name must be new here."""
        _put(self._entries, _as_entry(tool))
        self._fixed = None

    def remove(self, name: str) -> bool:
        """Take a tool away, and say whether it was here. Calls that have started finish."""
        self._fixed = None
        return self._entries.pop(name, None) is not None

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[Tool | ToolSource]:
        return iter(list(self._entries.values()))

    def __len__(self) -> int:
        return len(self._entries)

    def _prepare(self, root: Root) -> None:
        for entry in self._entries.values():
            entry._prepare(root)

    async def _toolset(self, root: Root, native_search: bool) -> Toolset:
        if self._fixed is not None:
            return self._fixed
        tools: dict[str, Tool] = {}
        varies = False
        for entry in [*self._entries.values()]:
            if isinstance(entry, Tool):
                _put(tools, entry)
            else:
                varies = True
                for tool in await entry._tools(root, native_search):
                    _put(tools, tool)
        toolset = Toolset(tools, tuple([tool._offer for tool in tools.values()]))
        self._fixed = None if varies else toolset
        return toolset


def _as_entry(tool: ToolLike) -> Tool | ToolSource:
    if isinstance(tool, (Tool, ToolSource)):
        return tool
    return Provided(tool) if isinstance(tool, ProviderTool) else from_function(tool)


def _put(entries: dict[str, Any], entry: Tool | ToolSource) -> None:
    if (name := entry.name) in entries:
        raise RetinueError(
            f"There is already a tool named {name!r}. Rename one with tool(name=...), or "
            "give an MCP server its own name= and prefix=.",
            code="TOOL_REGISTRY_DUPLICATE",
            details={"name": name},
        )
    entries[name] = entry
