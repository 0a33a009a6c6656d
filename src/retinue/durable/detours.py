"""Cycles of waits that leave the store and come back to it (G6).

A hosted turn may wait for a local actor that waits for an address. Neither wait is stored, so now
and then each such detour is looked for, and stored as one wait for as long as all of it stands.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeAlias

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from retinue.actors.cell import Cell
from retinue.actors.root import Root
from retinue.actors.signal import Signal
from retinue.actors.waits import Wait
from retinue.durable.asker import journal_of
from retinue.durable.names import readable
from retinue.errors import DeadlockError, NotRunningError
from retinue.stores import ops
from retinue.stores.store import Call, Link

_SEARCH_SECONDS = 0.5

_Route: TypeAlias = dict[Wait, str]  # in order, each with the name of the actor that waits


@attrs.define(eq=False)
class _Exit:
    """A local actor's wait for a stored send. `behind` has the turns that are stored as waiting."""

    handle: str
    behind: set[ops.Lease] = attrs.Factory(set)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    cycle: list[str] = attrs.Factory(list)


@attrs.frozen(eq=False)
class _Detour:
    edge: ops.Edge
    route: _Route
    exit: _Exit


class Detours:
    def __init__(self, root: Root, link: Link) -> None:
        self._root = root
        self._link = link
        self._exits: dict[Wait, _Exit] = {}
        self._through: dict[Wait, set[_Detour]] = {}
        self._added = Signal()
        self._serials = itertools.count()

    @contextmanager
    def watching(self, wait: Wait, handle: str) -> Iterator[None]:
        """Cancel the body and raise, if this wait for `handle` proves to close a cycle."""
        exit = self._exits[wait] = _Exit(handle)
        self._added.notify()
        try:
            with exit.scope:
                yield
        finally:
            del self._exits[wait]
        if exit.scope.cancelled_caught:
            raise DeadlockError(cycle=exit.cycle)

    @enable_ki_protection
    async def run(self) -> None:
        while True:
            while not self._exits:
                await self._added.wait()
            await trio.sleep(_SEARCH_SECONDS)
            for cell in self._root.top.cells():
                if cell.waits and (journal := journal_of(cell.running)):
                    for route, exit in self._routes(cell):
                        if journal.lease not in exit.behind:
                            edge = ops.Edge(f"detour-{next(self._serials)}", journal.lease)
                            self._store(_Detour(edge, route, exit))

    def _routes(self, start: Cell) -> Iterator[tuple[_Route, _Exit]]:
        """The way from a hosted turn to each exit that it needs, short of other hosted turns."""
        pending: list[tuple[Cell, _Route]] = [(start, {})]
        seen = {start}
        while pending:
            cell, before = pending.pop()
            for wait in cell.waits:
                route = {**before, wait: cell.name}
                if wait in self._exits:
                    yield route, self._exits[wait]
                for needed in wait.needs():
                    if needed not in seen and not journal_of(needed.running):
                        seen.add(needed)
                        pending.append((needed, route))

    def _store(self, detour: _Detour) -> None:
        detour.exit.behind.add(detour.edge.lease)
        for wait in detour.route:
            self._through.setdefault(wait, set()).add(detour)
            wait.on_end = self._ended
        self._link.submit(ops.Wait(detour.edge, detour.exit.handle), partial(self._stored, detour))

    def _stored(self, detour: _Detour, call: Call[list[str]]) -> None:
        if not all(detour in self._through.get(wait, ()) for wait in detour.route):
            return  # it ended meanwhile
        if call.error is not None:
            self._drop(detour)  # the next search finds it again
        elif call.answer:
            *before, last = detour.route.values()
            detour.exit.cycle = [last, *map(readable, call.answer[1:]), *before]
            detour.exit.scope.cancel()

    def _ended(self, wait: Wait) -> None:
        for detour in list(self._through[wait]):
            self._drop(detour)
        del self._through[wait]

    def _drop(self, detour: _Detour) -> None:
        detour.exit.behind.remove(detour.edge.lease)
        for wait in detour.route:
            self._through[wait].remove(detour)
        with suppress(NotRunningError):
            self._link.submit(ops.Unwait(detour.edge))
