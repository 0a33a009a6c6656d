"""`retinue worker`: hosting a team for other processes until a signal comes.

`retinue serve` is a worker with a server in front, so it uses the options and the hosting here.
"""

import signal
import time
from collections.abc import Callable
from datetime import datetime

import attrs
import click
import trio

from retinue import (
    Action,
    ActionRetried,
    ActionStarted,
    ActorCrashed,
    ApprovalDecided,
    ApprovalRequested,
    Event,
    RequestRetried,
    SignalSkipped,
    ToolWaiting,
    TurnEnded,
    TurnStarted,
)
from retinue.agents.hooks import ApproveHook
from retinue.checks import invalid
from retinue.cli.exits import Command, Exit
from retinue.cli.loop import run_on_loop
from retinue.cli.person import Person
from retinue.cli.target import DEFAULT_CONCURRENCY, TEAM_HELP, Target, load_target, team_options
from retinue.cli.terminal import as_text, excerpt, moment, say, spent, warnings_to
from retinue.supervisor import Supervisor

concurrency_option = click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(min=1),
    default=DEFAULT_CONCURRENCY,
    show_default=True,
    help="Turns at work at once, for each agent.",
)
drain_option = click.option(
    "--drain",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=20,
    show_default=True,
    help="Time for running calls to finish, once told to stop.",
)


@click.command(cls=Command, epilog=TEAM_HELP)
@team_options
@click.option("--defer", is_flag=True, help="Leave approvals to the sender, through the store.")
@concurrency_option
@drain_option
def worker(
    team: str,
    model: str | None,
    store: str | None,
    yes: bool,
    defer: bool,
    concurrency: int,
    drain: float,
) -> Exit:
    """Run a team for the other processes that share a store.

    SIGTERM or Ctrl-C hands its turns to the next worker.
    """
    if store is None:
        raise invalid("A worker gets its work from a store. Add --store sqlite:///agents.db")
    if yes and defer:
        raise invalid("--yes allows every call, and --defer asks the sender. Give only one.")
    approve: ApproveHook = "defer" if defer else Person(yes).approve
    return run_on_loop(Worker(load_target(team, model), store, approve, concurrency, drain).run)


@attrs.frozen
class Worker:
    target: Target
    store: str | None
    approve: ApproveHook
    concurrency: int
    drain: float

    async def run(
        self,
        on_start: Callable[[Supervisor], None] = lambda _: None,
        on_signal: Callable[[], None] = lambda: None,
    ) -> Exit:
        """Host the team. A signal starts an orderly shutdown, and a second one cuts it short."""

        async def cancel_at_next_signal() -> None:
            await anext(signals)
            nursery.cancel_scope.cancel()

        team = self.target.team
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, warnings_to(_log):
            async with trio.open_nursery() as nursery:
                async with Supervisor(
                    store=self.store, drain_timeout=self.drain, on_event=_log_event
                ) as supervisor:
                    team.host(supervisor, approve=self.approve, max_running=self.concurrency)
                    _log(f"Hosting {', '.join(team.names)}. Ctrl-C stops.")
                    on_start(supervisor)
                    first = await anext(signals)
                    on_signal()
                    _log(
                        f"Stopping. Running calls have {self.drain:g} s, or until a second Ctrl-C."
                    )
                    nursery.start_soon(cancel_at_next_signal)
                nursery.cancel_scope.cancel()
        _log("Stopped.")
        return Exit.INTERRUPTED if first == signal.SIGINT else Exit.DONE


def _log_event(event: Event) -> None:
    """Log no prompt, argument or answer, since a worker's log is kept and widely read."""
    match event:
        case TurnStarted(path=[_]):
            text = "started a turn"
        case TurnEnded(path=[_], status="failed", usage=usage, turn_id=handle):
            text = f"failed: {spent(usage)}. Its handle is {handle}"
        case TurnEnded(path=[_], status=status, usage=usage):
            text = f"{status}: {spent(usage)}"
        case ApprovalRequested(request=request):
            text = f"waits for approval {request.id} to call {request.tool}"
        case ApprovalDecided(request=request):
            text = f"approval {request.id} {_outcome(event)}"
        case ToolWaiting(call=call):
            text = f"waits for result {call.call_id} of {call.tool}"
        case ActionStarted(action=Action(signal=str(name))):
            text = f"waits for signal {excerpt(name)}"
        case ActionRetried(action=Action(name=name, until=datetime() as until)):
            text = f"retries action {excerpt(name)} at {moment(until)}"
        case SignalSkipped(signal=name):
            text = f"skipped signal {excerpt(name)}, whose value is of the wrong type"
        case RequestRetried(failure=failure, delay=delay):
            text = f"retries in {delay:.1f} s: {excerpt(failure.message)}"
        case ActorCrashed(error=error):
            text = excerpt(f"crashed: {error['name']}: {error['message']}")
        case _:
            return
    _log(f"{' > '.join(event.path)} {text}")


def _outcome(event: ApprovalDecided) -> str:
    if event.at == event.request.deadline:
        return "timed out"
    verb = (
        "denied"
        if not event.allowed
        else "allowed"
        if event.arguments is None
        else "edited and allowed"
    )
    return f"was {verb}" if event.by is None else f"was {verb} by {excerpt(event.by)}"


def _log(line: str) -> None:
    say(f"{click.style(time.strftime('%Y-%m-%d %H:%M:%S'), dim=True)} {as_text(line)}", err=True)
