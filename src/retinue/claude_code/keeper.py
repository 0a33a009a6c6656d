"""On Linux, the parent of Claude Code, which sees to it that no command outlives its owner.

Each command has a session of its own, so killing a process group misses it. The keeper adopts
every orphan beneath it, and ends them all once the program or the host is gone.

It runs as a script, `keeper.py HOST_PID PROGRAM [ARGUMENT ...]`, on the standard library alone.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator

GRACE = 1.0  # seconds from SIGTERM to SIGKILL

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def end_descendants(keeper: int, *, spare_program: bool = False) -> None:
    """Return once they are gone. The program and its own servers are in the keeper's session."""
    began = time.monotonic()
    warned: set[int] = set()
    while (waited := time.monotonic() - began) < 2 * GRACE:
        found = _descendants(keeper)
        left = {pid for pid, session in found if not (spare_program and session == keeper)}
        if not left:
            return
        for pid in left if waited > GRACE else left - warned:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if waited > GRACE else signal.SIGTERM)
        warned |= left
        time.sleep(0.002 + waited / 10)


def _descendants(ancestor: int) -> Iterator[tuple[int, int]]:
    """The id and session of each living process beneath `ancestor`."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            state, parent, _, session = stat.read().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                children.setdefault(int(parent), []).append((int(pid), int(session)))
    parents = [ancestor]
    while parents:
        for child in children.pop(parents.pop(), ()):
            parents.append(child[0])
            yield child


def _reap(program: int) -> int | None:
    """Collect the children that have exited, and return the program's status if it is one."""
    code = None
    with contextlib.suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == program:
                code = os.waitstatus_to_exitcode(exited[1])
    return code if code is None or code >= 0 else 128 - code


def _keep(host: int, command: list[str]) -> int:
    import ctypes

    awaited = {signal.SIGCHLD, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # This also fires when the thread that started us ends, so it only wakes the loop below.
    prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    try:
        program = os.posix_spawn(
            command[0], command, os.environ, setsigmask=(), setsigdef=[signal.SIGPIPE]
        )
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 126
    code = None
    while code is None and os.getppid() == host and signal.sigwait(awaited) == signal.SIGCHLD:
        code = _reap(program)
    end_descendants(os.getpid())
    last = _reap(program)
    return next((known for known in (code, last) if known is not None), 128 + signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(_keep(int(sys.argv[1]), sys.argv[2:]))
