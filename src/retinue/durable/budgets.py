"""The budgets that a store counts, as work draws on them and as users read them.

A request or call is taken before it starts, by an operation that the work waits for. Nothing is
taken again for what a resume finds on record. Tokens and dollars are reported without waiting, so
they share a batch with the turn's next write, and come before all that this process asks later.

Whenever it is unknown whether an operation took effect, the count errs upwards: a report is made
again, and a return is not. So does a crash between the taking and the request.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace
from trio.lowlevel import checkpoint_if_cancelled

from retinue.agents.budgets import (
    AMOUNTS,
    NO_LIMIT,
    Meter,
    Period,
    Till,
    Undo,
    check_budget_name,
    check_period,
    give_back,
)
from retinue.durable.names import escaped, unescaped
from retinue.errors import RetinueError
from retinue.messages.usage import NO_USAGE, Usage
from retinue.models.model import Model
from retinue.stores import ops
from retinue.stores.store import Call, Link

_COUNTS = tuple(name for name in Usage.__struct_fields__ if name not in ("usd", "by_model"))
_MOST = 2.0**53  # No report counts for more, so that a sum stays finite.


class StoredLedger:
    """The budgets in one supervisor's store."""

    def __init__(self, url: str | None, find_link: Callable[[], Link]) -> None:
        """`find_link` is called on first use, since it may start a store in memory."""
        self._url = url
        self._find_link = find_link
        self._link: Link | None = None

    @property
    def store(self) -> object:
        return self._url or self

    @property
    def link(self) -> Link:
        self._link = self._link or self._find_link()
        return self._link

    def till(self, meters: list[Meter]) -> Till:
        return _Till(self, meters)

    def report(self, meter: Meter, amounts: dict[str, float]) -> None:
        _Till(self, [meter]).report({name: min(n, _MOST) for name, n in amounts.items() if n})

    def look(self, meter: Meter, then: Callable[[RetinueError | None], None]) -> None:
        """Bring a meter up to date without waiting, and then say what went wrong, if anything."""
        _Till(self, [meter]).look(then)


class _Till(Till):
    __slots__ = ("_books", "_is_prepaid", "_meters", "_shares")

    def __init__(self, ledger: StoredLedger, meters: list[Meter]) -> None:
        super().__init__(NO_LIMIT)
        self._books = ledger
        self._meters = meters
        self._shares = list(map(_share_of, meters))
        self._is_prepaid = False

    async def take(self, model: Model | None, is_patient: bool) -> Undo | None:
        if model is None:
            op = ops.Spend(self._shares, {"tool_calls": 1}, ["tool_calls"])
        else:
            amounts = {"requests": 1.0, _of_model("requests", model.name): 1.0}
            op = ops.Spend(self._shares, amounts, ["requests", "tokens", "usd"])
        drawn = await self._do(op, is_patient)
        return partial(self._give_back, op, drawn) if drawn.is_granted else None

    async def refresh(self, is_patient: bool) -> None:
        await self._do(ops.Spend(self._shares), is_patient)

    async def _do(self, op: ops.Spend, is_patient: bool) -> ops.Drawn:
        while True:
            try:
                return await self._try(op)
            except RetinueError as error:
                if error.code != "STORE_UNAVAILABLE":
                    raise
                if not is_patient:
                    names = {repr(name) for meter in self._meters if (name := meter.budget.name)}
                    budget = " ".join(["The budget", ", ".join(sorted(names))]).strip()
                    message = f"{budget} cannot be checked, so nothing was started."
                    raise RetinueError(f"{message} {error.message}", code=error.code) from None

    async def _try(self, op: ops.Spend) -> ops.Drawn:
        """A caller that is cancelled does not wait, and what it was granted goes back."""
        is_wanted = True

        def answered(call: Call[ops.Drawn]) -> None:
            if call.error is None:
                self._hear(call.answer)
                if not is_wanted:
                    self._give_back(op, call.answer)

        await checkpoint_if_cancelled()
        call = self._books.link.submit(op, answered)
        try:
            drawn = await call.get()
            await checkpoint_if_cancelled()
        except BaseException:
            is_wanted = False
            if call.done:
                answered(call)
            raise
        return drawn

    def _give_back(self, op: ops.Spend, drawn: ops.Drawn) -> None:
        if op.amounts and drawn.is_granted and not (link := self._books.link).is_closed:
            amounts = {name: -amount for name, amount in op.amounts.items()}
            if named := [share for share in self._shares if not ops.is_private(share.name)]:
                link.submit(ops.Spend(named, amounts, taken_at=drawn.at))
            unnamed = [meter for meter in self._meters if meter.budget.name is None]
            give_back(unnamed, "requests" in amounts)

    def release(self, count: int) -> None:
        self._is_prepaid = True

    def add(self, usage: Usage, by: str = "") -> None:
        is_prepaid, self._is_prepaid = self._is_prepaid, False
        amounts = _amounts(usage, is_prepaid)
        if usage.total_tokens:
            amounts["tokens"] = min(usage.total_tokens, _MOST)
        for model, part in usage.by_model.items():
            amounts |= {_of_model(name, model): n for name, n in _amounts(part, is_prepaid).items()}
        self.report(amounts)

    def add_calls(self, count: int) -> None:
        self.report({"tool_calls": count} if count else {})

    def look(self, then: Callable[[RetinueError | None], None]) -> None:
        def answered(call: Call[ops.Drawn]) -> None:
            if call.error is None:
                self._hear(call.answer)
            then(call.error)

        self._books.link.submit(ops.Spend(self._shares), answered)

    def report(self, amounts: dict[str, float]) -> None:
        """It makes no pool, since it may come after the last use of one."""

        def answered(call: Call[ops.Drawn]) -> None:
            for meter in self._meters:
                meter.unanswered -= 1
            if call.error is None:
                self._hear(call.answer)
            elif call.error.code == "STORE_UNAVAILABLE":
                self.report(amounts)

        if amounts and not (link := self._books.link).is_closed:
            shares = [replace(each, start=None) if each.start else each for each in self._shares]
            link.submit(ops.Spend(shares, amounts), answered)
            for meter in self._meters:
                meter.unanswered += 1

    def _hear(self, drawn: ops.Drawn) -> None:
        """An answer lacks the reports that came after it, which a meter has counted by itself."""
        for meter, share, left in zip(self._meters, self._shares, drawn.left, strict=True):
            if meter.budget.name is None:
                if not meter.pool or meter.pool.name != share.name:
                    continue
                if share.name not in drawn.at and not meter.pool.is_own:
                    meter.pool = meter.ledger = None  # The work that owned it has ended.
            for name, amount in left.items():
                known = getattr(meter, name) if meter.unanswered else math.inf
                setattr(meter, name, min(known, amount))


