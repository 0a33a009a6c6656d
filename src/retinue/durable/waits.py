"""Waiting for a stored send. A hosted turn's wait is stored too, and checked for a cycle (G6)."""

from __future__ import annotations

import itertools
import math
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import enable_ki_protection

from retinue.actors.caller import current_caller, current_cell
from retinue.actors.root import Root
from retinue.actors.signal import Signal
from retinue.actors.waits import Wait
from retinue.durable.asker import journal_above, journal_of
from retinue.durable.detours import Detours
from retinue.durable.names import readable
from retinue.errors import DeadlockError, NotRunningError
from retinue.stores import ops
from retinue.stores.store import Call, Link

if TYPE_CHECKING:
    from retinue.durable.remote import RemoteJob


class Waits:
    def __init__(self, root: Root, link: Link) -> None:
        self.detours = Detours(root, link)
        self._root = root
        self._link = link
        self._serials = itertools.count()

    async def wait(self, job: RemoteJob, signal: Signal) -> None:
        """Wait for a signal of a job that was sent earlier."""
        cycle: list[str] = []

        def checked(call: Call[list[str]]) -> None:
            if call.error is None and call.answer:
                cycle.extend(call.answer)
                signal.notify()

        async with self.edge(job, signal) as edge:
            if edge is not None:
                self._link.submit(ops.Wait(edge, job.id), checked)
            await signal.wait()
        if cycle:
            raise DeadlockError(cycle=map(readable, cycle))

    async def own(self, job: RemoteJob) -> None:
        """Wait for a job to settle. If the wait is cancelled, so is the job (G2)."""
        asker = job.asker  # the job forgets one that is not its first sender
        try:
            await job.finished.wait()
        except BaseException:
            if not (asker and asker.will_resume):
                await self._withdraw(job)
            raise

    async def _withdraw(self, job: RemoteJob) -> None:
        job.abort("the caller was cancelled")
        store = self._link.store
        patience = store.timing.patience if store.durable else math.inf  # its worker may be dead
        with trio.move_on_after(patience, shield=True):
            while not job.settled:
                await job.finished.wait()

    @asynccontextmanager
    @enable_ki_protection
    async def edge(self, job: RemoteJob, signal: Signal) -> AsyncIterator[ops.Edge | None]:
        """A wait in this process's graph. Gives what to store of it, if a hosted turn waits."""
        caller = current_caller()
        journal = caller and caller.job.cell.root is self._root and journal_above(caller.job)
        wait = Wait(job, signal)
        with wait, self._as_detour(wait, job):
            if not journal:
                yield None
                return
            edge = ops.Edge(str(next(self._serials)), journal.lease)
            try:
                with journal.parking(for_address=True):
                    yield edge
            finally:
                with suppress(NotRunningError):
                    self._link.submit(ops.Unwait(edge))
        if journal.resumes:  # from here on, a crash counts against the turn again
            await journal.sync()

    def _as_detour(self, wait: Wait, job: RemoteJob) -> AbstractContextManager[None]:
        cell = current_cell()
        if cell is None or journal_of(cell.running):
            return nullcontext()
        return self.detours.watching(wait, job.id)
