"""What a sender holds: a `Handle` to wait for, cancel or watch one message."""

from collections.abc import AsyncIterator, Awaitable
from copy import deepcopy
from functools import partial
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, final

from trio.lowlevel import checkpoint_if_cancelled

from retinue.actors.loops import either_checkpoint, either_loop_unowned, watch_from_asyncio
from retinue.actors.tasks import Signal
from retinue.actors.thread import HERE, in_trio
from retinue.messages.actions import Action
from retinue.messages.events import ACTION_EVENTS, Event, copy_event
from retinue.messages.usage import Usage

R_co = TypeVar("R_co", covariant=True)

JobState: TypeAlias = Literal["queued", "running", "done", "failed", "aborted"]

# A trip through the scheduler costs a third of a delta, so this many unread events share one.
_EVENTS_PER_YIELD = 16


class Ticket(Protocol):
    """What a handle stands for: a job here, or a send that is in a store."""

    @property
    def id(self) -> str: ...
    @property
    def changed(self) -> Signal: ...

    state: JobState
    settled: bool
    usage: Usage
    events: list[Event]
    finished: Signal

    def check_thread(self) -> None: ...
    async def accepted(self) -> None: ...
    async def refresh(self) -> None: ...
    async def wait(self, signal: Signal) -> None: ...
    def abort(self, reason: object) -> bool: ...
    def outcome(self) -> Any: ...


@final
class Handle(Generic[R_co]):
    """One sent message. It settles exactly once, and by then none of its work is running."""

    __slots__ = ("__weakref__", "_job")

    def __init__(self, job: Ticket) -> None:
        self._job = job

    @property
    def id(self) -> str:
        """Unique across processes."""
        return self._job.id

    @property
    def state(self) -> JobState:
        """`"queued"`, `"running"`, `"done"`, `"failed"` or `"aborted"`."""
        return self._job.state

    @property
    def usage(self) -> Usage:
        """What the work and its children have spent so far."""
        return self._job.usage

    @either_loop_unowned
    async def accepted(self) -> None:
        """Wait until a send to an address is in its store. Other sends are accepted at once."""
        self._job.check_thread()
        await self._job.accepted()

    async def result(self) -> R_co:
        """Return the reply, or raise. Cancelling this wait does not cancel the work."""
        job = self._job
        if job.settled:
            await either_checkpoint()
        while not job.settled:
            await _wait(job, None)
        reply: R_co = job.outcome()
        return reply

    def cancel(self, reason: object = None) -> bool:
        """Abort this handle. After `True` it raises `AbortError`, even if the work finishes.

        For a send to an address it is only a request: the first outcome that is stored wins.
        """
        return self._job.abort(reason)

    def events(self) -> AsyncIterator[Event]:
        """Iterate over all of this handle's events and its children's, until it settles."""
        return _Events(self._job)

    @either_loop_unowned
    async def actions(self) -> list[Action]:
        """The actions of a workflow's run as they now stand, in the order of their first starts."""
        job = self._job
        job.check_thread()
        await job.refresh()
        return actions_in(job.events)

    def __repr__(self) -> str:
        return f"<Handle {self.id} {self.state}>"


def actions_in(events: list[Event]) -> list[Action]:
    """Those of the run that these events begin with, and not of the workflows that it asks."""
    own = (e for e in events if isinstance(e, ACTION_EVENTS) and e.path == events[0].path)
    latest = {event.name: event.action for event in own}
    return deepcopy(sorted(latest.values(), key=lambda action: action.started_at))


class _Events(AsyncIterator[Event]):
    """A position in a job's events. It holds nothing open, so it is safe to drop at any point."""

    __slots__ = ("_job", "_position")

    def __init__(self, job: Ticket) -> None:
        self._job = job
        self._position = 0

    async def __anext__(self) -> Event:
        job = self._job
        if self._position < len(job.events):
            if self._position % _EVENTS_PER_YIELD == 0:
                await either_checkpoint()
            elif in_trio():
                await checkpoint_if_cancelled()
        elif job.settled:
            await either_checkpoint()
        while self._position == len(job.events):
            if job.settled:
                raise StopAsyncIteration
            await _wait(job, self._position)
        self._position += 1
        return copy_event(job.events[self._position - 1])


def _wait(job: Ticket, position: int | None) -> Awaitable[None]:
    """Wait on either loop for the end, or for the event at `position`. It may return early."""
    job.check_thread()
    signal = job.finished if position is None else job.changed
    if in_trio():
        return job.wait(signal)
    if (guest := HERE.guest) is not None and guest.takes_waits():
        return guest.wait(signal)
    return watch_from_asyncio(partial(_wait_unless_there, job, signal, position))


async def _wait_unless_there(job: Ticket, signal: Signal, position: int | None) -> None:
    if not (job.settled or (position is not None and position < len(job.events))):
        await job.wait(signal)


def ticket_of(handle: Handle[Any]) -> Ticket:
    return handle._job
