"""One conversation with a team's main agent, as `run` and `chat` hold it."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import click
import trio
from msgspec.structs import replace

from retinue import (
    AbortError,
    ApprovalRequest,
    ApprovalRequested,
    Handle,
    Result,
    RetinueError,
    Supervisor,
)
from retinue.checks import invalid
from retinue.cli.approver import DeferredApprovals, TerminalApprover
from retinue.cli.display import Display
from retinue.cli.exits import Exit, report_error
from retinue.cli.foreground import FORCE_QUIT_SECONDS
from retinue.cli.target import DEFAULT_CONCURRENCY, Target
from retinue.cli.terminal import as_text, note, say, warnings_to
from retinue.durable import names

# A shared store may have given this process the turns of other conversations too.
_DRAIN_SECONDS = 20.0

id_option = click.option(
    "--id", metavar="NAME", help="Start or continue this conversation. Needs --store."
)


def conversation_id(given: str | None, store: str | None) -> str:
    if given is not None and store is None:
        raise invalid("--id needs a store to keep the conversation. Add --store sqlite:///chats.db")
    return secrets.token_hex(4) if given is None else given


class Conversation:
    """Takes turns, shows them, and asks the person about their approvals.

    Approvals are always deferred and then decided here, since any process that shares the store
    may be the one that runs a turn.
    """

    def __init__(self, supervisor: Supervisor, kind: str, id: str, yes: bool) -> None:
        self.address = supervisor.address(kind, id)
        # The names of the main agent and of its peers all end in this.
        self._suffix = names.readable(names.agent_name("", id))
        self._requested: set[str] = set()  # the ids of the approvals in this turn's events
        self._interrupted = trio.Event()
        self._approver = TerminalApprover(yes, label=_without_id)
        self._deferred = DeferredApprovals(supervisor, self._approver, self._is_ours)

    async def take_turn(self, input: object, display: Display) -> Handle[Result[Any]]:
        """Send `input`, and show the turn until its handle has settled."""
        self._interrupted, self._requested = trio.Event(), set()
        self._approver.pause = display.paused
        handle = self.address.send(input)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(display.animate)
                nursery.start_soon(self._answer_until_interrupted, display)
                async for event in handle.events():
                    if not display.shows_ids:
                        event = replace(event, path=tuple(map(_without_id, event.path)))
                    display.show(event)
                    if isinstance(event, ApprovalRequested):
                        self._requested.add(event.request.id)
                        self._deferred.poll_now()
                nursery.cancel_scope.cancel()
        finally:
            display.close()
        return handle

    def interrupt(self) -> None:
        """Clear the agent, if it is taking a turn."""
        self._interrupted.set()

    def report(self, error: RetinueError) -> Exit:
        """Say why the last turn raised, and return the exit status."""
        if self._interrupted.is_set() and isinstance(error, AbortError):
            say("Interrupted.", err=True)
            return Exit.INTERRUPTED
        return report_error(error)

    def say_how_to_continue(self) -> None:
        note(f"To continue this conversation later, add --id {as_text(self.address.id)}")

    async def _answer_until_interrupted(self, display: Display) -> None:
        """Answer approvals until Ctrl-C, and then clear the agent."""

        def tell(text: str) -> None:
            with display.paused():
                note(as_text(text))

        with warnings_to(tell):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._deferred.answer_forever)
                await self._interrupted.wait()
                nursery.cancel_scope.cancel()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.address.clear, "interrupted")
            await trio.sleep(FORCE_QUIT_SECONDS)
            tell("Waiting for the work to stop. Ctrl-C again quits at once.")

    def _is_ours(self, request: ApprovalRequest) -> bool:
        return request.id in self._requested or request.path[0].endswith(self._suffix)


@asynccontextmanager
async def open_conversation(
    target: Target, store: str | None, id: str, yes: bool
) -> AsyncIterator[Conversation]:
    async with Supervisor(store=store, drain_timeout=_DRAIN_SECONDS) as supervisor:
        target.team.host(supervisor, approve="defer", max_running=DEFAULT_CONCURRENCY)
        yield Conversation(supervisor, target.team.main, id, yes)


def _without_id(name: str) -> str:
    """An agent's name without the conversation's id, which all its hosted agents share."""
    return name.partition("/")[0]
