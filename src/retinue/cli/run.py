"""`retinue run`: one turn."""

import sys

import click

from retinue import Instruct, Ok, RetinueError
from retinue.checks import invalid
from retinue.cli.conversation import conversation_id, converse
from retinue.cli.exits import Exit, call_and_exit
from retinue.cli.figures import spent
from retinue.cli.foreground import Foreground
from retinue.cli.keyboard import read_stdin
from retinue.cli.options import TEAM_HELP, id_option, team_options
from retinue.cli.outcome import explain, explain_error
from retinue.cli.target import load_target
from retinue.cli.terminal import as_prose, is_live, note, say, say_json
from retinue.cli.views.live import LiveTree
from retinue.cli.views.markdown import print_markdown
from retinue.cli.views.view import EventLines, Narration, View


@click.command(epilog=TEAM_HELP)
@team_options
@click.argument("prompt")
@id_option
@click.option("--file", "files", metavar="PATH", multiple=True, help="Attach a file. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result, as JSON.")
@click.option("--events", is_flag=True, help="Print each event as a line of JSON.")
def run(
    team: str,
    prompt: str,
    model: str | None,
    store: str | None,
    yes: bool,
    id: str | None,
    files: tuple[str, ...],
    as_json: bool,
    events: bool,
) -> None:
    """Give a team one prompt, and print its answer.

    The answer goes to stdout, and progress to stderr. A PROMPT of - is read from stdin.
    """

    def work() -> Exit:
        target, name = load_target(team, model), conversation_id(id, store)
        input = _read_prompt(prompt, files)
        foreground = Foreground()

        async def one_turn() -> Exit:
            async with converse(target, store, name, yes) as conversation:
                foreground.on_interrupt = conversation.interrupt
                if store is not None and id is None:
                    conversation.say_how_to_continue()
                view = EventLines() if events else _progress_view(target.team.main)
                handle = await conversation.take_turn(input, view)
                if not events and not is_live(sys.stderr):
                    note(f"Spent {spent(handle.usage)}.")
                try:
                    result = await handle.result()
                except RetinueError as error:
                    if as_json:
                        say_json({"ok": False, "error": error.to_dict(), "usage": handle.usage})
                    return explain_error(error, conversation.was_interrupted)
                if as_json:
                    say_json(result)
                elif isinstance(result, Ok) and not events:
                    _print_answer(result.response)
                return explain(result)

        return foreground.run(one_turn)

    call_and_exit(work)


def _read_prompt(prompt: str, files: tuple[str, ...]) -> str | Instruct:
    if prompt == "-":
        prompt = read_stdin()
    if not prompt.strip():
        raise invalid("The prompt is empty. Say what the team should do.")
    return Instruct(prompt, files=files, vars="optional") if files else prompt


def _progress_view(name: str) -> View:
    return LiveTree(name) if is_live(sys.stderr) else Narration()


def _print_answer(response: object) -> None:
    if not isinstance(response, str):
        say_json(response)
    elif is_live(sys.stdout):
        print_markdown(response)
    elif response:
        say(as_prose(response).removesuffix("\n"))
