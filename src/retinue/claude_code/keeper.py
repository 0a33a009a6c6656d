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


def end_descendants(keeper: int, *, spare_program: bool = False) -> Iterator[float]:
    """Yield pauses until they are gone. The program and its servers are in the keeper's session."""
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
        yield waited / 10


def _descendants(keeper: int) -> Iterator[tuple[int, int]]:
    """The id and session of each living process beneath `keeper`."""
    seen: set[int] = set()
    # Again until nothing is new, since a process whose parent dies meanwhile moves to the top.
    while pending := _children(keeper) - seen:
        while pending:
            seen.add(pid := pending.pop())
            pending |= _children(pid) - seen
            if (status := _status(pid)) and status[0] != b"Z":
                yield pid, int(status[3])


def _children(pid: int) -> set[int]:
    if not os.path.exists("/proc/thread-self/children"):  # a kernel option, and far quicker
        everyone = map(int, filter(str.isdigit, os.listdir("/proc")))
        return {other for other in everyone if _status(other)[1:2] == [b"%d" % pid]}
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return set()
    return {int(c) for thread in threads for c in _read(f"{pid}/task/{thread}/children").split()}


def _status(pid: int) -> list[bytes]:
    """State, parent, group, session and so on. Empty if the process is gone."""
    return _read(f"{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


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
    for pause in end_descendants(os.getpid()):
        time.sleep(pause)
    last = _reap(program)
    return next((known for known in (code, last) if known is not None), 128 + signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(_keep(int(sys.argv[1]), sys.argv[2:]))
