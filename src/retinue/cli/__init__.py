"""The `retinue` command."""

import click

from retinue.cli.demo import demo
from retinue.cli.exits import debug_option

__all__ = ["main"]


@click.group(commands=[demo], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="retinue", message="retinue %(version)s")
@debug_option
def main() -> None:
    """Run LLM agents as supervised tasks.

    Exit status: 0 done, 1 failed, 2 bad usage or input, 3 stopped early, 130 interrupted.
    """
