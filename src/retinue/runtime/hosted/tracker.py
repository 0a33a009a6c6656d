"""The side of a process that sends: it posts, and keeps each unsettled handle up to date."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from retinue.actors.caller import current_caller
from retinue.actors.cell import Cell
from retinue.actors.root import Root
from retinue.actors.signal import Signal
from retinue.agents.budgets import Meters
from retinue.errors import DeadlockError, MailboxFullError, NotRunningError, RetinueError
from retinue.runtime.hosted.asker import journal_above
from retinue.runtime.hosted.controls import read_outcome
from retinue.runtime.hosted.formats import AnyEvent, decode
from retinue.runtime.hosted.names import readable
from retinue.runtime.hosted.remote import RemoteJob
from retinue.stores import ops
from retinue.stores.link import Call, Link


class Tracker:
    cell_of: Callable[[str], Cell | None]

    def __init__(self, root: Root, link: Link) -> None:
        self.link = link
        self._root = root
        self._jobs: dict[str, list[RemoteJob]] = {}
        self._unread: set[RemoteJob] = set()  # they had a notice before they were accepted
        self._unaccepted: dict[str, int] = {}
        self._edges = itertools.count()

    def jobs(self) -> list[RemoteJob]:
        return [job for jobs in self._jobs.values() for job in jobs]

    def watch(self, job: RemoteJob) -> None:
        self._jobs.setdefault(job.id, []).append(job)
        # With no store, nobody else will finish the work, so the supervisor waits for it.
        self._root.unsettled += not self.link.store.durable

    def forget(self, job: RemoteJob) -> None:
        self._jobs[job.id].remove(job)
        if not self._jobs[job.id]:
            del self._jobs[job.id]
        self._unread.discard(job)
        if not self.link.store.durable:
            self._root.job_settled()

    def lend_meters(self, handle: str) -> Meters | None:
        askers = [job.asker for job in self._jobs.get(handle, ()) if job.asker]
        return askers[0].lend_meters() if askers else None

    def post(self, job: RemoteJob, op: ops.Post) -> None:
        waiting = self._unaccepted.get(op.agent, 0)
        if op.bounded and waiting >= ops.INBOX_CAPACITY:
            raise _full(op.agent)
        self.link.submit(op, partial(self._posted, job))
        self._unaccepted[op.agent] = waiting + 1
        self.watch(job)

    def _posted(self, job: RemoteJob, call: Call[ops.Posted]) -> None:
        if waiting := self._unaccepted.pop(job.agent) - 1:
            self._unaccepted[job.agent] = waiting
        if job.settled:
            return
        if error := copy.copy(call.error) or _refusal(call.answer, job.agent):
            job.fail(error)
            return
        job.steered = call.answer.running
        job.accept()
        if call.answer.status == "known":
            self._unread.add(job)
        self._read_if_missed(job)

    def _read_if_missed(self, job: RemoteJob) -> None:
        if job in self._unread:
            self._unread.remove(job)
            self.read(job)

    def read(self, job: RemoteJob) -> Call[ops.Status | None]:
        return self.link.submit(
            ops.Read(job.id, job.position), partial(self._read, job, job.position)
        )

    def _read(self, job: RemoteJob, since: int, call: Call[ops.Status | None]) -> None:
        if job.settled:
            return
        if call.error is None and call.answer is not None:
            status = call.answer
            job.agent, job.is_accepted = status.agent, True
            _update(job, status.state, since, b"[%b]" % b",".join(status.events), status.outcome)
            self._read_if_missed(job)
        elif call.error is None:
            message = f"There is no handle {job.id!r}: it has expired, or it never existed."
            job.fail(RetinueError(message, code="NOT_FOUND"))
        elif call.error.code == "STORE_UNAVAILABLE" and job.is_accepted:
            with suppress(NotRunningError):
                self.read(job)
        else:
            job.fail(copy.copy(call.error))

    def changed(self, notice: ops.Changed) -> None:
        for job in list(self._jobs.get(notice.handle, ())):
            if not job.is_accepted:
                self._unread.add(job)
            elif notice.position > job.position and notice.outcome != b"":
                self.read(job)
            else:
                _update(job, notice.state, notice.position, notice.live, notice.outcome)

    def read_all(self) -> None:
        for job in self.jobs():
            if job.is_accepted:
                self.read(job)
            else:
                self._unread.add(job)

    @contextmanager
    def edge(self) -> Iterator[ops.Edge | None]:
        """The stored wait (G6) of the hosted turn that the current task works for, if any."""
        caller = current_caller()
        journal = caller and caller.job.cell.root is self._root and journal_above(caller.job)
        if not journal:
            yield None
            return
        edge = ops.Edge(str(next(self._edges)), journal.lease)
        try:
            with journal.parking():
                yield edge
        finally:
            with suppress(NotRunningError):
                self.link.submit(ops.Unwait(edge))

    async def wait(self, job: RemoteJob, signal: Signal) -> None:
        """Wait for a signal of a job that was sent earlier."""
        cycle: list[str] = []

        def checked(call: Call[list[str]]) -> None:
            if call.error is None and call.answer:
                cycle.extend(call.answer)
                signal.notify()

        with self.edge() as edge:
            if edge is not None:
                self.link.submit(ops.Wait(edge, job.id), checked)
            await signal.wait()
        if cycle:
            raise DeadlockError(cycle=map(readable, cycle))


def _update(
    job: RemoteJob, state: ops.State, position: int, events: bytes | None, outcome: bytes | None
) -> None:
    try:
        if events is not None:
            job.take(position, decode(events, list[AnyEvent]))
        if outcome is not None:
            job.finish(state, read_outcome(outcome))
        elif state == "running":
            job.state = state
    except RetinueError as error:
        job.fail(error)


def _refusal(posted: ops.Posted, agent: str) -> RetinueError | None:
    match posted.status:
        case "conflict":
            message = f"{agent} already has a send with this key and other input. Use a new key."
            return RetinueError(message, code="KEY_CONFLICT")
        case "full":
            return _full(agent)
        case "deadlock":
            return DeadlockError(cycle=map(readable, posted.cycle))
        case "stale":
            return NotRunningError("The turn that asked has passed to another worker.")
    return None


def _full(agent: str) -> MailboxFullError:
    return MailboxFullError(
        f"The inbox of {agent} is full ({ops.INBOX_CAPACITY} messages). Use ask(), which waits for "
        "room, or add workers."
    )
