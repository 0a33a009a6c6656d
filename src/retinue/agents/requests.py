"""The calls that wait for something from outside: a person's decision, or a result.

Whatever comes first ends a wait: its answer, its deadline, or a cancel. For a hosted turn the store
says which was first, and its worker passes that on. For any other turn it is settled here.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import attrs
import trio
from trio.lowlevel import Task, checkpoint_if_cancelled, current_task

from retinue.actors.mailbox import Job
from retinue.actors.supervision import Tree, stalled_jobs
from retinue.actors.tasks import Signal
from retinue.agents.answers import (
    Answer,
    Entry,
    Expected,
    Expired,
    Question,
    id_of,
    shown_of,
    timeout_of,
)
from retinue.agents.turn import ActiveTurn
from retinue.checks import CENTURY
from retinue.messages.events import ApprovalRequested, ToolWaiting


def watch_for_abort(job: Job) -> Callable[[], bool]:
    """A test of whether this job or one above was since cancelled, which may not show yet."""
    scopes = [link.scope for link in job.lineage() if link.scope and not link.scope.cancel_called]
    return lambda: any(scope.cancel_called for scope in scopes)


@attrs.define
class _Waiting:
    question: Question
    turn: ActiveTurn
    withdrawn: Callable[[], bool]
    signal: Signal = attrs.Factory(Signal)  # It empties once answered or cancelled.

    @property
    def is_open_here(self) -> bool:
        """A stored request is listed and answered in the store."""
        return bool(self.signal) and not (self.turn.journal.is_stored or self.withdrawn())


class Requests:
    """A supervisor's service."""

    def __init__(self) -> None:
        self.can_be_answered = True
        self.running: dict[str, ActiveTurn] = {}
        """The calls whose tools are running, and whose results could come early."""
        self._waiting: dict[str, _Waiting] = {}
        self._tasks: dict[Task, Signal] = {}
        self._arrived = Signal()
        self._last = datetime.min.replace(tzinfo=UTC)

    def times(self, timeout: float | None) -> tuple[datetime, datetime | None]:
        """A new request's `since` and `deadline`. No two have the same `since`."""
        self._last = since = max(datetime.now(UTC), self._last + timedelta.resolution)
        is_timed = timeout is not None and timeout < CENTURY
        return since, since + timedelta(seconds=timeout or 0) if is_timed else None

    async def wait(self, turn: ActiveTurn, question: Question) -> Answer:
        journal, job, id = turn.journal, turn.job, id_of(shown := shown_of(question))
        waiting = _Waiting(question, turn, watch_for_abort(job))
        try:
            if id not in turn.answers:
                if journal.is_stored:
                    await checkpoint_if_cancelled()
                    await journal.store_request(question)
                self._waiting[id] = waiting
            if journal.is_news(f"{id}#asked"):
                if isinstance(question, Expected):
                    job.emit(ToolWaiting(job.path, job.call_id, question.call))
                else:
                    job.emit(ApprovalRequested(job.path, job.call_id, question))
            if id not in turn.answers:
                timeout = None if journal.is_stored else timeout_of(shown)
                with (
                    trio.move_on_after(math.inf if timeout is None else timeout),
                    self.resting(turn, waiting.signal),
                ):
                    await waiting.signal.wait()
            return turn.answers.setdefault(id, Expired())
        finally:
            self._waiting.pop(id, None)
            journal.withdraw(id)

    @contextmanager
    def resting(self, turn: ActiveTurn, until: Signal) -> Iterator[None]:
        """Marks a wait of the current task for something that may never come."""
        self._tasks[task := current_task()] = until
        self._arrived.notify()
        try:
            with turn.journal.resting(turn.job, until):
                yield
        finally:
            del self._tasks[task]

    def listed(self) -> list[Entry]:
        return [shown_of(each.question) for each in self._waiting.values() if each.is_open_here]

    def question(self, id: str) -> Question | None:
        """What is asked under this id, if it can be answered here."""
        waiting = self._waiting.get(id)
        return waiting.question if waiting and waiting.is_open_here else None

    def answer(self, id: str, answer: Answer) -> bool:
        """Give the answer to a `question`, or keep it for a tool that is still running."""
        turn = self._waiting[id].turn if self.question(id) else self.running.get(id)
        if turn is None or turn.journal.is_stored or turn.job.aborted or id in turn.answers:
            return False
        if (started := turn.progress.running.get(id)) and started.is_delegated:
            return False
        turn.answers[id] = answer
        self.wake(id)
        return True

    def wake(self, id: str) -> None:
        """The answer with this id is among its turn's."""
        if waiting := self._waiting.get(id):
            waiting.signal.notify()

    def __contains__(self, task: object) -> bool:
        """Whether the task waits for an answer."""
        return task in self._tasks and task in self._tasks[task]

    async def abort_stalled(self, root: Tree) -> None:
        """While the supervisor drains, end the work that only waits for an answer."""
        pause = 0.0
        while True:
            while not self._tasks:
                await self._arrived.wait()
            await trio.sleep(pause)
            jobs = stalled_jobs(root.needs(), self)
            for job in jobs:
                job.abort("the supervisor shut down while a call waited for an approval or result")
            pause = 0.0 if jobs else min(1.0, 2 * pause + 0.001)
