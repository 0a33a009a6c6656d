"""The file in which every process notes what its tools did. It outlives them all."""

import json
import os
from collections import Counter, defaultdict, namedtuple
from contextlib import contextmanager

import anyio

Line = namedtuple("Line", "pid what turn detail")


class Log:
    def __init__(self, path):
        path.touch()
        self.path = path
        self._lines = []
        self._open_calls = defaultdict(Counter)
        self._offset = 0

    def note(self, what, turn="", detail=None):
        """One appending write, so a kill cannot leave half a line."""
        with open(self.path, "ab", buffering=0) as file:
            file.write(json.dumps([os.getpid(), what, turn, detail]).encode() + b"\n")

    @contextmanager
    def working(self, turn):
        self.note("begin", turn)
        try:
            yield
        finally:
            self.note("end", turn)

    def lines(self, *whats):
        self._catch_up()
        return [line for line in self._lines if line.what in whats]

    def in_flight(self, pid):
        """The turns that are inside a tool in that process, or were when it died."""
        self._catch_up()
        return set(+self._open_calls[pid])

    def _catch_up(self):
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        for text in whole.splitlines():
            self._lines.append(line := Line(*json.loads(text)))
            self._open_calls[line.pid][line.turn] += (line.what == "begin") - (line.what == "end")


async def until(condition):
    while not (found := condition()):
        await anyio.sleep(0.02)
    return found
