"""What the operator's commands share: they work on a store that exists, and host no team."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from retinue.checks import invalid
from retinue.cli.exits import Exit, debug_option
from retinue.cli.foreground import Foreground
from retinue.cli.terminal import as_text, say, say_json
from retinue.stores.store import RETENTION
from retinue.stores.urls import store_for
from retinue.supervisor import Supervisor

F = TypeVar("F", bound=Callable[..., Any])


def store_options(command: F) -> F:
    """Give a command the parameters `store` and `as_json`, and `--debug`."""
    store = click.option("--store", metavar="URL", required=True, help="The store to work on.")
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return store(as_json(debug_option(command)))


def operate(store: str, work: Callable[[Supervisor], Awaitable[None]]) -> Exit:
    """A mistyped URL would make a new store, in which nothing waits and no send is ever run."""

    async def run() -> Exit:
        if not await store_for(store, RETENTION, lambda _: None).exists():
            raise invalid(
                "There is no store at --store. Check its path, database, prefix or schema."
            )
        async with Supervisor(store=store) as supervisor:
            await work(supervisor)
        return Exit.DONE

    return Foreground().run(run)


def say_sent(handle: str, as_json: bool) -> None:
    if as_json:
        say_json({"id": handle})
    else:
        say(as_text(handle))
