"""The side of a process that sends: it posts, and keeps each unsettled handle up to date."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakSet, WeakValueDictionary

from trio.lowlevel import checkpoint_if_cancelled

from retinue.actors.cell import Cell
from retinue.actors.root import Root
from retinue.agents.budgets import Meters
from retinue.agents.output import Output
from retinue.durable.controls import read_outcome
from retinue.durable.formats import AnyEvent, decode, earlier_try
from retinue.durable.names import readable
from retinue.durable.remote import RemoteJob
from retinue.durable.waits import Waits
from retinue.errors import DeadlockError, MailboxFullError, NotRunningError, RetinueError
from retinue.stores import ops
from retinue.stores.store import Call, Link


class Tracker:
    cell_of: Callable[[str], Cell | None]

    def __init__(self, root: Root, link: Link) -> None:
        self.waits = Waits(root, link)
        self._link = link
        self.root = root
        # A send may wait for days, so a job is followed only while someone holds its handle.
        self._jobs: WeakValueDictionary[str, WeakSet[RemoteJob]] = WeakValueDictionary()
        # With no store nobody else will finish a send, so the supervisor waits for these.
        self._owed: set[RemoteJob] = set()
        self._held: set[RemoteJob] = set()  # followed until they settle, for readers to come
        self._unread: set[RemoteJob] = set()  # they had a notice before they were accepted
        self._unaccepted: dict[str, int] = {}  # how many, by agent

    def jobs(self) -> list[RemoteJob]:
        return [job for twins in self._jobs.values() for job in twins]

    def _watch(self, job: RemoteJob) -> None:
        job.twins = self._jobs.setdefault(job.id, job.twins)
        job.twins.add(job)

    def first_view(self, handle: str) -> RemoteJob | None:
        """The view that made an unsettled send. Deltas are not stored, so it alone has them all."""
        return next((job for job in self._jobs.get(handle, ()) if job.is_first), None)

    def hold(self, handle: str) -> None:
        """Keep the first view, if it is here, even when nobody has its handle."""
        if job := self.first_view(handle):
            self._held.add(job)

    def forget(self, job: RemoteJob) -> None:
        job.twins.discard(job)
        self._held.discard(job)
        self._unread.discard(job)
        if job in self._owed:
            self._owed.remove(job)
            self.root.job_settled()

    def output_of(self, handle: str) -> Output | None:
        """The type that this process reads an unsettled handle as, if any."""
        return next((job.output for job in self._jobs.get(handle, ()) if job.output), None)

    def lend_meters(self, handle: str) -> Meters | None:
        askers = [job.asker for job in self._jobs.get(handle, ()) if job.asker]
        return askers[0].lend_meters() if askers else None

    def post(self, job: RemoteJob, op: ops.Post) -> None:
        waiting = self._unaccepted.get(op.agent, 0)
        if op.bounded and waiting >= ops.INBOX_CAPACITY:
            raise _full(op.agent)
        self._link.submit(op, partial(self._posted, job))
        self._unaccepted[op.agent] = waiting + 1
        self._watch(job)
        if not self._link.store.durable:
            self._owed.add(job)
            self.root.unsettled += 1

    def _posted(self, job: RemoteJob, call: Call[ops.Posted]) -> None:
        if waiting := self._unaccepted.pop(job.agent) - 1:
            self._unaccepted[job.agent] = waiting
        if job.settled:
            return
        if error := copy.copy(call.error) or _refusal(call.answer, job.agent):
            job.fail(error)
            return
        job.offered_to = call.answer.running
        job.accept()
        job.is_first = is_new = call.answer.status != "known"
        job.is_repeat = call.answer.status == "again"
        if job.is_repeat and job.asker:
            job.asker.count_anew(job.id)
        if job.is_keyed and job.asker and not job.asker.is_first_sender(job.id, is_new):
            job.asker = None
        if not is_new:
            self._unread.add(job)
        self._read_if_missed(job)

    def insist(self, abort: ops.Abort) -> None:
        self._link.insist(abort)

    async def find(self, id: str, output: Output | None) -> RemoteJob:
        await checkpoint_if_cancelled()
        self._watch(job := RemoteJob(self, id, "", output))
        await self.refresh(job)
        if not job.is_accepted:
            job.outcome()  # raises the reason
        return job

    async def has_ended(self, handle: str) -> bool:
        status = await self._link.do(ops.Read(handle, ops.PAST_EVERY_EVENT))
        if status is None or status.outcome is None:
            return False
        return earlier_try(read_outcome(status.outcome)) is None

    async def refresh(self, job: RemoteJob) -> None:
        if not job.settled:
            await self._read(job).get()

    def _read_if_missed(self, job: RemoteJob) -> None:
        if job in self._unread:
            self._unread.remove(job)
            self._read(job)

    def _read(self, job: RemoteJob) -> Call[ops.Status | None]:
        return self._link.submit(
            ops.Read(job.id, job.position), partial(self._was_read, job, job.position)
        )

    def _was_read(self, job: RemoteJob, since: int, call: Call[ops.Status | None]) -> None:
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
                self._read(job)
        else:
            job.fail(copy.copy(call.error))

    def changed(self, notice: ops.Changed) -> None:
        for job in list(self._jobs.get(notice.handle, ())):
            may_be_stale = job.is_repeat and notice.outcome  # It may be the earlier try's.
            if not job.is_accepted:
                self._unread.add(job)
            elif may_be_stale or (notice.position > job.position and notice.outcome != b""):
                self._read(job)
            else:
                _update(job, notice.state, notice.position, notice.live, notice.outcome)

    def read_all(self) -> None:
        for job in self.jobs():
            if job.is_accepted:
                self._read(job)
            else:
                self._unread.add(job)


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
            message = f"{readable(agent)} already has a send with this key and other input."
            return RetinueError(f"{message} Use a new key.", code="KEY_CONFLICT")
        case "full":
            return _full(agent)
        case "deadlock":
            return DeadlockError(cycle=map(readable, posted.cycle))
        case "stale":
            return NotRunningError("The turn that asked has passed to another worker.")
    return None


def _full(agent: str) -> MailboxFullError:
    return MailboxFullError(
        f"The inbox of {readable(agent)} is full ({ops.INBOX_CAPACITY} messages). Use ask(), which "
        "waits for room, or add workers."
    )
