"""Deadlocks that pass through a store (G6).

A wait for a stored send is an edge in this process's wait graph, like any other. The rest of a
cycle may be in other processes, which only the store can see. So each route that leads from a
hosted turn to such a wait is copied to the store as one edge, for as long as all of it stands, and
the store refuses an edge that closes a cycle. A parked turn's edges stay there.

A wait on behalf of a hosted turn is copied as it begins. A turn may also wait for a local actor
that works for someone else, and no single wait shows such a route, so a search finds those.
"""

import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Protocol

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from retinue.actors.mailbox import Caller, Cell, current_caller, current_cell
from retinue.actors.supervision import Tree
from retinue.actors.tasks import Signal
from retinue.actors.waits import Awaited, Wait, Waiter, routes
from retinue.agents.turn import ActiveTurn
from retinue.durable.journal import AwaitedSend, StoredJournal, journal_above, journal_of
from retinue.durable.names import readable
from retinue.errors import DeadlockError, NotRunningError
from retinue.stores import ops
from retinue.stores.store import Call, Link

_SEARCH_SECONDS = 0.5


class _Send(Awaited, AwaitedSend, Protocol):
    pass


@attrs.define(eq=False)
class _Exit:
    """An actor's wait for a stored send, at which routes leave this process."""

    handle: str
    copied_for: set[ops.Lease] = attrs.Factory(set)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    cycle: list[str] = attrs.Factory(list)


@attrs.define(eq=False)
class _Copy:
    """A route from a hosted turn to an exit, as an edge in the store."""

    edge: ops.Edge
    journal: StoredJournal
    waits: list[Wait]
    names: list[str]
    exit: _Exit
    stands: bool = True


class StoredWaits:
    def __init__(self, root: Tree, link: Link) -> None:
        self._root = root
        self._link = link
        self._exits: dict[Awaited, _Exit] = {}  # A search is only for these.
        self._copies: dict[Wait, set[_Copy]] = {}
        self._exit_added = Signal()
        self._serials = itertools.count()

    @asynccontextmanager
    @enable_ki_protection
    async def waiting(
        self, send: _Send, signal: Signal, *, will_post: bool = False
    ) -> AsyncIterator[ops.Edge | None]:
        """Count the body as a wait on `signal`. If that closes a cycle, cancel it and raise.

        A body that `will_post` the send is given the edge, if there is one, to store with it.
        """
        cell, caller = current_cell(), current_caller()
        if cell is None:
            yield None
            return
        journal = caller and cell.root is self._root and journal_above(caller.job)
        wait, exit = Wait(cell, send, signal), _Exit(send.id)
        with wait, self._open_to_search(wait, exit, cell), exit.scope:
            if caller and journal:
                copy = self._new_copy(journal, [wait], [readable(journal.lease.agent)], exit)
                if not will_post:
                    self._store(copy)
                with _marked(journal, caller, send, signal):
                    yield copy.edge
            else:
                yield None
        if journal and journal.resumes:  # From here on, a crash counts against the turn again.
            await journal.written()
        if exit.scope.cancelled_caught:
            raise DeadlockError(cycle=exit.cycle)

    @contextmanager
    def _open_to_search(self, wait: Wait, exit: _Exit, cell: Cell) -> Iterator[None]:
        if not _is_hosted(cell):  # No route goes on past a hosted turn, which copies its own.
            self._exits[wait] = exit
            self._exit_added.notify()
        try:
            yield
        finally:
            self._exits.pop(wait, None)

    async def search(self) -> None:
        while True:
            while not self._exits:
                await self._exit_added.wait()
            await trio.sleep(_SEARCH_SECONDS)
            for cell in self._root.top.cells():
                if cell.waits and (journal := journal_of(cell.running)):
                    self._copy_routes(cell, journal)

    def _copy_routes(self, start: Cell, journal: StoredJournal) -> None:
        for route in routes(start, start.waits, _is_hosted):
            if (exit := self._exits.get(route.edge)) and journal.lease not in exit.copied_for:
                steps = route.steps()
                waits = [step.edge for step in steps if isinstance(step.edge, Wait)]
                names = [step.waiter.name for step in steps]
                self._store(self._new_copy(journal, waits, names, exit))

    def _new_copy(
        self, journal: StoredJournal, waits: list[Wait], names: list[str], exit: _Exit
    ) -> _Copy:
        copy = _Copy(ops.Edge(str(next(self._serials)), journal.lease), journal, waits, names, exit)
        exit.copied_for.add(journal.lease)
        for wait in waits:
            self._copies.setdefault(wait, set()).add(copy)
            wait.on_end = self._ended
        return copy

    def _store(self, copy: _Copy) -> None:
        self._link.submit(ops.Wait(copy.edge, copy.exit.handle), partial(self._stored, copy))

    def _stored(self, copy: _Copy, call: Call[list[str]]) -> None:
        if copy.stands and call.error is not None:
            self._drop(copy)  # The next search may find it again.
        elif copy.stands and call.answer:
            *before, last = copy.names
            copy.exit.cycle = [last, *map(readable, call.answer[1:]), *before]
            copy.exit.scope.cancel()

    def _ended(self, wait: Wait) -> None:
        for copy in list(self._copies[wait]):
            self._drop(copy)
        del self._copies[wait]

    def _drop(self, copy: _Copy) -> None:
        copy.stands = False
        copy.exit.copied_for.remove(copy.edge.lease)
        for wait in copy.waits:
            self._copies[wait].remove(copy)
        if not copy.journal.is_suspended:  # Its release removes the edge, unless it is parked.
            with suppress(NotRunningError):
                self._link.submit(ops.Unwait(copy.edge))


def _marked(
    journal: StoredJournal, caller: Caller, send: _Send, signal: Signal
) -> AbstractContextManager[None]:
    """A `peer` does nothing but wait. Any other call runs code that parking would cut short."""
    turn = caller.job.work
    if isinstance(turn, ActiveTurn) and turn.journal is journal:
        started = turn.progress.running.get(caller.call_id or "")
        if started and started.asks_an_address:
            return journal.resting(caller.job, signal, send)
    return journal.idling(for_address=True)


def _is_hosted(waiter: Waiter) -> bool:
    return isinstance(waiter, Cell) and journal_of(waiter.running) is not None
