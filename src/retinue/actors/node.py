"""The supervision tree as data."""

from typing import Literal, TypeAlias

import msgspec

NodeState: TypeAlias = Literal["starting", "idle", "running", "restarting", "stopped"]


class TreeNode(msgspec.Struct, frozen=True):
    """A supervisor, group or actor at one moment. An actor's children are its subagents."""

    name: str
    state: NodeState
    queued: int
    restarts: int
    children: tuple["TreeNode", ...]
