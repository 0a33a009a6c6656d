"""`retinue worker`: hosting a team for other processes."""

import signal
import time
from collections.abc import AsyncIterator

import click
import trio

from retinue import ActorCrashed, ApprovalRequested, Event, RequestRetried, TurnEnded, TurnStarted
from retinue.checks import invalid
from retinue.cli.approver import TerminalApprover
from retinue.cli.exits import Exit, call_and_exit
from retinue.cli.figures import spent
from retinue.cli.options import TEAM_HELP, team_options
from retinue.cli.target import Target, load_target
from retinue.cli.terminal import as_text, excerpt, say


@click.command(epilog=TEAM_HELP)
@team_options
@click.option("--defer", is_flag=True, help="Leave approvals to the sender, through the store.")
@click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(min=1),
    default=1000,
    show_default=True,
    help="Turns at work at once, for each agent.",
)
@click.option(
    "--drain",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=20,
    show_default=True,
    help="Time for running calls to finish, once told to stop.",
)
def worker(
    team: str,
    model: str | None,
    store: str | None,
    yes: bool,
    defer: bool,
    concurrency: int,
    drain: float,
) -> None:
    """Run a team for the other processes that share a store.

    SIGTERM or Ctrl-C hands its turns to the next worker.
    """

    def work() -> Exit:
        if store is None:
            raise invalid("A worker gets its work from a store. Add --store sqlite:///agents.db")
        if yes and defer:
            raise invalid("--yes allows every call, and --defer asks the sender. Give only one.")
        return trio.run(serve, load_target(team, model))

    async def serve(target: Target) -> Exit:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                async with target.hosted(
                    approve="defer" if defer else TerminalApprover(yes),
                    max_running=concurrency,
                    store=store,
                    drain_timeout=drain,
                    on_event=_log_event,
                ):
                    _log(f"Hosting {', '.join(target.team.names)}. Ctrl-C stops.")
                    first = await anext(signals)
                    _log(f"Stopping. Running calls have {drain:g} s, or until a second Ctrl-C.")
                    nursery.start_soon(_cancel_at_next, signals, nursery.cancel_scope)
                nursery.cancel_scope.cancel()
        _log("Stopped.")
        return Exit.INTERRUPTED if first == signal.SIGINT else Exit.DONE

    call_and_exit(work)


async def _cancel_at_next(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
    await anext(signals)
    scope.cancel()


def _log_event(event: Event) -> None:
    """Never a prompt, an argument or an answer: a worker's log is kept, and widely read."""
    match event:
        case TurnStarted(path=[_]):
            told = "started a turn"
        case TurnEnded(path=[_], status=status, usage=usage):
            told = f"{status}: {spent(usage)}"
        case ApprovalRequested(request=request):
            told = f"waits for approval {request.id} to call {request.tool}"
        case RequestRetried(failure=failure, delay=delay):
            told = f"retries in {delay:.1f} s: {excerpt(failure.message)}"
        case ActorCrashed(error=error):
            told = excerpt(f"crashed: {error['name']}: {error['message']}")
        case _:
            return
    _log(f"{' > '.join(event.path)} {told}")


def _log(line: str) -> None:
    say(f"{click.style(time.strftime('%Y-%m-%d %H:%M:%S'), dim=True)} {as_text(line)}", err=True)
