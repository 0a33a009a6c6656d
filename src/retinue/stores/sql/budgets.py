"""The operations on budgets.

A batch locks all its budgets before any agent, in the order of their names, so it never waits for
one while it holds what their holder needs. It writes each once, however many operations drew on it.
"""

import calendar
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from retinue.stores import ops
from retinue.stores.ops import Op, Span, StoredBudget
from retinue.stores.sql.tables import Tables, key_of

_HOUR = 3600 * 10**6
_DAY = 24 * _HOUR
_SPANS: tuple[Span, ...] = ("hour", "day", "month", "ever")

CHANGES = frozenset({ops.Spend, ops.ImportBudget, ops.DropBudget})
"""Only a batch with one of these needs `read_ahead` and `write_behind`."""

_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(StoredBudget).decode


def read_ahead(t: Tables, batch: Sequence[Op[Any]]) -> None:
    names = [share.name for op in batch if type(op) is ops.Spend for share in op.shares]
    names += [op.stored.name for op in batch if type(op) is ops.ImportBudget]
    names += [op.name for op in batch if type(op) is ops.DropBudget]
    keys = list(set(map(key_of, names)))
    sql = "SELECT data FROM budgets WHERE name IN ? ORDER BY name FOR UPDATE"
    found = {each.name: each for each in map(_decode, t.column(sql, keys))}
    t.budgets = {name: [found.get(name)] * 2 for name in names}
    if len(found) < len(keys) and any(type(op) is ops.Spend for op in batch):
        _sweep(t)


def write_behind(t: Tables) -> None:
    """If another process adds a name too, one of them fails to commit and runs its batch anew."""
    for name, (before, after) in sorted(t.budgets.items()):
        if after is None and before is not None:
            t.change("DELETE FROM budgets WHERE name = ?", key_of(name))
        elif after is not None and after != before:
            unused_at = after.at + ops.UNUSED_DAYS * _DAY
            expires_at = unused_at if ops.is_private(name) else _end(after, "ever")
            values = _encode(after), expires_at, key_of(name)
            if before is None:
                t.change("INSERT INTO budgets (data, expires_at, name) VALUES (?, ?, ?)", *values)
            else:
                t.change("UPDATE budgets SET data = ?, expires_at = ? WHERE name = ?", *values)
        t.budgets[name][0] = after


def _sweep(t: Tables) -> None:
    """Each new name removes some that have expired, so they go as fast as they come."""
    sql = "SELECT name FROM budgets WHERE expires_at <= ? LIMIT ? FOR UPDATE SKIP LOCKED"
    in_use = set(map(key_of, t.budgets))
    expired = t.column(sql, t.now_exactly - _HOUR, len(in_use) + ops.FORGET_AT_ONCE)
    if unused := [name for name in expired if name not in in_use]:
        t.change("DELETE FROM budgets WHERE name IN ?", unused)


def _end(budget: StoredBudget, span: Span, at: int | None = None) -> int | None:
    """When the span that holds `at` ends, if it does. That is by default the last change."""
    at = budget.at if at is None else at
    if span in ("hour", "day"):
        length = _HOUR if span == "hour" else _DAY
        return at - at % length + length
    if span == "ever" and budget.is_lasting:
        return None
    year, month = time.gmtime(at // 10**6)[:2]
    return calendar.timegm((year + month // 12, month % 12 + 1, 1, 0, 0, 0)) * 10**6


def _as_of(budget: StoredBudget, now: int) -> StoredBudget:
    counts = {
        span: each
        for span, each in budget.counts.items()
        if (end := _end(budget, span)) is None or now < end
    }
    return replace(budget, at=budget.at if 0 < budget.at - now < _HOUR else now, counts=counts)


def spend(t: Tables, op: ops.Spend) -> ops.Drawn:
    now = t.now_exactly
    budgets: dict[str, StoredBudget] = {}
    for share in op.shares:
        found = budgets.get(share.name) or t.budgets[share.name][1]
        if found is None and ops.is_private(share.name):
            if share.start is None:
                continue
            found = StoredBudget(share.name, now, "ever", True, {"ever": share.start})
            t.budgets[share.name][1] = found
        budget = _as_of(found, now) if found else StoredBudget(share.name, now, share.span)
        is_lasting = budget.is_lasting or share.span == "ever"
        budgets[share.name] = replace(budget, span=share.span, is_lasting=is_lasting)

    def left_of(share: ops.Share) -> dict[str, float]:
        if share.name not in budgets:
            return {}
        counts = budgets[share.name].counts.get(share.span, {})
        return {name: limit - counts.get(name, 0) for name, limit in share.limits.items()}

    is_granted = not op.needs or all(
        share.name in budgets and all(left.get(name, 1) >= 1e-12 for name in op.needs)
        for share, left in zip(op.shares, map(left_of, op.shares), strict=True)
    )
    for name, budget in budgets.items():
        row = t.budgets[name]
        if is_granted and op.amounts and not (op.taken_at and row[1] is None):
            row[1] = budgets[name] = _plus(budget, op.amounts, op.taken_at.get(name))
        elif row[1] and (row[1].span, row[1].is_lasting) != (budget.span, budget.is_lasting):
            row[1] = budget
    times = {name: each.at for name, each in budgets.items()}
    return ops.Drawn(is_granted, list(map(left_of, op.shares)), times)


def _plus(budget: StoredBudget, amounts: dict[str, float], taken_at: int | None) -> StoredBudget:
    counts = dict(budget.counts)
    for span in _SPANS:
        if _end(budget, span) == _end(budget, span, taken_at):
            old = counts.get(span, {})
            more = {name: max(0.0, old.get(name, 0.0) + each) for name, each in amounts.items()}
            counts[span] = old | more
    return replace(budget, counts=counts)


def read_budget(t: Tables, op: ops.ReadBudget) -> StoredBudget | None:
    write_behind(t)
    for data in t.column("SELECT data FROM budgets WHERE name = ?", key_of(op.name)):
        return _decode(data) if op.is_raw else _as_of(_decode(data), t.now_exactly)
    return None


def list_budgets(t: Tables, op: ops.ListBudgets) -> list[StoredBudget]:
    write_behind(t)
    sql = "SELECT data FROM budgets WHERE name > ? ORDER BY name LIMIT ?"
    return list(map(_decode, t.column(sql, key_of(op.after), op.count)))


def drop_budget(t: Tables, op: ops.DropBudget) -> None:
    t.budgets[op.name][1] = None


def import_budget(t: Tables, op: ops.ImportBudget) -> bool:
    row = t.budgets[op.stored.name]
    if is_new := row[1] is None:
        row[1] = op.stored
    return is_new
