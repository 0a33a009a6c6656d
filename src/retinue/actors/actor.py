"""`Actor`, the class that users subclass, and how the rest of Retinue spawns and asks one.

A subclass may use any public name, so what Retinue needs of an actor is in functions beside it. The
few private names must be ones that a subclass is unlikely to choose.
"""

import inspect
import itertools
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from retinue.actors import user_code
from retinue.actors.handle import Handle
from retinue.actors.loops import from_asyncio
from retinue.actors.mailbox import (
    CALLER_CANCELLED,
    DEFAULT_CAPACITY,
    Behaviour,
    Caller,
    Cell,
    Job,
    OwnersWait,
    Parent,
    current_caller,
)
from retinue.actors.root import Root
from retinue.actors.thread import HERE, in_trio
from retinue.checks import invalid, shown
from retinue.errors import (
    AbortError,
    DeadlockError,
    MailboxFullError,
    NotRunningError,
    RetinueError,
)

M = TypeVar("M")
R = TypeVar("R")

_serials = itertools.count(1)


class Actor(Generic[M, R]):
    """One trio task with a mailbox, which handles one message at a time. Define `receive`."""

    # These are class defaults, so that a subclass need not call this constructor.
    name: str = ""
    _cell: Cell | None = None

    def __init__(self, name: str | None = None) -> None:
        if name is not None:
            check_name(name)
        self.name = name or self.name or f"{type(self).__name__.lower()}-{next(_serials)}"

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """Set up and tear down the actor's state. Entered at every start and restart."""
        return nullcontext()

    async def receive(self, message: M) -> R:
        """Return the reply. Raising anything but a `RetinueError` is a crash."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def receive`.")

    def send(self, message: M) -> Handle[R]:
        """Queue a message. The work goes on whatever becomes of the sender.

        Raises `MailboxFullError` at capacity, and `NotRunningError` unless the actor is running.
        """
        return Handle(send_job(self, message))

    async def ask(self, message: M) -> R:
        """Send and wait. Cancelling the caller aborts the work, and waits until it has unwound."""
        reply: R = await ask_job(self, message)
        return reply

    def clear(self, reason: object = None, *, keep_running: bool = False) -> int:
        """Abort every unsettled handle, and return how many. The actor carries on.

        `keep_running` spares the handle that is running.
        """
        if self._cell is None:
            return 0
        self._cell.root.check_thread()
        return self._cell.clear(reason, keep_running=keep_running)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    # Agents override these two.

    def _prepare(self, root: Root) -> None:
        if not self.name:
            Actor.__init__(self)
        if inspect.isasyncgenfunction(self.lifespan):
            raise invalid(f"Decorate {type(self).__name__}.lifespan with @asynccontextmanager.")
        if not inspect.iscoroutinefunction(inspect.unwrap(self.receive)):
            raise invalid(f"Define {type(self).__name__}.receive with `async def`.")

    def _new_behaviour(self) -> Behaviour:
        return _Receiving(self)


class _Receiving:
    """A plain actor's behaviour, which gives each message to `receive`."""

    __slots__ = ("actor",)

    rests = False

    def __init__(self, actor: Actor[Any, Any]) -> None:
        self.actor = actor

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        return self.actor.lifespan()

    async def work(self, job: Job) -> Any:
        with job.cell.job_scope as job.scope:
            return await user_code.call(self.actor.receive, job.message)

    def abort_error(self, job: Job) -> AbortError:
        return AbortError(reason=job.reason, usage=job.usage)


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise invalid(f"A name must be printable text, not {shown(name)}.")


def prepare(actor: Actor[Any, Any], root: Root) -> None:
    """Raise now, from `spawn`, if this actor could never work under `root`."""
    actor._prepare(root)


def new_cell(
    actor: Actor[Any, Any],
    root: Root,
    *,
    parent: Parent | None = None,
    owner: Caller | None = None,
    capacity: int = DEFAULT_CAPACITY,
) -> Cell:
    """Give a prepared actor its mailbox. The cell has yet to be started."""
    if actor._cell is not None and not actor._cell.gone:
        raise invalid(f"{actor!r} is already running. Make another one to spawn it twice.")
    actor._cell = cell = Cell(actor.name, actor._new_behaviour(), root, parent, owner, capacity)
    return cell


def cell_of(actor: Actor[Any, Any]) -> Cell | None:
    """The cell that it last had, if it was ever spawned."""
    return actor._cell


def send_job(actor: Actor[Any, Any], message: Any, caller: Caller | None = None) -> Job:
    cell = _open_cell(actor)
    if len(cell.mailbox) >= cell.capacity:
        raise MailboxFullError(
            f"The mailbox of {actor.name!r} is full ({cell.capacity} messages). "
            "Use ask(), which waits for room, or spawn it with a larger capacity."
        )
    return cell.post(message, caller)


@enable_ki_protection
async def ask_job(actor: Actor[Any, Any], message: Any) -> Any:
    if not in_trio():
        return await _ask_from_asyncio(actor, message)
    await checkpoint_if_cancelled()
    # To wait for room is to queue behind those who have it, so capacity needs no check.
    caller = current_caller()
    job = _open_cell(actor).post(message, caller)
    wait = OwnersWait(job)
    try:
        with wait:
            await wait.settled()
    except DeadlockError:
        job.abort("its wait would have deadlocked")
        raise
    if wait.raise_cancel is not None:
        wait.raise_cancel()
    if caller and job.error is not None and not isinstance(job.error, RetinueError):
        caller.crash = job.error, actor.name.partition("#")[0]
    return job.outcome()


async def _ask_from_asyncio(actor: Actor[Any, Any], message: Any) -> Any:
    if (guest := HERE.guest) is None or not guest.takes_waits():
        return await from_asyncio(partial(ask_job, actor, message))
    job = _open_cell(actor).post(message, None)
    await guest.wait(job.finished, partial(job.abort, CALLER_CANCELLED))
    return job.outcome()


def _open_cell(actor: Actor[Any, Any]) -> Cell:
    cell = actor._cell
    if cell is None:
        raise NotRunningError(f"{actor!r} is not running. Pass it to a supervisor's spawn().")
    cell.root.check_thread()
    if cell.closed is not None:
        raise NotRunningError(f"{actor!r} is no longer running: {cell.closed}.")
    return cell
