"""One conversation with a team's main agent, for `run` and `chat`."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio
from msgspec.structs import replace

from retinue import (
    AbortError,
    ApprovalRequest,
    ApprovalRequested,
    Err,
    Event,
    Handle,
    Ok,
    RefusalFailure,
    Result,
    RetinueError,
    Supervisor,
)
from retinue.checks import invalid
from retinue.cli.approver import Deferred, TerminalApprover
from retinue.cli.display import View
from retinue.cli.exits import Exit, report
from retinue.cli.foreground import PATIENCE
from retinue.cli.target import Target
from retinue.cli.terminal import as_prose, as_text, excerpt, note, say, warnings_to
from retinue.durable import names
from retinue.messages.approvals import Decision
from retinue.messages.failures import Failure, ModelFailure, ParseFailure
from retinue.messages.turn import StopReason

_DRAIN_SECONDS = 20.0  # for turns of other conversations, taken from a shared store


def conversation_id(given: str | None, store: str | None) -> str:
    if given is not None and store is None:
        raise invalid("--id needs a store to keep the conversation. Add --store sqlite:///chats.db")
    return secrets.token_hex(4) if given is None else given


class Conversation:
    """Its approvals are deferred and decided here, so any process may be running its turns."""

    def __init__(self, supervisor: Supervisor, kind: str, id: str, yes: bool) -> None:
        self.address = supervisor.address(kind, id)
        self._suffix = names.readable(names.agent_name("", id))  # which its peers have too
        self._announced: set[str] = set()
        self._approver = TerminalApprover(yes)
        self._interrupted = trio.Event()
        self._deferred = Deferred(supervisor, self._is_ours, self._ask)

    def say_how_to_continue(self) -> None:
        note(f"To continue this conversation later, add --id {as_text(self.address.id)}")

    def interrupt(self) -> None:
        """Clear the agent, if it is taking a turn."""
        self._interrupted.set()

    @property
    def was_interrupted(self) -> bool:
        """Whether the last turn was."""
        return self._interrupted.is_set()

    async def take_turn(self, input: object, view: View) -> Handle[Result[Any]]:
        """Send, and show the turn until its handle has settled."""
        self._interrupted, self._announced = trio.Event(), set()
        self._approver.pause = view.paused
        handle = self.address.send(input)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(view.animate)
                nursery.start_soon(self._attend, view)
                async for event in handle.events():
                    view.show(event if view.is_exact else replace(event, path=_short(event)))
                    if isinstance(event, ApprovalRequested):
                        self._announced.add(event.request.id)
                        self._deferred.nudge()
                nursery.cancel_scope.cancel()
        finally:
            view.close()
        return handle

    async def _attend(self, view: View) -> None:
        """Answer approvals until Ctrl-C, and then clear the agent."""

        def warn(text: str) -> None:
            with view.paused():
                note(as_text(text))

        with warnings_to(warn):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._deferred.answer_all)
                await self._interrupted.wait()
                nursery.cancel_scope.cancel()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.address.clear, "interrupted")
            await trio.sleep(PATIENCE)
            with view.paused():
                note("Waiting for the work to stop. Ctrl-C again quits at once.")

    def _is_ours(self, request: ApprovalRequest) -> bool:
        return request.id in self._announced or request.path[0].endswith(self._suffix)

    async def _ask(self, request: ApprovalRequest) -> Decision:
        return await self._approver(replace(request, path=_short(request)))


def _short(item: Event | ApprovalRequest) -> tuple[str, ...]:
    """A path without the conversation's id, which every hosted agent in it shares."""
    return tuple(name.partition("/")[0] for name in item.path)


@asynccontextmanager
async def converse(
    target: Target, store: str | None, id: str, yes: bool
) -> AsyncIterator[Conversation]:
    async with target.hosted(store=store, drain_timeout=_DRAIN_SECONDS) as supervisor:
        yield Conversation(supervisor, target.team.main, id, yes)


# FOLD: What a person is told about how a turn ended.

_STOPS = {
    "max-steps": "it took as many steps as `limits: max_steps` allows",
    "token-limit": "its history reached `limits: max_context_tokens`",
    "max-output": "the answer was cut off. `options: max_output_tokens` allows a longer one",
    "budget": "its `budget` ran out",
    "stop": "it was told to stop",
}


def stop_of(outcome: Result[Any] | Exception) -> StopReason | None:
    """Why a turn stopped early, whether or not it owed an output."""
    match outcome:
        case Ok(stopped=stop) | Err(error=ParseFailure(stopped=stop)):
            return stop
    return None


def explain(result: Result[Any]) -> Exit:
    """Say on stderr why a turn failed or stopped early, if it did, and return its status."""
    if stop := stop_of(result):
        say(f"Stopped early ({stop}): {_STOPS[stop]}.", err=True)
        return Exit.STOPPED_EARLY
    if not isinstance(result, Ok):
        say(f"Error: {as_prose(result.error.message)}{_advice(result.error)}", err=True)
        return Exit.FAILED
    return Exit.DONE


def explain_error(error: RetinueError, was_interrupted: bool) -> Exit:
    """The same, for a turn that raised."""
    if was_interrupted and isinstance(error, AbortError):
        say("Interrupted.", err=True)
        return Exit.INTERRUPTED
    return report(error)


def _advice(failure: Failure) -> str:
    match failure:
        case ModelFailure(type="authentication"):
            return "\nCheck the API key, in its environment variable or the team file's api_key."
        case ModelFailure(status=404):
            return "\nCheck the model's name, in the team file or after --model."
        case ParseFailure(cause=cause, text=text):
            return f"\nCause: {excerpt(cause)}\nIt wrote: {excerpt(text)}"
        case RefusalFailure(text=str(text)):
            return f"\nIt wrote: {excerpt(text)}"
    return ""
