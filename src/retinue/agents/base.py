"""What every kind of agent is to its callers: an actor whose messages are turns."""

from collections.abc import Awaitable
from typing import Any, Self, TypeVar, Unpack, overload

import msgspec

from retinue.actors.actor import Actor
from retinue.actors.handle import Handle
from retinue.actors.job import Job
from retinue.agents.fatal import FatalCall, claim
from retinue.agents.limits import Limits
from retinue.agents.results import Err, Ok, Result
from retinue.agents.sends import Send, SendOptions, make_send
from retinue.agents.state import Conversation
from retinue.agents.turn import ActiveTurn
from retinue.checks import check_type
from retinue.errors import AgentAbortError, RetinueError, ToolFatalError
from retinue.messages.failures import Failure
from retinue.messages.parts import Message
from retinue.messages.turn import StopReason, TurnStatus

T = TypeVar("T")


class Answer(msgspec.Struct, frozen=True):
    response: Any
    stopped: StopReason | None = None


class BaseAgent(Actor[Any, Result[Any]]):
    """A subclass says how a turn is driven. Opening and closing one is the same for all."""

    def __init__(
        self, name: str | None, deps: Any, limits: Limits, history: tuple[Message, ...]
    ) -> None:
        super().__init__(name)
        check_type("limits", limits, Limits)
        self._deps = deps
        self._limits = limits
        self._seed = history
        self._conversation = Conversation(history)

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history. It is valid at every moment."""
        return tuple(self._conversation.messages)

    @overload
    def send(
        self, input: object, *, output: None = None, **options: Unpack[SendOptions]
    ) -> Handle[Result[str]]: ...
    @overload
    def send(
        self, input: object, *, output: type[T], **options: Unpack[SendOptions]
    ) -> Handle[Result[T]]: ...
    @overload
    def send(
        self, input: object, *, output: object, **options: Unpack[SendOptions]
    ) -> Handle[Result[Any]]: ...
    def send(
        self, input: object, *, output: object = None, **options: Unpack[SendOptions]
    ) -> Handle[Result[Any]]:
        """Queue a turn for a `str`, an `Instruct`, or a Struct that is shown as JSON.

        `output` is the type or JSON Schema of the response. `context` is JSON data for tools and
        hooks, which the model never sees. `options` are laid over the agent's own.
        """
        return Handle(self._send(make_send(input, output, **options)))

    @overload
    async def ask(
        self, input: object, *, output: None = None, **options: Unpack[SendOptions]
    ) -> Result[str]: ...
    @overload
    async def ask(
        self, input: object, *, output: type[T], **options: Unpack[SendOptions]
    ) -> Result[T]: ...
    @overload
    async def ask(
        self, input: object, *, output: object, **options: Unpack[SendOptions]
    ) -> Result[Any]: ...
    async def ask(
        self, input: object, *, output: object = None, **options: Unpack[SendOptions]
    ) -> Any:
        """`send` and wait. Cancelling the caller aborts the turn, and waits until it unwinds."""
        return await self._ask(make_send(input, output, **options))

    def _drive(self, turn: ActiveTurn) -> Awaitable[Answer | Failure]:
        """Take an open turn to its outcome."""
        raise NotImplementedError

    def _copy(self) -> Self:
        """The agent as it was made: the same settings, and none of its conversation since."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cell=None, _conversation=Conversation(self._seed))
        return twin

    def _running_turn(self) -> ActiveTurn | None:
        job = self._cell and self._cell.running
        return job.work if job and not job.aborted else None

    def _work(self, job: Job) -> Any:
        if not isinstance(job.message, Send):
            return job.message(job)  # a chore, such as a reset, that queues among the turns
        turn = ActiveTurn(self, job, job.message)
        if turn.depth_left < 0:
            raise RetinueError(
                f"Cannot delegate to {self.name!r}: that would pass max_depth.", code="MAX_DEPTH"
            )
        job.work = turn
        return self._take(turn)

    async def _take(self, turn: ActiveTurn) -> Result[Any]:
        job, timeout = turn.job, self._limits.timeout
        assert job.scope is not None
        if timeout is not None:
            job.scope.relative_deadline = timeout
        status: TurnStatus = "failed"
        fatal: tuple[ToolFatalError, str | None] | None = None
        turn.begin()
        try:
            outcome = await self._drive(turn)
            status = "done" if isinstance(outcome, Answer) else "failed"
        except FatalCall as call:
            fatal = call.error, call.tool_name
        except ToolFatalError as error:  # from a system function or a model
            fatal = error, None
        except BaseException as error:
            if not isinstance(error, Exception) and not job.scope.cancel_called:
                job.abort("the agent was interrupted")
            raise
        finally:
            if timeout is not None and job.scope.cancel_called:
                job.abort(f"the turn passed its timeout of {timeout:g} seconds")
            summary = turn.close("aborted" if job.aborted else status)
        if fatal is not None:
            raise claim(*fatal, turn)
        if isinstance(outcome, Answer):
            return Ok(outcome.response, outcome.stopped, job.usage, summary)
        return Err(outcome, job.usage, summary)

    def _abort_error(self, job: Job) -> AgentAbortError:
        turn: ActiveTurn | None = job.work
        if turn is None:
            return AgentAbortError(reason=job.reason, usage=job.usage)
        return AgentAbortError(
            reason=job.reason,
            messages=turn.summary.messages,
            partial=turn.partial,
            usage=job.usage,
            turn=turn.summary,
        )
