"""Run the soak on a Retinue that has been broken on purpose, to show that its checks can fail.

python -m tests.soak.planted FAULT [the soak's options]
"""

import subprocess
import sys
import threading
import time
from functools import partial

import trio

from retinue import Handle, Supervisor, ToolContext
from retinue.actors import waits
from retinue.agents import calls
from retinue.agents.turn import ActiveTurn
from retinue.models.http.connections import Connections
from tests.soak.__main__ import main

_kept = []


def cancel_is_ignored():
    return Handle, "cancel", lambda self: False


def waiter_is_stranded():
    return Handle, "result", lambda self: trio.sleep_forever()


def thread_is_abandoned():
    run_sync = trio.to_thread.run_sync
    return trio.to_thread, "run_sync", lambda *a, **_: run_sync(*a, abandon_on_cancel=True)


def cut_step_is_dropped():
    return ActiveTurn, "cut_calls", lambda self, why: None


def childs_messages_are_told():
    return calls, "error_text", lambda error: repr(vars(error))


def tokens_are_lost():
    return ToolContext, "report_usage", lambda self, usage: None


def cycle_is_missed():
    return waits, "_find_cycle", lambda *_: None


def everything_leaks():
    """Each removed agent, the connections, and one task, thread and process."""
    remove = Supervisor.remove

    async def leak(self, actor):
        if not _kept:
            trio.lowlevel.spawn_system_task(trio.sleep_forever)
            threading.Thread(target=partial(time.sleep, 600), daemon=True).start()
            _kept.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        _kept.append((actor, bytearray(b"x" * 2**18)))
        await remove(self, actor)

    async def keep_open(self):
        _kept.append(self)

    Connections.aclose = keep_open
    return Supervisor, "remove", leak


if __name__ == "__main__":
    owner, name, broken = globals()[sys.argv[1]]()
    assert hasattr(owner, name), f"{owner} no longer has {name}"
    setattr(owner, name, broken)
    sys.exit(main(sys.argv[2:]))
