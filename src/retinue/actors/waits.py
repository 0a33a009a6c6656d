"""The wait graph (G6). An actor waits for the actors whose jobs its running job awaits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from retinue.errors import DeadlockError

if TYPE_CHECKING:
    from retinue.actors.caller import Caller
    from retinue.actors.cell import Cell
    from retinue.actors.job import Job


class Wait:
    """An edge from `caller` to `job` for the length of a `with`. Raises if it closes a cycle."""

    __slots__ = ("_waiter", "job")

    def __init__(self, caller: Caller | None, job: Job) -> None:
        self._waiter = None if caller is None else caller.job.cell
        self.job = job

    def __enter__(self) -> None:
        if self._waiter is not None:
            if cycle := _find_cycle(self._waiter, self.job.cell):
                raise DeadlockError(cycle=cycle)
            self._waiter.waits[self] = None

    def __exit__(self, *_: object) -> None:
        if self._waiter is not None:
            del self._waiter.waits[self]


def _find_cycle(waiter: Cell, target: Cell) -> list[str] | None:
    reached_from = {target: waiter}
    pending = [target]
    while waiter not in reached_from:
        if not pending:
            return None
        cell = pending.pop()
        for wait in cell.waits:
            if not wait.job.settled and wait.job.cell not in reached_from:
                reached_from[wait.job.cell] = cell
                pending.append(wait.job.cell)
    backwards = [reached_from[waiter]]
    while backwards[-1] is not waiter:
        backwards.append(reached_from[backwards[-1]])
    return [cell.name for cell in reversed(backwards)]
