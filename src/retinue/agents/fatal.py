"""The fatal-error rule: each turn that a `ToolFatalError` ends raises an object of its own (G4)."""

from retinue.agents.turn import ActiveTurn
from retinue.errors import ToolFatalError
from retinue.messages.copies import copy_turn


class FatalCall(Exception):
    """Carries a fatal error from the call that raised it to the end of its turn."""

    def __init__(self, error: ToolFatalError, tool_name: str) -> None:
        self.error = error
        self.tool_name = tool_name


def claim(error: ToolFatalError, tool_name: str | None, turn: ActiveTurn) -> ToolFatalError:
    """Close `turn`, and return what it raises: `error`, rebuilt if it has ended another turn."""
    summary = copy_turn(turn.close("failed"))
    if error._claimed:
        error = ToolFatalError(
            error.message, code=error.code, id=error.id, details=error.details, cause=error
        )
    error.tool_name, error._claimed = tool_name, True
    error.messages, error.partial, error.usage = summary.messages, turn.partial, turn.job.usage
    return error
