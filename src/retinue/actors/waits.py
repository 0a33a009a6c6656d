"""The wait graph (G6): which actors cannot go on until which others do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

from trio.lowlevel import current_task

from retinue.actors.caller import current_cell
from retinue.errors import DeadlockError

if TYPE_CHECKING:
    from retinue.actors.cell import Cell
    from retinue.actors.signal import Signal


class Awaited(Protocol):
    def needs(self) -> Iterable[Cell]:
        """The cells that must go on for a wait on this to end."""


class Wait:
    """An edge from the current actor, if any, for the length of a `with`. Raises on a cycle.

    The edge counts only while its task waits on `signal`, since a cancelled task is as good as
    gone.
    """

    __slots__ = ("_awaited", "_signal", "_waiter", "on_end", "task")

    def __init__(self, awaited: Awaited, signal: Signal) -> None:
        self._waiter = current_cell()
        self.task = current_task()
        self._awaited = awaited
        self._signal = signal
        self.on_end: Callable[[Wait], None] | None = None

    def __enter__(self) -> None:
        if self._waiter is not None:
            for hold in self._waiter.holds:
                hold.stragglers[self._waiter] = None
            if cycle := _find_cycle(self._waiter, self._awaited):
                raise DeadlockError(cycle=cycle)
            self._waiter.waits[self] = None

    def __exit__(self, *_: object) -> None:
        if self._waiter is not None:
            del self._waiter.waits[self]
        if self.on_end is not None:
            self.on_end(self)

    def needs(self) -> Iterable[Cell]:
        return self._awaited.needs() if self.task in self._signal else ()


def _find_cycle(waiter: Cell, awaited: Awaited) -> list[str] | None:
    reached_from = dict.fromkeys(awaited.needs(), waiter)
    pending = list(reached_from)
    while waiter not in reached_from:
        if not pending:
            return None
        cell = pending.pop()
        for needed in _needed_by(cell):
            if needed not in reached_from:
                reached_from[needed] = cell
                pending.append(needed)
    backwards = [reached_from[waiter]]
    while backwards[-1] is not waiter:
        backwards.append(reached_from[backwards[-1]])
    return [cell.name for cell in reversed(backwards)]


def _needed_by(cell: Cell) -> Iterator[Cell]:
    for wait in cell.waits:
        yield from wait.needs()
    # Cells that restart together take no message until the last of them has left its lifespan.
    for hold in cell.holds:
        yield from hold.stragglers
