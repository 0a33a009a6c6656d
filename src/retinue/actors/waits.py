"""The wait graph (G6): which actors cannot go on until which others do.

An actor handles one message at a time, so whatever it waits for holds up all who wait for it. Each
such wait is an edge, and an edge that would close a cycle is refused as it is added. So the graph
never has a cycle, and the wait that gets the `DeadlockError` is always the newest.

This is the only graph in a process, and `routes` is the only walk over it. A cycle through other
processes is found by the store, to which `durable.waits` copies the routes that end there.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from trio.lowlevel import current_task

from retinue.actors.tasks import Signal
from retinue.errors import DeadlockError


class Waiter:
    """An actor, as a node of the graph."""

    __slots__ = ("holds", "name", "waits")

    def __init__(self, name: str) -> None:
        self.name = name
        self.waits: dict[Wait, None] = {}
        self.holds: tuple[Hold, ...] = ()


class Awaited(Protocol):
    def needs(self) -> Iterable[Waiter]:
        """The actors that must go on for a wait on this to end."""


class Hold:
    """One restart under way. Its actors take no message until the last of them has stopped."""

    def __init__(self) -> None:
        self.still_waiting: dict[Waiter, None] = {}
        """Those that began to wait for something before they had stopped."""

    def needs(self) -> Iterable[Waiter]:
        return self.still_waiting


class Wait:
    """An edge from `waiter`, if there is one, for the length of a `with`. It raises on a cycle.

    The edge counts only while its task waits on `signal`, since a cancelled task is as good as
    gone.
    """

    __slots__ = ("_awaited", "_signal", "_waiter", "on_end", "task")

    def __init__(self, waiter: Waiter | None, awaited: Awaited, signal: Signal) -> None:
        self.task = current_task()
        self.on_end: Callable[[Wait], None] | None = None
        self._waiter = waiter
        self._awaited = awaited
        self._signal = signal

    def __enter__(self) -> None:
        if (waiter := self._waiter) is not None:
            for hold in waiter.holds:
                hold.still_waiting[waiter] = None
            if cycle := _find_cycle(waiter, self._awaited):
                raise DeadlockError(cycle=cycle)
            waiter.waits[self] = None

    def __exit__(self, *_: object) -> None:
        if self._waiter is not None:
            del self._waiter.waits[self]
        if self.on_end is not None:
            self.on_end(self)

    def needs(self) -> Iterable[Waiter]:
        return self._awaited.needs() if self.task in self._signal else ()


class Route(NamedTuple):
    """A chain of edges. The last is `edge`, which leaves `waiter`."""

    waiter: Waiter
    edge: Awaited
    before: "Route | None"

    def steps(self) -> list["Route"]:
        """The route to each of its edges, the first edge first."""
        steps = [self]
        while steps[-1].before is not None:
            steps.append(steps[-1].before)
        return steps[::-1]


def routes(
    start: Waiter, edges: Iterable[Awaited], stops_at: Callable[[Waiter], bool] | None = None
) -> Iterator[Route]:
    """One route to each edge that can be reached from `start` by way of `edges`."""
    pending = [Route(start, edge, None) for edge in edges]
    seen = {start}
    while pending:
        yield (route := pending.pop())
        for needed in route.edge.needs():
            if needed not in seen and not (stops_at and stops_at(needed)):
                seen.add(needed)
                if needed.waits or needed.holds:
                    pending += [Route(needed, e, route) for e in (*needed.waits, *needed.holds)]


def _find_cycle(waiter: Waiter, awaited: Awaited) -> list[str] | None:
    for route in routes(waiter, (awaited,)):
        if waiter in route.edge.needs():
            return [step.waiter.name for step in route.steps()]
    return None
