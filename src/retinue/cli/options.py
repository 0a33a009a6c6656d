"""The arguments that the commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from retinue.cli.exits import debug_option

F = TypeVar("F", bound=Callable[..., Any])

TEAM_HELP = (
    "TEAM is a YAML, TOML or JSON file, or module:attribute for a Team or a function that makes "
    "an agent."
)

_SHARED = [
    click.argument("team"),
    click.option("--model", metavar="NAME", help="A model for every agent, such as ollama:qwen3."),
    click.option(
        "--store", metavar="URL", help="Keep conversations in sqlite:///FILE or redis://HOST."
    ),
    click.option("--yes", "-y", is_flag=True, help="Allow every call that needs approval."),
    debug_option,
]

id_option = click.option(
    "--id", metavar="NAME", help="Start or continue this conversation. Needs --store."
)


def team_options(command: F) -> F:
    """Give a command the parameters `team`, `model`, `store` and `yes`, and `--debug`."""
    for option in reversed(_SHARED):
        command = option(command)
    return command
