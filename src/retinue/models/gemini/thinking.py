"""`ModelOptions.reasoning`, as the nearest setting that a model has."""

from typing import Any

from retinue.models.gemini.dialect import Dialect
from retinue.models.model import Effort

_BUDGETS = {
    "none": 0, "minimal": 512, "low": 1024, "medium": 8192,
    "high": 24576, "xhigh": 32768, "max": 32768,
}  # fmt: skip


def thinking_config(amount: Effort | int, dialect: Dialect) -> dict[str, Any]:
    shown = {} if amount == "none" else {"includeThoughts": True}
    if dialect.is_legacy:
        tokens = amount if isinstance(amount, int) else _BUDGETS[amount]
        return {"thinkingBudget": _within_range(tokens, dialect), **shown}
    if isinstance(amount, int):
        if dialect.takes_numbers:
            return {"thinkingBudget": amount, **shown}
        amount = "low" if amount <= 2048 else "medium" if amount <= _BUDGETS["medium"] else "high"
    return {"thinkingLevel": _level(amount, dialect), **shown}


def _within_range(tokens: int, dialect: Dialect) -> int:
    if dialect.is_pro:  # it cannot stop thinking
        return min(max(tokens, 128), 32768)
    least = 512 if dialect.is_lite and tokens else 0
    return min(max(tokens, least), 24576)


def _level(effort: Effort, dialect: Dialect) -> str:
    if dialect.is_gemma:  # Its thinking is only on or off.
        return "MINIMAL" if effort in ("none", "minimal") else "HIGH"
    if effort in ("none", "minimal"):
        has_minimal = dialect.is_lite or (not dialect.is_pro and dialect.version < 3.7)
        return "MINIMAL" if has_minimal else "LOW"
    if effort == "medium" and not (dialect.is_pro and dialect.version == 3):
        return "MEDIUM"
    return "LOW" if effort == "low" else "HIGH"
