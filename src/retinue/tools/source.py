"""Tools that are known only when a step begins."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from retinue.actors.root import Root
from retinue.tools.tool import Tool


class ToolSource(ABC):
    """Stands in a list of tools for however many it gives at each step."""

    name: str

    def _prepare(self, root: Root) -> None:  # noqa: B027
        """Raise now, from `spawn`, if this source could never work under `root`."""

    @abstractmethod
    async def _tools(self, root: Root, native_search: bool) -> Sequence[Tool]:
        """The tools for a step of a model that can, or cannot, search the web itself."""
