"""Child processes: starting one, reading its lines, and ending it with all that it started (G2).

A child runs in a session of its own. So Ctrl-C at the terminal reaches only the host, which then
ends the child in good order, and the child leads a process group that its descendants join.

Every child ends by the same steps, with a grace period after each:

1. Its owner closes its input, and it may exit by itself. `finish` begins here.
2. It gets SIGTERM. `stop` begins here.
3. It gets SIGKILL.

The signals go to the whole group, even if the child has exited, for what it left in the background.
A descendant can leave the group, so on Linux a child may be put under a keeper, which finds those
too. Windows has neither signals nor groups. There, steps 2 and 3 both kill the tree of processes
beneath a child that is still alive.
"""

import os
import signal
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import Self, TypeAlias

import attrs
import trio

from retinue import keeper

PathLike: TypeAlias = str | os.PathLike[str]


@attrs.frozen(kw_only=True)
class StopPolicy:
    """How a child is ended."""

    grace: float
    """The seconds that it gets to exit, after each step."""

    kill_on_cancel: bool = False
    """Whether a cancel cuts short the grace after SIGTERM. It always cuts short the one before."""

    keeper: bool = False
    """Whether its descendants leave its group, so that it needs a keeper to end them.

    The signals then go to the keeper alone. On a system that has no keeper they go to the child
    alone, which must pass them on.
    """


class Child(trio.abc.AsyncResource):
    """A running child. Its owner must `finish` or `stop` it, and then close it."""

    def __init__(self, process: trio.Process, policy: StopPolicy) -> None:
        self._process = process
        self._policy = policy

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        policy: StopPolicy,
        *,
        cwd: PathLike | None,
        env: Mapping[str, str],
        stdin: int = PIPE,
        stderr: int = PIPE,
    ) -> Self:
        """Raises `OSError` if the program cannot be run."""
        if policy.keeper and keeper.AVAILABLE:
            command = keeper.command_line(command)
        process = await trio.lowlevel.open_process(
            command,
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=PIPE,
            stderr=stderr,
            start_new_session=True,
        )
        return cls(process, policy)

    @property
    def stdin(self) -> trio.abc.SendStream:
        assert self._process.stdin is not None
        return self._process.stdin

    @property
    def stdout(self) -> trio.abc.ReceiveStream:
        assert self._process.stdout is not None
        return self._process.stdout

    @property
    def stderr(self) -> trio.abc.ReceiveStream:
        assert self._process.stderr is not None
        return self._process.stderr

    @property
    def exit_code(self) -> int | None:
        """`None` while it runs."""
        return self._process.returncode

    async def wait(self) -> int:
        """Wait until it exits, and return its exit code."""
        return await self._process.wait()

    async def finish(self) -> None:
        """Let a child whose input is closed exit by itself, and then `stop` what is left."""
        try:
            await self._wait_for_grace()
        finally:
            await self.stop()

    async def stop(self, drained: trio.Event | None = None) -> None:
        """End the child and its descendants. Even if this is cancelled, it waits for the kill.

        Set `drained` when the child's output has ended. That shows that the descendants which share
        the pipe have gone too, so with it they get the whole grace, and not just the child's part.
        """
        try:
            with trio.CancelScope(shield=not self._policy.kill_on_cancel):
                await self._signal(force=False)
                await self._wait_for_grace(drained)
        finally:
            with trio.CancelScope(shield=True):
                await self._signal(force=True)
                await self._wait_for_grace(drained)

    async def stop_detached(self) -> None:
        """End the descendants that have left the child's session, and leave the child running.

        Only a keeper can find them, so without one this does nothing.
        """
        if self._policy.keeper and keeper.AVAILABLE and self.exit_code is None:
            for pause in keeper.end_descendants(self._process.pid, spare_session=True):
                await trio.sleep(pause)

    async def aclose(self) -> None:
        """Close its pipes. A task that is still using one gets `ClosedResourceError`."""
        with trio.CancelScope(shield=True):
            for pipe in (self._process.stdin, self._process.stdout, self._process.stderr):
                if pipe is not None:
                    await pipe.aclose()

    async def _wait_for_grace(self, drained: trio.Event | None = None) -> None:
        with trio.move_on_after(self._policy.grace):
            await self._process.wait()
            if drained is not None:
                await drained.wait()

    async def _signal(self, *, force: bool) -> None:
        process = self._process
        if sys.platform == "win32":
            await _kill_tree(process, self._policy.grace)
        elif not self._policy.keeper:
            with suppress(ProcessLookupError, PermissionError):  # Nothing in the group is alive.
                os.killpg(process.pid, signal.SIGKILL if force else signal.SIGTERM)
        elif force:
            process.kill()
        else:
            process.terminate()


async def _kill_tree(process: trio.Process, timeout: float) -> None:
    """On Windows `kill` spares descendants, and a program such as `npx` is only a wrapper."""
    try:
        if process.returncode is None:
            # A bare name would be looked for in the working folder too.
            windows = os.environ.get("SYSTEMROOT", r"C:\Windows")
            taskkill = os.path.join(windows, "System32", "taskkill.exe")
            command = [taskkill, "/F", "/T", "/PID", str(process.pid)]
            with suppress(OSError), trio.move_on_after(timeout, shield=True):
                await trio.run_process(command, stdout=DEVNULL, stderr=DEVNULL, check=False)
    finally:
        process.kill()


class LineReader:
    """The lines of a child's output. A last line that has no end is dropped."""

    def __init__(self, stream: trio.abc.ReceiveStream, max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._lines: deque[bytes | bytearray] = deque()
        self._partial = bytearray()

    async def receive(self) -> bytes | bytearray | None:
        """The next line, or `None` at the end. A cancel loses nothing.

        Raises `ValueError` as soon as a line is longer than `max_bytes`.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._lines:
            self._check_length()
            if not (data := await self._stream.receive_some()):
                return None
            first, *others = data.split(b"\n")
            self._partial += first
            self._check_length()
            if others:
                self._lines += (self._partial, *others[:-1])
                self._partial = bytearray(others[-1])
        return self._lines.popleft()

    def _check_length(self) -> None:
        if len(self._partial) > self._max_bytes:
            raise ValueError(f"it is over {self._max_bytes >> 20} MiB")
