"""`Limits` bound one turn, and a `Budget` bounds work and all that it causes.

A request or call is taken from every budget above it in one synchronous move before it starts,
which makes those counts exact.
"""

import math

import attrs

from retinue.checks import check_amount, check_count, check_type, invalid
from retinue.messages.usage import NO_USAGE, Usage
from retinue.models.model import Model, cost_of


@attrs.frozen
class Limits:
    """What one turn may do.

    A turn stops after `max_steps` requests, or once a step's input and output reach
    `max_context_tokens`. It is aborted after `timeout` seconds. Delegation goes at most
    `max_depth` levels below this agent. A tool's result is cut at `max_result_chars`.
    Calls past `max_parallel_tools` wait, and invalid output gets `output_retries` more tries.
    """

    max_steps: int = 100
    max_context_tokens: int | None = None
    max_depth: int = 8
    max_parallel_tools: int = 256
    output_retries: int = 1
    timeout: float | None = None
    max_result_chars: int = 400_000

    def __attrs_post_init__(self) -> None:
        for name in ("max_steps", "max_parallel_tools", "max_result_chars"):
            check_count(name, getattr(self, name))
        for name in ("max_depth", "output_retries"):
            check_count(name, getattr(self, name), 0)
        if self.max_context_tokens is not None:
            check_count("max_context_tokens", self.max_context_tokens)
        if self.timeout is not None:
            check_amount("timeout", self.timeout, zero=False)


DEFAULT_LIMITS = Limits()


@attrs.frozen
class Budget:
    """A bound on work and on all that it causes. A turn that runs out stops with `"budget"`.

    `requests` and `tool_calls` are exact. Requests in flight can overshoot the other two.
    """

    requests: int | None = None
    tokens: int | None = None
    tool_calls: int | None = None
    usd: float | None = None

    def __attrs_post_init__(self) -> None:
        for name in ("requests", "tokens", "tool_calls"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        if self.usd is not None:
            check_amount("usd", self.usd)


class Meter:
    """What is left of one budget. All the work beneath it draws on this one object."""

    __slots__ = ("requests", "tokens", "tool_calls", "usd")

    def __init__(self, budget: Budget) -> None:
        left = [math.inf if limit is None else limit for limit in attrs.astuple(budget)]
        self.requests, self.tokens, self.tool_calls, self.usd = left

    def add(self, usage: Usage, by: str = "") -> None:
        self.requests -= usage.requests
        self.tokens -= usage.total_tokens
        self.usd -= usage.usd or 0.0

    def add_calls(self, count: int) -> None:
        self.tool_calls -= count

    @property
    def spent(self) -> bool:
        """Whether it allows no further request. The margin is for the rounding of dollars."""
        return min(self.requests, self.tokens, self.usd) < 1e-12


Meters = tuple[Meter, ...]


def checked_budget(budget: Budget | None) -> Budget | None:
    if budget is not None:
        check_type("budget", budget, Budget)
    return budget


def meters_for(*budgets: Budget | None) -> Meters:
    return tuple([Meter(budget) for budget in budgets if budget]) if any(budgets) else ()


def reserve_request(meters: Meters, model: Model) -> bool:
    """Take a request from every meter or from none. Nothing can come between, so it is exact."""
    if any(meter.usd < math.inf for meter in meters) and cost_of(model, NO_USAGE) is None:
        raise invalid(
            f"A usd budget needs the price of {model.name!r}. Give the model price=Price(...), "
            "or install retinue[prices] if it is a well-known one."
        )
    if any(meter.spent for meter in meters):
        return False
    for meter in meters:
        meter.requests -= 1
    return True


def release_requests(meters: Meters, count: int) -> None:
    """Give reservations back, just before the requests' usage is added."""
    for meter in meters:
        meter.requests += count


def has_tool_call(meters: Meters) -> bool:
    return all(meter.tool_calls >= 1 for meter in meters)


def take_tool_call(meters: Meters) -> bool:
    if not has_tool_call(meters):
        return False
    for meter in meters:
        meter.add_calls(1)
    return True
