"""`retinue batch`: one turn for each row of a table.

A run has three stages. It reads the whole file (`source`, `header`, `template` and `rows`), takes
what earlier runs left (`results` and `unfinished`), and runs the other rows (`runner`).
"""

import os
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click

from retinue.agents.budgets import Budget
from retinue.cli.batch.results import RowIndex, fingerprinter, open_results
from retinue.cli.batch.rows import Layout, read_rows
from retinue.cli.batch.runner import Progress, Runner
from retinue.cli.batch.template import Template
from retinue.cli.batch.unfinished import Unfinished
from retinue.cli.exits import Command, Exit
from retinue.cli.foreground import Foreground
from retinue.cli.loop import run_on_loop
from retinue.cli.target import TEAM_HELP, load_target, team_options
from retinue.errors import RetinueError

_MAX_CONCURRENCY = 1000
_BETWEEN_LIMITS = re.compile(r"[,\s]+(?=[A-Za-z])")
_READERS: dict[str, Callable[[str], object]] = {
    "usd": lambda amount: float(amount.removeprefix("$")),
    "name": str,
    "period": str.lower,
}


def _parse_budget(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> Budget | None:
    """Each text is an amount of dollars, or limits such as `requests=500,usd=2.50`."""
    limits: dict[str, Any] = {}
    try:
        for text in given:
            for limit in _BETWEEN_LIMITS.split(text.strip()):
                name, amount = limit.split("=", 1) if "=" in limit else ("usd", limit)
                name = name.strip().lower().replace("-", "_") or "usd"
                if name not in attrs.fields_dict(Budget):
                    raise ValueError(name)
                limits[name] = _READERS.get(name, int)(amount)
        return Budget(**limits) if limits else None
    except (ValueError, RetinueError):
        raise click.BadParameter(
            f"cannot read {' '.join(given)!r}. Give dollars, such as 2.50, or limits such as "
            "usd=2.50,requests=500,tokens=2000000,tool_calls=100. To share it through the store, "
            "add name=NAME, and with that period=hour, day or month."
        ) from None


def _parse_header_row(_: click.Context, __: click.Parameter, given: str | None) -> range | None:
    if given is None:
        return None
    found = re.fullmatch(r"\s*(\d{1,9})(?:\s*-\s*(\d{1,9}))?\s*", given)
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise click.BadParameter("give a line, counted from 1, or lines such as 2-3.")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


@click.command(cls=Command, epilog=TEAM_HELP)
@team_options
@click.argument("rows", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--prompt",
    metavar="TEMPLATE",
    required=True,
    help="Each {{column}} in it is filled from the row.",
)
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where the results go, as JSON Lines.",
)
@click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(1, _MAX_CONCURRENCY),
    default=8,
    show_default=True,
    help="Rows at work at once.",
)
@click.option(
    "--budget",
    metavar="LIMITS",
    multiple=True,
    callback=_parse_budget,
    help="For the whole run: dollars, such as 2.50, or usd=, requests=, tokens=, tool_calls=, "
    "name=, period=.",
)
@click.option("--encoding", metavar="NAME", help="That of ROWS, if it is guessed wrongly.")
@click.option(
    "--header-row",
    metavar="LINE",
    callback=_parse_header_row,
    help="The header's line, such as 3, or 3-4 if it has two levels.",
)
@click.option("--short-rows", is_flag=True, help="Take a row that lacks its last cells as whole.")
def batch(
    team: str,
    rows: Path,
    prompt: str,
    out: Path,
    concurrency: int,
    budget: Budget | None,
    encoding: str | None,
    header_row: range | None,
    short_rows: bool,
    model: str | None,
    store: str | None,
    yes: bool,
) -> Exit:
    """Give a team each row of a CSV, TSV or JSON Lines file, as a fresh conversation.

    Results are written as they finish. Run the same command again to do only the rows that have
    no good result yet. A row that has called tools goes on from where it was.
    """
    target, template = load_target(team, model), Template(prompt)
    template.keeps_json = template.is_json and run_on_loop(partial(target.is_workflow, "row-0"))
    with closing(RowIndex()) as index:
        filled = read_rows(rows, template, encoding, Layout(header_row, short_rows))
        index.fill(filled, fingerprinter(target))
        with open_results(out, index, source=rows) as results:
            progress = Progress(index.total, index.done, results.path)
            unfinished = Unfinished(results.path, index, store, target.may_have_tools)
            runner = Runner(target, results, progress, unfinished, concurrency, budget, yes)
            try:
                if index.done < index.total:
                    with unfinished.opened(_place(team) if target.uses_folder else ""):
                        Foreground().run(lambda: runner.run(index.waiting()))
                    results.put_in_order()
                elif index.total:
                    unfinished.discard()
            finally:
                progress.summarise()
    return progress.status


def _place(team: str) -> str:
    """The team, and the folder that its built-in tools act on."""
    return f"{os.path.abspath(team) if os.path.exists(team) else team} in {Path.cwd().resolve()}"
