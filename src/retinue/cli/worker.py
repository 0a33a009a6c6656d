"""What `worker` and `serve` share: hosting a team until a signal comes, and the log."""

import signal
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import click
import trio

from retinue import ActorCrashed, ApprovalRequested, Event, RequestRetried, TurnEnded, TurnStarted
from retinue.checks import invalid
from retinue.cli.approver import TerminalApprover
from retinue.cli.exits import Exit, call_and_exit
from retinue.cli.target import DEFAULT_CONCURRENCY, TEAM_HELP, Target, load_target, team_options
from retinue.cli.terminal import as_text, excerpt, say, spent, warnings_to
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


async def host_until_signalled(
    target: Target,
    drain: float,
    *,
    on_start: Callable[[Supervisor], None] = lambda _: None,
    on_signal: Callable[[], None] = lambda: None,
    **options: Any,
) -> Exit:
    """The first signal starts an orderly shutdown, and a second cuts it short."""
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, warnings_to(log):
        async with trio.open_nursery() as nursery:
            async with target.hosted(drain_timeout=drain, on_event=_log_event, **options) as s:
                log(f"Hosting {', '.join(target.team.names)}. Ctrl-C stops.")
                on_start(s)
                first = await anext(signals)
                on_signal()
                log(f"Stopping. Running calls have {drain:g} s, or until a second Ctrl-C.")
                nursery.start_soon(_cancel_at_next, signals, nursery.cancel_scope)
            nursery.cancel_scope.cancel()
    log("Stopped.")
    return Exit.INTERRUPTED if first == signal.SIGINT else Exit.DONE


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
    log(f"{' > '.join(event.path)} {told}")


def log(line: str) -> None:
    say(f"{click.style(time.strftime('%Y-%m-%d %H:%M:%S'), dim=True)} {as_text(line)}", err=True)


# FOLD: `retinue worker`: hosting a team for other processes.


@click.command(epilog=TEAM_HELP)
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
) -> None:
    """Run a team for the other processes that share a store.

    SIGTERM or Ctrl-C hands its turns to the next worker.
    """

    def work() -> Exit:
        if store is None:
            raise invalid("A worker gets its work from a store. Add --store sqlite:///agents.db")
        if yes and defer:
            raise invalid("--yes allows every call, and --defer asks the sender. Give only one.")
        target, approve = load_target(team, model), "defer" if defer else TerminalApprover(yes)
        return trio.run(
            lambda: host_until_signalled(
                target, drain, approve=approve, max_running=concurrency, store=store
            )
        )

    call_and_exit(work)
