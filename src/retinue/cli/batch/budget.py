"""`--budget`, as people type it."""

import re
from collections.abc import Iterable
from typing import Any

import attrs
import click

from retinue.agents.budgets import Budget
from retinue.errors import RetinueError

_BETWEEN_LIMITS = re.compile(r"[,\s]+(?=[a-z])")


def read_budget(given: Iterable[str]) -> Budget | None:
    """Each text is an amount of dollars, or limits such as `requests=500,usd=2.50`."""
    limits: dict[str, Any] = {}
    try:
        for text in given:
            for limit in _BETWEEN_LIMITS.split(text.strip().lower()):
                name, _, amount = limit.rpartition("=")
                name = name.strip().replace("-", "_") or "usd"
                if name not in attrs.fields_dict(Budget):
                    raise ValueError(name)
                limits[name] = float(amount.removeprefix("$")) if name == "usd" else int(amount)
        return Budget(**limits) if limits else None
    except (ValueError, RetinueError):
        raise click.BadParameter(
            f"cannot read {' '.join(given)!r}. Give dollars, such as 2.50, or limits such as "
            "usd=2.50,requests=500,tokens=2000000,tool_calls=100."
        ) from None
