"""Reading what a person says in `chat`. All of it blocks, on the main thread."""

import importlib
import sys
from contextlib import suppress

from retinue.agents.instruct import MAX_FILE_BYTES
from retinue.checks import invalid
from retinue.cli.terminal import is_live, say


class Keyboard:
    """Line editing and history come from readline, where Python has it."""

    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._style = "{}"
        self._room = 0  # characters, for the rest of this message
        if self.is_interactive and sys.stdout.isatty():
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
        if self.is_interactive and sys.stdout.isatty():
            return input(self._style.format(prompt))
        if self.is_interactive:
            say(prompt, err=True, end="")
        if not (line := sys.stdin.readline(self._room + 1)):
            raise EOFError
        line = line.removesuffix("\n")
        self._room -= len(line) + 1
        if self._room < 0:
            raise invalid(f"A message on stdin is over {MAX_FILE_BYTES >> 20} MiB. Send less.")
        return line
