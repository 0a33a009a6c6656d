"""How much a model thinks, and the settings that depend on that."""

from typing import Any

from retinue.models.anthropic.dialect import Dialect
from retinue.models.model import ModelOptions

BINDING_BETA = "thinking-binding-controls-2026-08-01"

_LEAST_BUDGET = 1024
_ROOM_TO_ANSWER = 4096
_BUDGETS = {
    "minimal": 1024, "low": 2048, "medium": 8192, "high": 16_000, "xhigh": 24_000, "max": 28_000,
}  # fmt: skip


def settings(
    options: ModelOptions, dialect: Dialect, *, forced: bool, began_unthinking: bool
) -> dict[str, Any]:
    """`max_tokens`, `thinking`, `temperature` and the effort, in a combination that is accepted.

    Thinking gives way to a `forced` tool call. A budget also cannot start in the middle of a turn
    that `began_unthinking`, as one does after a forced call or at another provider.
    """
    amount = options.reasoning
    by_budget = dialect.takes_budget if isinstance(amount, int) else not dialect.takes_effort
    chosen: dict[str, Any] = {"max_tokens": options.max_output_tokens or dialect.max_tokens}
    if dialect.always_thinks:
        return chosen | _adaptive(amount, dialect)
    if amount == "none" or (amount and (forced or (by_budget and began_unthinking))):
        chosen["thinking"] = {"type": "disabled"}
    elif amount:
        return chosen | (
            _budgeted(amount, chosen["max_tokens"]) if by_budget else _adaptive(amount, dialect)
        )
    if options.temperature is not None and dialect.takes_temperature:
        chosen["temperature"] = options.temperature
    return chosen


def _budgeted(amount: str | int, limit: int) -> dict[str, Any]:
    """The budget is part of `max_tokens`. An effort shrinks to fit, and a number is kept."""
    budget = amount if isinstance(amount, int) else min(_BUDGETS[amount], limit // 2)
    budget = max(budget, _LEAST_BUDGET)
    return {
        "thinking": {"type": "enabled", "budget_tokens": budget},
        "max_tokens": limit if limit > budget else budget + min(limit, _ROOM_TO_ANSWER),
    }


def _adaptive(amount: str | int | None, dialect: Dialect) -> dict[str, Any]:
    thinking: dict[str, Any] = {"type": "adaptive"}
    if dialect.binds_thinking:
        # Otherwise a compaction, or a new system prompt or tool, fails every later request.
        thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    if amount is None:
        return {"thinking": thinking}
    if amount != "none":
        thinking["display"] = "summarized"  # newer models send only a signature unless asked
    return {"thinking": thinking, "output_config": {"effort": _effort(amount, dialect)}}


def _effort(amount: str | int, dialect: Dialect) -> str:
    if isinstance(amount, int):
        return next((name for name in ("low", "medium") if amount <= _BUDGETS[name]), "high")
    if amount == "xhigh" and not dialect.takes_xhigh:
        return "high"
    return "low" if amount in ("none", "minimal") else amount
