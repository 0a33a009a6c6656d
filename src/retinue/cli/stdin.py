"""Reading stdin: all of it for `run`, and one message at a time for `chat`.

Everything here blocks, so it is called on the main thread and never under trio.
"""

import errno
import importlib
import io
import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from retinue.actors.portal import settle
from retinue.agents.instruct import MAX_FILE_BYTES
from retinue.checks import invalid
from retinue.cli.terminal import is_live, note, say
from retinue.messages.text import decode

SILENCE_SECONDS = 10.0

_NOTE_SECONDS = 2.0
_TOO_LONG = f"A message on stdin is over {MAX_FILE_BYTES >> 20} MiB. Send less."


def is_typed() -> bool:
    """Whether stdin is a terminal. Python has no `sys.stdin` at all if it was closed."""
    return sys.stdin is not None and sys.stdin.isatty()


def read_stdin() -> str:
    """Read to the end, however long that takes."""
    if is_typed():
        note("Type the text, then Ctrl-D on a line of its own.")
    return _decoded(_read_to_end(threading.Event()))


def read_stdin_if_offered() -> str:
    """Read to the end, or raise if stdin stays open and silent.

    A pipe does not tell whether anyone will ever write to it. To wait would hang under ssh or a
    parent that leaves one open, and to go on would lose the output of a slow program.
    """
    if sys.stdin is None or is_typed():
        return ""
    if sys.stdin.seekable() and sys.stdin.buffer.tell() > 0:
        # It is the file of a loop such as `while read line; do ...; done < list`.
        note("Stdin is left to the program that has begun to read it. --stdin reads the rest.")
        return ""
    data, begun = Future[bytes](), threading.Event()
    reader = threading.Thread(target=settle, args=[data, lambda: _read_to_end(begun)], daemon=True)
    reader.start()
    reader.join(_NOTE_SECONDS)
    if reader.is_alive():
        note("Waiting for stdin to end. If it has nothing for the team, add --no-stdin.")
        reader.join(SILENCE_SECONDS - _NOTE_SECONDS)
    if reader.is_alive() and not begun.is_set():
        raise invalid(
            f"Stdin is open, but nothing came in {SILENCE_SECONDS:g} seconds, so the team was not "
            "asked. Add --stdin to wait for a slow program, or --no-stdin to send the prompt alone."
        )
    return _decoded(data.result())


def _read_to_end(begun: threading.Event) -> bytes:
    data = bytearray()
    while chunk := _read_some():
        data += chunk
        if not chunk.isspace():  # An Enter that is pressed during an ssh is not input.
            begun.set()
        if len(data) > MAX_FILE_BYTES:
            raise invalid(_TOO_LONG)
    return bytes(data)


def _read_some() -> bytes:
    """Read without Python's buffer, whose lock a thread must not hold when the process exits."""
    while sys.stdin is not None:
        try:
            return os.read(sys.stdin.fileno(), 2**16)
        except io.UnsupportedOperation:  # Stdin was replaced by a stream in memory.
            return sys.stdin.buffer.read(2**16)
        except BlockingIOError:  # A parent may have made it non-blocking.
            time.sleep(0.02)
        except OSError as error:
            if error.errno != errno.EBADF:  # nohup opens it for writing only.
                raise
            break
    return b""


def _decoded(data: bytes) -> str:
    try:
        return decode(data, "stdin") if data else ""
    except ValueError:
        raise invalid("What came on stdin is not text. Attach it with --file.") from None


class MessageReader:
    """Reads a chat's messages. Line editing and history come from readline, if Python has it."""

    def __init__(self) -> None:
        self.is_interactive = is_typed()
        self._style = "{}"
        self._bytes_left = 0  # in the message that is being read
        if not self.is_interactive and isinstance(sys.stdin, io.TextIOWrapper):
            # Each line is answered before the next is read, so the encoding cannot be guessed.
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        elif self.is_interactive and sys.stdout.isatty():
            with suppress(ImportError):
                readline = importlib.import_module("readline")
                # macOS has libedit under that name, which takes other settings.
                if is_live(sys.stdout) and "GNU" in (readline.__doc__ or ""):
                    readline.parse_and_bind("set enable-bracketed-paste on")
                    self._style = "\001\x1b[1;36m\002{}\001\x1b[0m\002"

    def read_message(self) -> str:
        """Read a line, and more while they end in a backslash. At the end, raise `EOFError`."""
        self._bytes_left = MAX_FILE_BYTES + 1  # The last line's ending does not count.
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
            line = sys.stdin.readline(self._bytes_left + 1) if sys.stdin else ""
        except UnicodeDecodeError:
            raise invalid("The messages on stdin are not UTF-8. Save them as UTF-8.") from None
        if not line:
            raise EOFError
        line = line.removesuffix("\n")
        self._bytes_left -= len(line.encode()) + 1
        if self._bytes_left < 0:
            raise invalid(_TOO_LONG)
        return line
