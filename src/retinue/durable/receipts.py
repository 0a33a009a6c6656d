"""How a meter counts a callee's spending once, wherever and in however many runs it was spent (G5).

A hosted turn may draw on a meter that is also above its asker: a supervisor's, a group's, or one
that the asker has lent. Either of them may then be parked or resumed, here or elsewhere. So the
turn records what it and its own callees drew on each meter that has a key, and its outcome carries
those receipts. The asker adds to each of its meters only the rest.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from retinue.agents.budgets import NO_LIMIT, Meter
from retinue.durable.formats import Spent
from retinue.messages.usage import NO_USAGE, Usage

Drawn: TypeAlias = dict[str, tuple[Usage, int]]

_MARK = "#"  # No turn's id starts with it.


class Receipts(Meter):
    """Records what it is told, as drawn on the meters with these keys."""

    __slots__ = ("_keys", "_spend")

    is_derived = True

    def __init__(self, spend: Callable[[Spent], None], keys: list[str]) -> None:
        super().__init__(NO_LIMIT)
        self._spend = spend
        self._keys = keys

    def add(self, usage: Usage, by: str = "") -> None:
        self.record(usage, 0)

    def add_calls(self, count: int) -> None:
        self.record(NO_USAGE, count)

    def record(self, usage: Usage, calls: int) -> None:
        if usage.total_tokens or usage.requests or usage.usd or calls:
            counted = Usage(usage.total_tokens, requests=usage.requests, usd=usage.usd)
            for key in self._keys:
                self._spend(Spent(_MARK + key, counted, calls))


def drawn_in(totals: Iterable[Spent]) -> Drawn:
    return {
        each.key.removeprefix(_MARK): (each.usage, each.tool_calls)
        for each in totals
        if each.key.startswith(_MARK)
    }


def add_rest(meter: Meter, usage: Usage, calls: int, drawn: Drawn) -> tuple[Usage, int]:
    """Add to a meter what it lacks of a callee's usage and calls, and return that."""
    had, had_calls = drawn.get(meter.key or "", (NO_USAGE, 0))
    rest = Usage(
        max(0, usage.total_tokens - had.total_tokens),
        requests=max(0, usage.requests - had.requests),
        usd=max(0.0, (usage.usd or 0.0) - (had.usd or 0.0)),
    )
    meter.add(rest)
    meter.add_calls(rest_of_calls := max(0, calls - had_calls))
    return rest, rest_of_calls
