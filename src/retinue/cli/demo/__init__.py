"""`retinue demo`: a small team, in three scenes."""

import click
import trio

from retinue.cli.demo.scenes import play
from retinue.cli.exits import call_and_exit, debug_option


@click.command()
@click.option("--model", metavar="NAME", help="A real model, such as ollama:qwen3.")
@debug_option
def demo(model: str | None) -> None:
    """Watch a team fan out, fail and be cleared.

    With no --model, the team runs on a scripted model and needs no key or network.
    """
    call_and_exit(lambda: trio.run(play, model))
