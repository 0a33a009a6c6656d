"""What a hosted agent's factory has made, and a second call of it would not make again.

A parked turn goes on with a new agent. That loses nothing, unless the turn has put state into
something that only this agent has: an MCP server that it has called, or a registry that it has
changed. While there is such a thing, the turn stays in memory.
"""

from contextvars import ContextVar
from weakref import WeakSet


class Belongings:
    """Those of one hosted agent. A subagent's cease to count once they are collected."""

    __slots__ = ("_changed",)

    def __init__(self) -> None:
        self._changed: WeakSet[object] | None = None

    def note_change(self, thing: object) -> None:
        if self._changed is None:
            self._changed = WeakSet()
        self._changed.add(thing)

    @property
    def have_changed(self) -> bool:
        return bool(self._changed)


BELONGINGS: ContextVar[Belongings | None] = ContextVar("belongings", default=None)
"""Where a thing that is made now belongs. It is set for a factory, and so for its agent's turns."""