def _share_of(meter: Meter) -> ops.Share:
    budget = meter.pool.budget if meter.pool else meter.budget
    limits = {name: getattr(budget, name) for name in AMOUNTS}
    finite = {name: float(min(n, _MOST)) for name, n in limits.items() if n not in (None, math.inf)}
    if pool := meter.pool:
        spent = {name: min(n - min(n, getattr(meter, name)), _MOST) for name, n in finite.items()}
        return ops.Share(pool.name, "ever", finite, spent if pool.is_own else None)
    return ops.Share(escaped("name", budget.name or ""), budget.period or "ever", finite)


def _amounts(usage: Usage, is_prepaid: bool) -> dict[str, float]:
    usage = replace(usage, requests=0) if is_prepaid else usage
    amounts = {name: min(n, _MOST) for name in _COUNTS if (n := getattr(usage, name))}
    return amounts if usage.usd is None else amounts | {"usd": min(usage.usd, _MOST)}


def _of_model(amount: str, model: str) -> str:
    return f"{amount}/{escaped('model', str(model)[:1000])}"


class Spending(NamedTuple):
    period: Period | None
    usage: Usage
    tool_calls: int


async def read_spending(link: Link, name: str, period: Period | None) -> Spending:
    """What is spent under `name` in this `period`, by default the one that it was last given."""
    check_budget_name(name)
    check_period(period)
    if (budget := await link.do(ops.ReadBudget(escaped("name", name)))) is None:
        return Spending(period, NO_USAGE, 0)
    span = period or budget.span
    counts = budget.counts.get(span, {})
    models = sorted({model for each in counts if (model := each.partition("/")[2])})
    parts = {unescaped(model): _usage(counts, f"/{model}") for model in models}
    usage = replace(_usage(counts, ""), by_model={m: u for m, u in parts.items() if u != NO_USAGE})
    return Spending(None if span == "ever" else span, usage, int(counts.get("tool_calls", 0)))


def _usage(counts: dict[str, float], suffix: str) -> Usage:
    fields: dict[str, Any] = {name: int(counts.get(name + suffix, 0)) for name in _COUNTS}
    return Usage(**fields, usd=counts.get("usd" + suffix))
