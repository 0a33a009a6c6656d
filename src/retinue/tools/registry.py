"""The set of tools that an agent has."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from retinue.checks import invalid
from retinue.errors import RetinueError
from retinue.messages.specs import ToolSpec
from retinue.tools.function import FunctionTool, options_of
from retinue.tools.tool import Tool

ToolLike: TypeAlias = Tool | Callable[..., Any]


class ToolRegistry:
    """A set of tools by name. An agent sees each change at its next step."""

    __slots__ = ("_specs", "_tools")

    def __init__(self, tools: Iterable[ToolLike] = ()) -> None:
        if not hasattr(tools, "__iter__") or isinstance(tools, str):
            raise invalid(f"tools must be a list, such as tools=[my_tool], not {tools!r}.")
        self._tools: dict[str, Tool] = {}
        self._specs: tuple[ToolSpec, ...] | None = None
        for item in tools:
            self.add(item)

    def add(self, tool: ToolLike) -> None:
        """Add a function or a tool, whose name must be new here."""
        made = as_tool(tool)
        if made.name in self._tools:
            raise RetinueError(
                f"There is already a tool named {made.name!r}. Rename one with tool(name=...).",
                code="TOOL_REGISTRY_DUPLICATE",
                details={"name": made.name},
            )
        self._tools[made.name] = made
        self._specs = None

    def remove(self, name: str) -> bool:
        """Take a tool away, and say whether it was here. Calls that have started finish."""
        self._specs = None
        return self._tools.pop(name, None) is not None

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __iter__(self) -> Iterator[Tool]:
        return iter(list(self._tools.values()))

    def __len__(self) -> int:
        return len(self._tools)

    def _offered(self) -> tuple[ToolSpec, ...]:
        if self._specs is None:
            self._specs = tuple([tool._spec for tool in self._tools.values()])
        return self._specs


def as_tool(tool: ToolLike) -> Tool:
    return tool if isinstance(tool, Tool) else FunctionTool(tool, **options_of(tool))
