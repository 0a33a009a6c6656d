"""The wait of an `ask`, whose caller owns the job (G2)."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from trio.lowlevel import Abort, wait_task_rescheduled

from retinue.actors.job import Job
from retinue.actors.waits import Wait


class OwnersWait(Wait):
    """A cancel aborts the job at once, but is held back from the caller until that has settled."""

    __slots__ = ("raise_cancel",)

    _awaited: Job

    def __init__(self, job: Job) -> None:
        Wait.__init__(self, job, job.finished)
        self.raise_cancel: Callable[[], NoReturn] | None = None

    def settled(self) -> Awaitable[object]:
        self._signal[self.task] = None
        return wait_task_rescheduled(self._cancelled)

    def _cancelled(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        self.raise_cancel = raise_cancel
        self._awaited.abort("the caller was cancelled")
        return Abort.FAILED
