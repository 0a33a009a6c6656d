"""What a workflow's action looks like from outside."""

from datetime import datetime
from typing import Any, Literal, TypeAlias

import msgspec

ActionKind: TypeAlias = Literal["run", "ask", "wait", "sleep", "map"]
ActionState: TypeAlias = Literal["running", "waiting", "done", "failed", "unknown", "cancelled"]


class Action(msgspec.Struct, frozen=True):
    """One call on a `Flow`. `kind` is the method's name.

    `result` is JSON data, and `error` has the form of `RetinueError.to_dict()`. One that is waiting
    does so for a `signal`, or `until` a time, or both. Its state is `"unknown"` if its function was
    cut short, and so may or may not have had its effect.
    """

    name: str
    kind: ActionKind
    state: ActionState
    attempts: int
    started_at: datetime
    ended_at: datetime | None = None
    result: Any = None
    error: dict[str, Any] | None = None
    signal: str | None = None
    until: datetime | None = None
