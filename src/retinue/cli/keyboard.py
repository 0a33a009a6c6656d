"""Reading what a person types or pipes in. All of it blocks, on the main thread."""

import importlib
import io
import sys
from contextlib import suppress

from retinue.agents.instruct import MAX_FILE_BYTES
from retinue.checks import invalid
from retinue.cli.terminal import is_live, note, say
from retinue.messages.decoding import decode

_TOO_LONG = f"A message on stdin is over {MAX_FILE_BYTES >> 20} MiB. Send less."


def read_stdin() -> str:
    """All of it, as one prompt."""
    if sys.stdin.isatty():
        note("Type the prompt, then Ctrl-D on a line of its own.")
    if len(data := sys.stdin.buffer.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise invalid(_TOO_LONG)
    try:
        return decode(data, "stdin")
    except ValueError:
        raise invalid("The prompt on stdin is not text. Attach it with --file.") from None


class Keyboard:
    """A chat's messages. Line editing and history come from readline, where Python has it."""

    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._style = "{}"
        self._room = 0  # bytes, for the rest of this message
        if not self.is_interactive and isinstance(sys.stdin, io.TextIOWrapper):
            # Each line is answered before the next is read, so there is too little to guess from.
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        elif self.is_interactive and sys.stdout.isatty():
            with suppress(ImportError):
                readline = importlib.import_module("readline")
                # macOS has libedit under that name, which takes other settings.
                if is_live(sys.stdout) and "GNU" in (readline.__doc__ or ""):
                    readline.parse_and_bind("set enable-bracketed-paste on")
                    self._style = "\001\x1b[1;36m\002{}\001\x1b[0m\002"

    def read_message(self) -> str:
        """A line, and the next for as long as one ends in a backslash. Raises `EOFError`."""
        self._room = MAX_FILE_BYTES + 1  # for the last line's ending too
        lines = [self._read_line("> ")]
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            try:
                lines.append(self._read_line("  "))
            except EOFError:
                break
        return "\n".join(lines)

    def _read_line(self, prompt: str) -> str:
        if not self.is_interactive:
            return self._read_piped()
        if sys.stdout.isatty():
            return input(self._style.format(prompt))
        say(prompt, err=True, end="")
        return input()

    def _read_piped(self) -> str:
        try:
            line = sys.stdin.readline(self._room + 1)
        except UnicodeDecodeError:
            raise invalid("The messages on stdin are not UTF-8. Save them as UTF-8.") from None
        if not line:
            raise EOFError
        line = line.removesuffix("\n")
        self._room -= len(line.encode()) + 1
        if self._room < 0:
            raise invalid(_TOO_LONG)
        return line
