"""On Linux, a process between the host and a child, which sees that nothing outlives the child.

Claude Code gives each command a session of its own, so a signal to its process group misses them.
The keeper is a subreaper: the kernel makes it the parent of every orphan beneath it. So it can find
all the descendants in /proc. It ends them when the child exits, when it gets SIGTERM, or when the
host dies, even by SIGKILL. It then exits with the child's status.

This file is also the keeper's program. It runs without site-packages, so that it starts quickly,
and so it may import only the standard library.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence

AVAILABLE = sys.platform == "linux"

_GRACE = 1.0  # Seconds from SIGTERM to SIGKILL.

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def command_line(command: Sequence[str]) -> list[str]:
    """The command that runs `command` under a keeper, with this process as the host."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def end_descendants(keeper: int, *, spare_session: bool = False) -> Iterator[float]:
    """Signal the processes beneath `keeper` until they are gone, and yield the seconds to sleep.

    The caller does the sleeping, so that both the keeper and the host's event loop can use this.
    `spare_session` leaves those in the keeper's own session: the child, and its servers.
    """
    began = time.monotonic()
    terminated: set[int] = set()
    while (waited := time.monotonic() - began) < 2 * _GRACE:
        found = _descendants(keeper)
        left = {pid for pid, session in found if not (spare_session and session == keeper)}
        if not left:
            return
        for pid in left if waited > _GRACE else left - terminated:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if waited > _GRACE else signal.SIGTERM)
        terminated |= left
        yield waited / 10


def _descendants(keeper: int) -> Iterator[tuple[int, int]]:
    """The id and session of each living process beneath `keeper`."""
    seen: set[int] = set()
    # A process whose parent dies meanwhile moves to the top, so look until nothing there is new.
    while pending := _children(keeper) - seen:
        while pending:
            seen.add(pid := pending.pop())
            pending |= _children(pid) - seen
            if (status := _status(pid)) and status[0] != b"Z":
                yield pid, int(status[3])


def _children(pid: int) -> set[int]:
    # A kernel can be built without the lists of children. Reading every process is far slower.
    if not os.path.exists("/proc/thread-self/children"):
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
    """Collect the children that have exited, and return the status of `program` if it is one."""
    code = None
    with contextlib.suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == program:
                code = os.waitstatus_to_exitcode(exited[1])
    return code if code is None or code >= 0 else 128 - code


def _keep(host: int, command: list[str]) -> int:
    """Run the child, end all that is beneath this process, and return the exit status."""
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
