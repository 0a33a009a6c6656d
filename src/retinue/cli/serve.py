"""`retinue serve`: hosting a team behind HTTP."""

import logging
import os
import secrets
from typing import Any

import click
import trio

from retinue.actors.loops import either_loop
from retinue.agents.hooks import ApproveHook
from retinue.checks import invalid
from retinue.cli.exits import Command, Exit, report_error
from retinue.cli.loop import run_on_loop
from retinue.cli.person import Person
from retinue.cli.target import TEAM_HELP, load_target, team_options
from retinue.cli.terminal import say
from retinue.cli.worker import Worker, concurrency_option, drain_option
from retinue.supervisor import Supervisor

# After the shutdown, clients have this long to read the last events that it gave them.
_LAST_WRITES_SECONDS = 2.0


@click.command(cls=Command, epilog=TEAM_HELP)
@team_options
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 picks a free one.",
)
@click.option(
    "--origin",
    "origins",
    metavar="URL",
    multiple=True,
    help="A site whose pages may call /mcp. It can be repeated.",
)
@concurrency_option
@drain_option
def serve(
    team: str,
    model: str | None,
    store: str | None,
    yes: bool,
    host: str,
    port: int,
    origins: tuple[str, ...],
    concurrency: int,
    drain: float,
) -> Exit:
    """Serve a team over HTTP, with a live console.

    Clients send the token in RETINUE_TOKEN. If that is not set, one is made and printed in a link.
    """
    # A tool's command must not inherit the token, with which it could approve its own calls.
    given = os.environ.pop("RETINUE_TOKEN", None)
    token = secrets.token_urlsafe() if given is None else given.strip()

    # These are imported here, so that a missing extra is reported like any other error.
    from retinue.serve import create_app
    from retinue.serve.gate import Origins, Token
    from retinue.serve.server import Server

    # A bad token or origin is refused now, before the team is loaded or a port is opened.
    Token(token, "RETINUE_TOKEN")
    Origins(origins)
    logger, faults = logging.getLogger("retinue.serve"), _FaultLog()
    logger.addHandler(faults)
    click.get_current_context().call_on_close(lambda: logger.removeHandler(faults))
    approve: ApproveHook = Person(yes).approve if yes else "defer"
    worker = Worker(load_target(team, model), store, approve, concurrency, drain)

    async def run() -> Exit:
        server = Server(await _listen(host, port))

        def start(supervisor: Supervisor) -> None:
            app = create_app(supervisor, token=token, origins=origins)

            async def in_trio(scope: Any, receive: Any, send: Any) -> None:
                """The server is trio code, even under --asyncio."""
                await app(scope, either_loop(receive), either_loop(send))

            nursery.start_soon(server.run, in_trio)
            say(f"{server.url}/" if given else f"{server.url}/#token={token}")

        async with trio.open_nursery() as nursery:
            status = await worker.run(on_start=start, on_signal=server.stop)
            nursery.cancel_scope.relative_deadline = _LAST_WRITES_SECONDS
        return status

    return run_on_loop(run)


async def _listen(host: str, port: int) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        raise invalid(
            f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port."
        ) from None


class _FaultLog(logging.Handler):
    """Prints one line for each fault of the server. `--debug` adds the traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            report_error(record.exc_info[1])
