"""The API reference: the names by topic, then the command and the HTTP routes."""

import re
from pathlib import Path
from typing import get_args, get_origin

import click
import msgspec

from retinue.cli import main
from retinue.serve.app import OPERATIONS
from tests.api.entries import entry, link, listing
from tests.api.topics import NAMES, TOPICS

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MARK = "<!-- `python -m tests.api` writes all that follows, from the source. -->"


def render():
    introduction = PAGE.read_text("utf-8").partition(MARK)[0]
    parts = [introduction + MARK, _contents()]
    for title, (pages, names) in TOPICS.items():
        parts += [f"## {title}", _see(pages)]
        for name in names.split():
            parts += [f"### `{name}`", *entry(name)]
    parts += ["## The command", _see("command batch serving"), *_commands()]
    parts += ["## HTTP routes", _see("serving chat mcp-server"), _routes()]
    return "\n\n".join(parts) + "\n"


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _section(title):
    return f"[{title}](#{title.lower().replace(' ', '-')})"


def _contents():
    rows = [
        [_section(title), ", ".join(map(link, names.split()))]
        for title, (_, names) in TOPICS.items()
    ]
    rows.append([_section("The command"), listing(name for name, _ in _leaves(main))])
    return _table(["Topic", "Names"], [*rows, [_section("HTTP routes"), ""]])


def _see(pages):
    def titled(page):
        title = re.match("# (.*)", PAGE.with_name(page).read_text("utf-8"))[1]
        return f"[{title}]({page})"

    return f"In the manual: {', '.join(titled(f'{page}.md') for page in pages.split())}."


def _commands():
    yield f"`retinue` itself takes {listing(each.opts[0] for each in main.params)}."
    for name, command in _leaves(main):
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        usage = [
            each.metavar or (each.name.upper() if each.required else f"[{each.name.upper()}]")
            for each in arguments
        ]
        yield f"### `{' '.join(['retinue', name, *usage])}`"
        yield command.help.splitlines()[0]
        options = [each for each in command.params if each not in arguments]
        yield _table(["Flag", "Default", "Meaning"], map(_option, options))


def _leaves(group):
    for name in group.commands:
        _, command, _ = group.resolve_command(click.Context(group), [name])
        if isinstance(command, click.Group):
            yield from ((f"{name} {inner}", leaf) for inner, leaf in _leaves(command))
        else:
            yield name, command


def _option(option):
    flag = ", ".join(option.opts + option.secondary_opts)
    if not option.is_flag:
        flag += f" {option.make_metavar(click.Context(main))}"
    has_default = type(option.default) in (str, int, float)
    default = "Required" if option.required else f"`{option.default}`" if has_default else ""
    return [f"`{flag}`", default, option.help]


def _routes():
    rows = [
        [
            f"`{each.method} {each.path}`",
            listing(parameter.name for parameter in each.parameters),
            _fields(each.body, marks_optional=True),
            _answer(each),
        ]
        for each in OPERATIONS
        if not each.path.startswith("/console/")
    ]
    return _table(["Route", "Query or header", "Body", "Answer"], rows)


def _answer(operation):
    reply = operation.response
    if operation.media_type != "application/json":
        return f"{operation.status}, `{operation.media_type}`"
    if get_origin(reply) is list:
        name = get_args(reply)[0].__name__
        return f"{operation.status}, a list of {link(name) if name in NAMES else f'`{name}`'}"
    return ", ".join(filter(None, [str(operation.status), _fields(reply, marks_optional=False)]))


def _fields(kind, marks_optional):
    if not (isinstance(kind, type) and issubclass(kind, msgspec.Struct)):
        return ""
    return ", ".join(
        f"`{field.encode_name}`" + (" (optional)" if marks_optional and not field.required else "")
        for field in msgspec.structs.fields(kind)
    )
