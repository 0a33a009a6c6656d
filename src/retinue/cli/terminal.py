"""Writing to a terminal, where text from a model or a tool must stay text."""

import os
import sys

import click

_EXCERPT = 200


def as_text(text: str) -> str:
    """Spell out each character that a terminal would obey, such as ESC, instead of showing."""
    return "".join([char if char.isprintable() else ascii(char)[1:-1] for char in text])


def excerpt(text: str) -> str:
    """The start of some text from outside, safe to show, on one line."""
    line = " ".join(text.split())
    return as_text(line[:_EXCERPT]) + ("..." if len(line) > _EXCERPT else "")


def say(line: str = "", *, err: bool = False, end: str = "\n") -> None:
    """Print a line whatever the stream's encoding. Styles need a terminal, and no `NO_COLOR`."""
    encoding = (sys.stderr if err else sys.stdout).encoding
    printable = line.encode(encoding, "backslashreplace").decode(encoding)
    color = False if os.environ.get("NO_COLOR") else None
    click.echo(printable + end, nl=False, err=err, color=color)
