"""The supervision tree as data."""

from typing import Literal, TypeAlias

import msgspec

from retinue.checks import invalid, shown

NodeState: TypeAlias = Literal["starting", "idle", "running", "restarting", "stopped"]


class TreeNode(msgspec.Struct, frozen=True):
    """A supervisor, group or actor at one moment. An actor's children are its subagents."""

    name: str
    state: NodeState
    queued: int
    restarts: int
    children: tuple["TreeNode", ...]


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise invalid(f"A name must be printable text, not {shown(name)}.")
