"""Users' functions that the turn loop calls. Each is sync or async."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias, TypeVar

import attrs

from retinue.checks import invalid, shown
from retinue.messages.parts import ToolCall, ToolResult
from retinue.messages.tools import ApprovalRequest, Decision, Deny
from retinue.models.model import ModelRequest
from retinue.tools.context import TurnContext

T = TypeVar("T")

_Gives: TypeAlias = T | Awaitable[T]

ApproveHook: TypeAlias = Callable[[ApprovalRequest], _Gives[Decision]] | Literal["defer"]


@attrs.frozen
class Hooks:
    """Functions that a turn calls, each sync or async. A sync one must not block.

    `approve` allows a call by returning `True` or an `Allow`, and also serves the children that
    have none. With `"defer"`, the call waits for `Supervisor.decide`. The other four may return a
    replacement for their last argument, or a `Deny`, as their types show. `None` changes nothing.
    """

    approve: ApproveHook | None = None
    before_request: Callable[[TurnContext, ModelRequest], _Gives[ModelRequest | None]] | None = None
    before_tool: Callable[[TurnContext, ToolCall], _Gives[ToolCall | Deny | None]] | None = None
    after_tool: Callable[[TurnContext, ToolCall, ToolResult], _Gives[ToolResult | None]] | None = (
        None
    )
    check_output: Callable[[TurnContext, Any], _Gives[Deny | None]] | None = None

    def __attrs_post_init__(self) -> None:
        for name, hook in attrs.asdict(self, recurse=False).items():
            if not (hook is None or callable(hook) or (name, hook) == ("approve", "defer")):
                other = ' or "defer"' if name == "approve" else ""
                raise invalid(f"The hook {name} must be a function{other}, not {shown(hook)}.")


NO_HOOKS = Hooks()


def expect(hook: str, value: Any, *kinds: type) -> Any:
    """Return what a hook returned, if it may return that."""
    if value is not None and not isinstance(value, kinds):
        allowed = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{hook} must return None or {allowed}, not {type(value).__name__}.")
    return value
