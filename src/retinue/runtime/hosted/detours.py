"""Cycles of waits that leave the store and come back to it (G6).

A hosted turn may wait for a spawned actor that waits for an address. The store sees neither wait,
and this process does not see what the address waits for, so the two are compared now and then.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import attrs
import trio

from retinue.actors.cell import Cell
from retinue.actors.root import Root
from retinue.actors.signal import Signal
from retinue.actors.waits import needed_by
from retinue.errors import DeadlockError
from retinue.runtime.hosted.asker import journal_of
from retinue.runtime.hosted.names import readable
from retinue.stores import ops
from retinue.stores.link import Call, Link

_CHECK_SECONDS = 0.5


@attrs.define(eq=False)
class _Exit:
    """A local actor's wait for a stored send."""

    handle: str
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    cycle: list[str] = attrs.Factory(list)

    def checked(self, route: list[str], call: Call[list[str]]) -> None:
        if call.error is None and call.answer:
            self.cycle = [route[-1], *map(readable, call.answer[1:]), *route[:-1]]
            self.scope.cancel()


class Detours:
    def __init__(self, root: Root, link: Link) -> None:
        self._root = root
        self._link = link
        self._exits: dict[Cell, set[_Exit]] = {}
        self._added = Signal()

    @contextmanager
    def watching(self, cell: Cell, handle: str) -> Iterator[None]:
        """Cancel the body and raise, if `cell`'s wait for `handle` proves part of a cycle."""
        exits = self._exits.setdefault(cell, set())
        exits.add(exit := _Exit(handle))
        self._added.notify()
        try:
            with exit.scope:
                yield
        finally:
            exits.remove(exit)
            if not exits:
                del self._exits[cell]
        if exit.scope.cancelled_caught:
            raise DeadlockError(cycle=exit.cycle)

    async def run(self) -> None:
        while True:
            while not self._exits:
                await self._added.wait()
            await trio.sleep(_CHECK_SECONDS)
            await self._check()

    async def _check(self) -> None:
        """The edges are added and removed in one go, since one left behind could be false."""
        edges: list[ops.Edge] = []
        for lease, route, exit in self._detours():
            edges.append(edge := ops.Edge(f"detour-{len(edges)}", lease))
            self._link.submit(ops.Wait(edge, exit.handle), partial(exit.checked, route))
        for edge in edges:
            self._link.submit(ops.Unwait(edge))
        if edges:
            await self._link.flush()

    def _detours(self) -> Iterator[tuple[ops.Lease, list[str], _Exit]]:
        for start in self._root.top.cells():
            if start.waits and (journal := journal_of(start.running)):
                for cell, route in _routes(start).items():
                    for exit in self._exits.get(cell, ()):
                        yield journal.lease, route, exit


def _routes(start: Cell) -> dict[Cell, list[str]]:
    """The actors that a hosted turn needs, short of other hosted turns, and the way to each."""
    routes, pending = {start: [start.name]}, [start]
    while pending:
        cell = pending.pop()
        for needed in needed_by(cell):
            if needed not in routes and not journal_of(needed.running):
                routes[needed] = [*routes[cell], needed.name]
                pending.append(needed)
    return routes
