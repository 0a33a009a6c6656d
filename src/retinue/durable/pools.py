"""How a budget with no name stays exact while callees, which may run anywhere, draw on it (G5).

Before a send is posted, the count of each meter above it moves to a pool: a row in the store under
a private name. The send carries those names, and its turn draws on them as on named budgets.

A hosted turn notes the name before it makes the pool, so a resume finds it. It removes the pool
when it settles. Any other meter takes its count back once the last of its sends has ended.

Only the owner of a pool can make it. So nothing that comes late leaves a row behind, and a callee
that outlives the owner goes on alone with what it last heard was left. The pools of a process that
has died expire.
"""

import math
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from retinue.actors.root import Root
from retinue.agents.budgets import AMOUNTS, Books, Budget, Meter, Pool
from retinue.durable.budgets import StoredLedger
from retinue.errors import RetinueError
from retinue.stores import ops


def new_name() -> str:
    return ops.PRIVATE + os.urandom(12).hex()


def left_of(meters: Iterable[Meter]) -> Budget | None:
    """What is left now of the tightest of them, if they limit anything."""
    left: dict[str, Any] = {}
    for meter in meters:
        for name in AMOUNTS:
            if (n := getattr(meter, name)) < left.get(name, math.inf):
                left[name] = max(0, n if name == "usd" else int(n))
    return Budget(**left) if left else None


class Pools:
    """The service that moves counts to a supervisor's store, and back."""

    ledger: StoredLedger

    def __init__(self) -> None:
        self._meters: dict[Pool, Meter] = {}  # These are kept for sends.
        self.is_closed = False

    def move(self, meter: Meter, noted: str | None) -> None:
        """`noted` is the name on record, if a hosted turn is to keep the pool."""
        meter.pool = pool = Pool(noted or new_name(), meter.budget, is_own=True)
        meter.ledger = self.ledger
        if noted is None:
            pool.sends, self._meters[pool] = set(), meter
            pool.let_go = partial(self._let_go, pool)

    def _let_go(self, pool: Pool, send: str) -> None:
        if pool.sends and send in pool.sends:
            pool.sends.remove(send)
            if not pool.sends and not pool.is_leaving:
                pool.is_leaving = True
                self.ledger.look(self._meters[pool], partial(self._looked, pool))

    def _looked(self, pool: Pool, error: RetinueError | None) -> None:
        """In an outage, work must meet the store's error, and not wait here without end."""
        if (meter := self._meters.get(pool)) is None:
            return
        is_whole = not (error or meter.unanswered) or not pool.is_stored
        if self.ledger.link.is_closed or (is_whole and not (pool.sends or meter.doubts)):
            self._end(pool)
            return
        pool.is_leaving = not (error or pool.sends)
        pool.changed.notify()
        if not pool.sends and (error is None or error.code == "STORE_UNAVAILABLE"):
            self.ledger.look(meter, partial(self._looked, pool))

    def _end(self, pool: Pool) -> None:
        meter = self._meters.pop(pool)
        meter.pool = meter.ledger = None
        pool.is_leaving, pool.let_go = False, None
        pool.changed.notify()
        self.ledger.link.insist(ops.DropBudget(pool.name))

    async def take_back_all(self) -> None:
        """The work above a meter may outlast this supervisor, so it first hears what is left."""
        self.is_closed = True
        for pool in list(self._meters):
            while pool.is_leaving:
                await pool.changed.wait()
        self.close()

    def close(self) -> None:
        self.is_closed = True
        for pool in list(self._meters):
            self._end(pool)


def pools_of(root: Root) -> Pools:
    pools, ledger = root.service(Pools), root.service(Books).ledger
    assert isinstance(ledger, StoredLedger)
    pools.ledger = ledger
    return pools
