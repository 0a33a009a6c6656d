"""`retinue store`: commands on a whole store. No message here shows a URL, or its password."""

import sys

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from retinue.checks import invalid
from retinue.cli.exits import Command, Exit, debug_option
from retinue.cli.foreground import Foreground
from retinue.cli.terminal import is_live, say
from retinue.durable.copying import Stage, copy_store


class _Group(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if "://" in args[0]:
            ctx.fail("The command is missing. Use: retinue store copy FROM TO")
        return super().resolve_command(ctx, args)


@click.group(cls=_Group)
def store() -> None:
    """Work on a whole store."""


@store.command(cls=Command, context_settings={"allow_extra_args": True})
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@debug_option
def copy(source: str, target: str) -> Exit:
    """Copy a stopped store to another, of any kind, and check the copy.

    FROM and TO are URLs, such as sqlite:///agents.db, postgresql://HOST/DB or redis://HOST.
    """
    if click.get_current_context().args:
        raise invalid("It takes two URLs, FROM and TO. Put each in quotes.")

    async def work() -> Exit:
        with Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=not is_live(sys.stderr),
        ) as bar:
            task = bar.add_task("Opening", total=None)

            def report(stage: Stage, done: int, total: int) -> None:
                if bar.tasks[0].description != stage.capitalize():
                    bar.reset(task, description=stage.capitalize())
                bar.update(task, completed=min(done, total), total=total)

            count, were_there = await copy_store(source, target, report)
        earlier = f", of which {were_there:,} were there already" if were_there else ""
        say(f"Copied and checked {count:,} conversation{'s' * (count != 1)}{earlier}.")
        return Exit.DONE

    return Foreground().run(work)
