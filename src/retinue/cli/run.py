"""`retinue run`: one turn."""

import sys

import attrs
import click

from retinue import Instruct, Ok, RetinueError
from retinue.checks import invalid
from retinue.cli.conversation import conversation_id, converse, explain, explain_error
from retinue.cli.display import EventLines, Narration, View
from retinue.cli.exits import Exit, call_and_exit
from retinue.cli.foreground import Foreground
from retinue.cli.live import LiveTree, print_markdown
from retinue.cli.stdin import read_stdin, read_stdin_if_offered
from retinue.cli.target import TEAM_HELP, id_option, load_target, team_options
from retinue.cli.terminal import as_prose, is_live, note, say, say_json, spent


@click.command(epilog=TEAM_HELP)
@team_options
@click.argument("prompt")
@id_option
@click.option("--file", "files", metavar="PATH", multiple=True, help="Attach a file. Repeatable.")
@click.option(
    "--stdin/--no-stdin",
    "wants_stdin",
    default=None,
    help="Wait for input on stdin however long it takes, or never read it.",
)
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
    wants_stdin: bool | None,
    as_json: bool,
    events: bool,
) -> None:
    """Give a team one prompt, and print its answer.

    The answer goes to stdout, and progress to stderr. Text that is piped in follows the prompt,
    or is the whole of it if PROMPT is -.
    """

    def work() -> Exit:
        target, name = load_target(team, model), conversation_id(id, store)
        input = _read_prompt(prompt, files, wants_stdin)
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


def _read_prompt(prompt: str, files: tuple[str, ...], wants_stdin: bool | None) -> str | Instruct:
    attached = Instruct("", files=files, vars="optional")  # first, since one may be /dev/stdin
    if prompt == "-":
        if wants_stdin is False:
            raise invalid("A prompt of - is read from stdin. Give a prompt, or drop --no-stdin.")
        prompt = read_stdin()
    elif wants_stdin is not False:
        piped = read_stdin() if wants_stdin else read_stdin_if_offered()
        prompt = "\n\n".join(text for text in (prompt, piped) if text.strip())
    if not prompt.strip():
        raise invalid("The prompt is empty. Say what the team should do.")
    return attrs.evolve(attached, prompt=prompt) if files else prompt


def _progress_view(name: str) -> View:
    return LiveTree(name) if is_live(sys.stderr) else Narration()


def _print_answer(response: object) -> None:
    if not isinstance(response, str):
        say_json(response)
    elif is_live(sys.stdout):
        print_markdown(response)
    elif response:
        say(as_prose(response).removesuffix("\n"))
