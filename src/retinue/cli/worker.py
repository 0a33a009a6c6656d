"""`retinue worker`: hosting a team for other processes."""

import click
import trio

from retinue.checks import invalid
from retinue.cli.approver import TerminalApprover
from retinue.cli.daemon import concurrency_option, drain_option, host_until_signalled
from retinue.cli.exits import Exit, call_and_exit
from retinue.cli.options import TEAM_HELP, team_options
from retinue.cli.target import load_target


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
