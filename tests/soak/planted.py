"""Break Retinue on purpose, in one way after another, and see that the soak says so each time.

python -m tests.soak.planted
"""

import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from importlib import import_module
from unittest.mock import patch

import trio

from retinue import Handle, Supervisor, ToolContext
from retinue.agents import endings
from retinue.tools.context import RunningCall
from tests.soak import gauges
from tests.soak.__main__ import main


def cancel_is_ignored():
    patch.object(Handle, "cancel", lambda self: False).start()


def subagent_is_left_running():
    patch.object(RunningCall, "end_children", lambda self: trio.sleep(0)).start()


def aborted_step_is_dropped():
    cut = endings.cut_calls
    patch.object(endings, "cut_calls", lambda t, why: t.job.aborted or cut(t, why)).start()


def childs_messages_are_told():
    patch("retinue.agents.calls.error_text", lambda error: repr(vars(error))).start()


def tokens_are_lost():
    patch.object(ToolContext, "report_usage", lambda self, usage: None).start()


def cycle_is_missed():
    patch("retinue.actors.waits._find_cycle", lambda *_: None).start()


def everything_leaks():
    """Each removed agent with a task and a pipe, and one thread, socket and process."""
    kept, remove = [], Supervisor.remove

    async def leak(self, actor):
        if not kept:
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
            kept.extend([socket.socket(), subprocess.Popen(["cat"], stdin=subprocess.PIPE)])
        trio.lowlevel.spawn_system_task(trio.sleep_forever)
        kept.append((actor, os.pipe(), b"x" * 400_000, [[] for _ in range(200)]))
        await remove(self, actor)

    patch.object(Supervisor, "remove", leak).start()


# Each fault, the turns in which it must be found, and what the soak must then say.
PLANTED = (
    (cancel_is_ignored, 20_000, ["G1"]),
    (subagent_is_left_running, 20_000, ["G2"]),
    (aborted_step_is_dropped, 20_000, ["G3"]),
    (childs_messages_are_told, 20_000, ["G4"]),
    (tokens_are_lost, 20_000, ["G5"]),
    (cycle_is_missed, 20_000, ["G6"]),
    (
        everything_leaks,
        2400,
        [
            *(f"Not flat: {what}" for what in gauges.ALLOWED),
            *(f"Left over: {what}" for what in ("task", "thread", "file", "socket", "process")),
        ],
    ),
)


def _soak_with(plant, turns):
    """Its exit status and its output. A fork, so that each is spared the seconds of imports."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        os.dup2(writer, sys.stdout.fileno())
        try:
            plant()
            os._exit(main(["--turns", str(turns), "--rounds", "4"]))
        finally:
            traceback.print_exc()
            os._exit(2)
    os.close(writer)
    with open(reader) as pipe:
        output = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), output


if __name__ == "__main__":
    for module in ("retinue.tools.mcp.session", "retinue.models.http.exchange", "jsonschema"):
        import_module(module)
    for plant, turns, expected in PLANTED:
        status, output = _soak_with(plant, turns)
        missed = [fault for fault in expected if f"FAULT {fault}" not in output]
        if missed or status != 1:
            sys.exit(f"{plant.__name__}: exit status {status}, missed {missed}, in:\n{output}")
        print(f"{plant.__name__}: found", flush=True)
