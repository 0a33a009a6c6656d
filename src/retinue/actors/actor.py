"""The class that users subclass."""

import inspect
import itertools
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Generic, TypeVar

from trio.lowlevel import checkpoint_if_cancelled, disable_ki_protection, enable_ki_protection

from retinue.actors.caller import Caller, current_caller
from retinue.actors.cell import Cell
from retinue.actors.handle import Handle
from retinue.actors.job import Job
from retinue.actors.node import check_name
from retinue.actors.owning import OwnersWait
from retinue.actors.root import Root
from retinue.checks import invalid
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

    # Class defaults, so that a subclass need not call this constructor.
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
        return Handle(self._send(message))

    async def ask(self, message: M) -> R:
        """Send and wait. Cancelling the caller aborts the work, and waits until it has unwound."""
        reply: R = await self._ask(message)
        return reply

    def clear(self, reason: object = None, *, keep_running: bool = False) -> int:
        """Abort every unsettled handle, and return how many. The actor carries on.

        `keep_running` spares the handle that is running.
        """
        self._check_thread()
        return 0 if self._cell is None else self._cell.clear(reason, keep_running=keep_running)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def _send(self, message: Any, caller: Caller | None = None) -> Job:
        self._check_thread()
        cell = self._open_cell()
        if len(cell.mailbox) >= cell.capacity:
            raise MailboxFullError(
                f"The mailbox of {self.name!r} is full ({cell.capacity} messages). "
                "Use ask(), which waits for room, or spawn it with a larger capacity."
            )
        return cell.post(message, caller)

    @enable_ki_protection
    async def _ask(self, message: Any) -> Any:
        self._check_thread()
        await checkpoint_if_cancelled()
        # To wait for room is to queue behind those who have it, so capacity needs no check.
        caller = current_caller()
        job = self._open_cell().post(message, caller)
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
            caller.crash = job.error, self.name.partition("#")[0]
        return job.outcome()

    def _check_thread(self) -> None:
        if self._cell is not None:
            self._cell.root.check_thread()

    def _open_cell(self) -> Cell:
        cell = self._cell
        if cell is None:
            raise NotRunningError(f"{self!r} is not running. Pass it to a supervisor's spawn().")
        if cell.closed is not None:
            raise NotRunningError(f"{self!r} is no longer running: {cell.closed}.")
        return cell

    # The actor loop calls these four. Agents override them.

    def _rests(self) -> bool:
        """Whether it can do without a task while its mailbox is empty."""
        return False

    def _prepare(self, root: Root) -> None:
        """Raise now, from `spawn`, if this actor could never work under `root`."""
        if not self.name:
            Actor.__init__(self)
        if inspect.isasyncgenfunction(self.lifespan):
            raise invalid(f"Decorate {type(self).__name__}.lifespan with @asynccontextmanager.")
        if not inspect.iscoroutinefunction(inspect.unwrap(self.receive)):
            raise invalid(f"Define {type(self).__name__}.receive with `async def`.")

    @disable_ki_protection
    async def _work(self, job: Job) -> Any:
        with job.cell.scope as job.scope:
            return await self.receive(job.message)

    def _abort_error(self, job: Job) -> AbortError:
        return AbortError(reason=job.reason, usage=job.usage)
