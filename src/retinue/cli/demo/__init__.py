"""`retinue demo`: a small team, in three scenes."""

import functools

import click

from retinue.cli.demo.scenes import play
from retinue.cli.exits import debug_option, run_and_exit


@click.command()
@click.option("--model", metavar="NAME", help="A real model, such as ollama:qwen3.")
@debug_option
def demo(model: str | None) -> None:
    """Watch a team fan out, fail and be cleared.

    With no --model, the team runs on a scripted model and needs no key or network.
    """
    run_and_exit(functools.partial(play, model))
