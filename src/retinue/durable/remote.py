"""A sender's view of a stored send. It stands behind a `Handle` as a local job does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from trio.lowlevel import checkpoint, enable_ki_protection

from retinue.actors.caller import current_cell
from retinue.actors.cell import Cell
from retinue.actors.job import JobState
from retinue.actors.signal import Signal
from retinue.agents.output import Output
from retinue.agents.results import Err, Ok
from retinue.durable.controls import abort_outcome
from retinue.durable.formats import Outcome, Raised
from retinue.durable.names import readable
from retinue.durable.packing import unpack
from retinue.durable.writer import DELTAS
from retinue.errors import AgentAbortError, RetinueError, text_of
from retinue.messages.events import Event, StepCompleted
from retinue.messages.failures import ParseFailure
from retinue.messages.text import to_json
from retinue.messages.usage import NO_USAGE
from retinue.stores.ops import Abort

if TYPE_CHECKING:
    from retinue.durable.asker import Asker
    from retinue.durable.tracker import Tracker


class RemoteJob:
    def __init__(self, tracker: Tracker, id: str, agent: str, output: Output | None) -> None:
        self.id = id
        self.agent = agent
        self.state: JobState = "queued"
        self.usage = NO_USAGE
        self.events: list[Event] = []
        self.position = 0  # how many of the events are stored ones
        self.is_accepted = self.settled = False
        self.is_repeat = False  # its post has made a failed send run again
        self.is_first = False  # its post made the send
        self.is_keyed = False  # if so, its id may turn out to be another send's
        self.may_be_old = False  # its id is from a key, or from a call that may be a resumed one
        self.asker: Asker | None = None
        self.offered_to: str | None = None  # the turn that was given this send's control
        self.twins: WeakSet[RemoteJob] = WeakSet()  # all the views of this send in this process
        self.output = output
        self.changed = Signal()
        self.finished = Signal()
        self._tracker = tracker
        self._has_looked = self._had_ended = False
        self._abort: Abort | None = None
        self._value: Any = None
        self._is_typed = False
        self._error: RetinueError | None = None

    def needs(self) -> tuple[Cell, ...]:
        cell = None if self.settled or self._had_ended else self._tracker.cell_of(self.agent)
        return () if cell is None else (cell,)

    @property
    def must_look_back(self) -> bool:
        """Whether an actor is about to wait for what may be an earlier send."""
        return self.may_be_old and not self._has_looked and current_cell() is not None

    async def look_back(self) -> None:
        """A send that has already ended needs nobody, so a wait for it closes no cycle (G6)."""
        self._had_ended = await self._tracker.has_ended(self.id)
        self._has_looked = True

    async def accepted(self) -> None:
        await checkpoint()
        while not (self.is_accepted or self.settled):
            await self.changed.wait()
        if not self.is_accepted:
            self.outcome()

    def accept(self) -> None:
        self.is_accepted = True
        self.changed.notify()
        if self.is_keyed and self._abort is not None:
            self._tracker.insist(self._abort)

    async def wait(self, signal: Signal) -> None:
        """It may return early, so check the condition and wait in a loop."""
        if not self.must_look_back:
            await self._tracker.waits.wait(self, signal)
            return
        try:
            await self.look_back()
        except RetinueError:  # an outage does not end a wait
            self._has_looked = True

    async def wait_until_settled(self) -> None:
        while not self.settled:
            await self.wait(self.finished)

    @enable_ki_protection
    def abort(self, reason: object) -> bool:
        if self.settled or self._abort is not None:
            return False
        self._tracker.root.check_thread()
        self._abort = Abort(self.agent, self.id, abort_outcome(reason))
        if self.is_accepted or not self.is_keyed:
            self._tracker.insist(self._abort)
        return True

    def take(self, position: int, events: list[Event]) -> None:
        """Add events that follow `position` stored ones. Some may be here already."""
        for event in events:
            is_new, is_stored = position == self.position, not isinstance(event, DELTAS)
            position += is_stored
            if is_new:
                self.position = position
                self.events.append(event)
                if isinstance(event, StepCompleted):
                    self.usage += event.usage
                if self.asker is not None:
                    self.asker.relay(self.id, position if is_stored else None, event)
        self.changed.notify()

    def finish(self, state: JobState, outcome: Outcome) -> None:
        self.usage = outcome.usage
        if self.asker is not None:
            self.asker.charge(self.id, state, outcome)
        if isinstance(outcome.result, Raised):
            self.fail(unpack(outcome.result.chain), state)
        else:
            self._value = outcome.result
            self._settle(state)

    def fail(self, error: RetinueError, state: JobState | None = None) -> None:
        self._error = error
        if self.asker is not None:
            self.asker.note_failure(readable(self.agent), error)
        self._settle(state or ("aborted" if isinstance(error, AgentAbortError) else "failed"))

    def _settle(self, state: JobState) -> None:
        self.state, self.settled, self.asker = state, True, None
        self.finished.notify()
        self.changed.notify()
        self._tracker.forget(self)

    def outcome(self) -> Any:
        if self._error is not None:
            raise self._error.with_traceback(None)
        # A user's validators run here, in the task that asks, where they can harm no other.
        if not self._is_typed and self.output is not None and isinstance(self._value, Ok):
            self._value, self._is_typed = _typed(self._value, self.output), True
        return self._value


def _typed(result: Ok[Any], output: Output) -> Ok[Any] | Err:
    """What is stored is JSON, and the worker may have had no more than the schema to check it."""
    try:
        response = output.of(result.response)
    except (ValueError, RetinueError) as error:
        message = "The stored answer is not of the type asked for; `cause` says why."
        failure = ParseFailure(message, text_of(error), to_json(result.response))
        return Err(failure, result.usage, result.turn)
    return Ok(response, result.stopped, result.usage, result.turn)
