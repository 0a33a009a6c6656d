"""Joins a supervisor to its store, from opening to shutdown.

It holds the process's one link to the store, its sending side and its working side, and passes
each of the store's notices to the side that it is for.
"""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from hashlib import sha256
from typing import Any

import trio
from msgspec.structs import replace
from trio.lowlevel import enable_ki_protection

from retinue.actors.supervision import GRACE, Restart, Tree
from retinue.actors.tasks import start_task
from retinue.agents.output import Output
from retinue.agents.records import Conversation
from retinue.checks import check_count, check_type, invalid
from retinue.durable.format_1.conversations import upgrade
from retinue.durable.formats import Queued, StoredSend, encode
from retinue.durable.handles import RemoteJob, Tracker, unknown_handle
from retinue.durable.names import escaped, kind_of, unescaped
from retinue.durable.pools import Pools
from retinue.durable.removals import Removals
from retinue.durable.residents import Factory, Kind, Resident
from retinue.durable.retries import retry_id, send_to_retry
from retinue.durable.worker import Worker
from retinue.errors import AgentAbortError, NotRunningError, RetinueError, SuspendedError, leaves
from retinue.pauses import Patience
from retinue.stores import ops
from retinue.stores.store import Link
from retinue.stores.urls import store_for

# A crash ends the agent in memory. Its next message makes a new one from the journal.
_NEVER_ESCALATE = Restart(max_restarts=0, then="stop")


