"""`retinue retry`: going on from a turn that failed."""

import click

from retinue import Supervisor
from retinue.cli.exits import Command, Exit
from retinue.cli.operating import operate, say_sent, store_options


@click.command(cls=Command)
@click.argument("handle")
@store_options
def retry(handle: str, store: str, as_json: bool) -> Exit:
    """Have a worker go on from a failed turn, and print the new handle's id.

    No call that has finished runs again.
    """

    async def work(s: Supervisor) -> None:
        say_sent((await s.retry(handle)).id, as_json)

    return operate(store, work)