class Hosting:
    def __init__(
        self, root: Tree, url: str | None, retention: float, forget_after: float | None
    ) -> None:
        self.link = Link(store_for(url, retention, self._notice))
        self.link.store.upgrade = upgrade
        self.root = root
        self.tracker = Tracker(root, self.link, lambda agent: self.worker.cell_of(agent))
        self.worker: Worker = Worker(root, self.link, self.tracker)
        self.removals = Removals(root, self.link, self.tracker, self.worker.residents)
        self._forget_after = forget_after
        self._serving = trio.CancelScope()
        self._suspended = False

    @asynccontextmanager
    @enable_ki_protection
    async def connected(self) -> AsyncIterator[None]:
        """Connect to the store, or raise what is wrong with it. On leaving, hand the turns on."""
        try:
            await self.root.nursery.start(self.serve)
        except BaseExceptionGroup as group:
            error = leaves(group)[0]
            raise error from error.__cause__
        try:
            yield
        except BaseException:
            with trio.CancelScope(shield=True):
                await self._suspend(0)
            raise
        await self._suspend(self.root.drain_time_left())

    @enable_ki_protection
    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            with self._serving:
                async with trio.open_nursery() as nursery:
                    await nursery.start(self._listen)
                    task_status.started()
                    if self.link.store.durable:  # If not, every wait is in this process's graph.
                        start_task(nursery, self.tracker.waits.search)
                    if self._forget_after is not None:
                        start_task(nursery, self.removals.keep_forgetting, self._forget_after)
                    await self.link.run()
                    nursery.cancel_scope.cancel()  # A shutdown has given up on the store.
        finally:
            self._close()  # Even if a fault of ours ends it, every handle settles (G1).

    @enable_ki_protection
    async def _listen(self, task_status: trio.TaskStatus[None]) -> None:
        await self.link.store.run(task_status)

    def _notice(self, notice: ops.Notice) -> None:
        if self._serving.cancel_called:
            return
        if isinstance(notice, ops.Changed):
            self.tracker.changed(notice)
        elif isinstance(notice, ops.Told):
            self.worker.read_controls(notice.agent)
        else:
            self.worker.scheduler.nudge()
            if isinstance(notice, ops.Missed):
                self.worker.residents.evict_all()
                self.tracker.read_all()
                self.worker.read_controls(None)

    @enable_ki_protection
    def host(
        self,
        kind: str,
        factory: Factory,
        max_running: int,
        description: str | None,
        place: str | None = None,
    ) -> None:
        name = escaped("kind", kind)
        check_count("max_running", max_running)
        if description is not None:
            check_type("description", description, str)
        if not _is_factory(factory):
            raise invalid(
                "host() takes a function from an id to an agent or a workflow: "
                "lambda id: Agent(...), or lambda id: Workflow(function)."
            )
        if name in self.worker.kinds:
            raise invalid(f"This supervisor already hosts {kind!r}.")
        branch = self.root.top.group(f"{name}/*", "one_for_one", _NEVER_ESCALATE)
        self.worker.host(Kind(name, factory, max_running, branch, description, place))

    def post(
        self,
        job: RemoteJob,
        send: Queued,
        *,
        bounded: bool = True,
        waiter: ops.Edge | None = None,
        control: ops.Control | None = None,
    ) -> None:
        """Put a send in its inbox. `ops.Post` says what the options mean."""
        self.submit(job, self.post_for(job, send, bounded, waiter, control))

    @enable_ki_protection
    def submit(self, job: RemoteJob, op: ops.Post) -> None:
        self.tracker.post(job, op)
        if op.delay is not None or op.at is not None:
            self.worker.timers.expect(0)  # The store then says when it is due.
        if kind_of(job.agent) in self.worker.kinds:
            self.worker.scheduler.nudge()  # Its claim can then go in the same batch.

    def post_for(
        self,
        job: RemoteJob,
        send: Queued,
        bounded: bool,
        waiter: ops.Edge | None = None,
        control: ops.Control | None = None,
    ) -> ops.Post:
        """The operation that posts a send. It raises if the send could never be run."""
        kind = queue = kind_of(job.agent)
        self._check_reachable(kind)
        hosted = self.worker.kinds.get(kind)
        if hosted and hosted.place and isinstance(send, StoredSend):
            send, queue = replace(send, place=hosted.place), hosted.queue_of(hosted.place)
        limit = self.link.store.max_send_mib
        payload = sent = encode(send)
        if isinstance(send, StoredSend) and send.left is not None:  # A run has its own limit.
            sent = encode(replace(send, left=None))
        if len(sent) > limit * 2**20:
            raise invalid(f"A send to this store may have {limit} MiB. Send less at once.")
        content = (
            encode(send.message) if isinstance(send, StoredSend) and not job.is_for_action else b""
        )
        fingerprint = sha256(content).hexdigest()[:32]
        return ops.Post(
            job.agent, queue, job.id, payload, fingerprint, bounded, waiter, control, job.is_keyed,
            is_listed=isinstance(send, StoredSend),
        )  # fmt: skip

    async def ask(self, job: RemoteJob, send: Queued) -> Any:
        """Post a send and wait for it. To wait for room is to queue, so no bound applies."""
        return await job.post_and_wait(
            lambda edge: self.post(job, send, bounded=False, waiter=edge)
        )

    def _check_reachable(self, kind: str) -> None:
        """Raise if a send to this kind could never be run."""
        is_hosted = kind in self.worker.kinds
        if self.link.store.durable:
            if is_hosted and self._suspended:
                raise NotRunningError(
                    f"The supervisor is shutting down, and no longer hosts {unescaped(kind)!r}."
                )
        elif not self.root.open:
            raise NotRunningError("The supervisor has ended. Use it inside its `async with`.")
        elif not is_hosted:
            raise NotRunningError(
                f"This supervisor does not host {unescaped(kind)!r}, and has no store through "
                "which another could. Call host() first."
            )

    async def find(self, id: str, output: Output | None, since: int = 0) -> RemoteJob:
        return await self.tracker.find(escaped("id", id), output, since)

    async def conversation(self, agent: str) -> Conversation:
        read = await self.link.do(ops.ReadHistory(agent))
        resident = Resident(agent, read.generation)
        resident.catch_up(read)
        return resident.conversation

    async def retry(
        self, id: str, output: Output | None, edit: Callable[[StoredSend], StoredSend] = lambda s: s
    ) -> RemoteJob:
        """A new send that goes on from a failed one, once the store has taken it."""
        status = await self.link.do(ops.Read(id := escaped("id", id), ops.PAST_EVERY_EVENT))
        if status is None:
            raise unknown_handle(id)
        send = edit(send_to_retry(id, status))
        job = self.tracker.new_job(status.agent, output, id=retry_id(id, status.retry or b""))
        self.submit(job, replace(self.post_for(job, send, True), follows=id))
        await job.accepted()
        return job

    async def _suspend(self, drain_timeout: float) -> None:
        """The first part of a shutdown with a store: hand the hosted turns to the next worker."""
        self.link.hurry(trio.current_time() + drain_timeout)
        try:
            await self.worker.suspend_all(drain_timeout)
        except BaseException:
            self.link.hurry(trio.current_time())
            raise
        finally:
            with Patience(self.link.store.timing.patience if drain_timeout else 0):
                await self.link.flush()
            self._suspended = True
            for job in self.tracker.jobs():
                if job.is_accepted and kind_of(job.agent) in self.worker.kinds:
                    self._give_up(job)

    async def finish(self) -> None:
        """The last part of any shutdown, once the actors have stopped."""
        with Patience(GRACE):
            await self.worker.wait_until_idle()
            await self.root.service(Pools).take_back_all()
            await self.link.flush()
        self._close()

    def _close(self) -> None:
        self._serving.cancel()
        message = "The supervisor ended before the store answered, so the outcome is unknown."
        self.link.close(RetinueError(message, code="STORE_UNAVAILABLE"))
        self.root.service(Pools).close()
        for job in self.tracker.jobs():
            self._give_up(job)

    def _give_up(self, job: RemoteJob) -> None:
        if not self.link.store.durable:
            job.fail(AgentAbortError(reason="the supervisor shut down", usage=job.usage))
            return
        message = (
            "The supervisor shut down, but the send is stored and its next owner will finish it. "
            f"Find it again with `await s.handle({job.id!r})`."
        )
        job.fail(SuspendedError(message, id=job.id), job.state)


def _is_factory(factory: Factory) -> bool:
    """A workflow's own function is not one, even if it takes only its `flow`."""
    try:
        signature = inspect.signature(factory, follow_wrapped=False)
        return "flow" not in signature.bind("id").arguments
    except TypeError:
        return False
    except ValueError:  # A built-in function may have no signature.
        return True
