"""A server as a child process, one message a line.

The SDK has such a transport too, but it spares the grandchildren of a server that exits, does not
say when or how one died, and logs a traceback for each line that is not a message.
"""

import json
import math
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from subprocess import PIPE
from typing import Any

import anyio
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import PARSE_ERROR, JSONRPCMessage, jsonrpc_message_adapter

from retinue.errors import ProcessError
from retinue.messages.text import to_json
from retinue.tools.mcp.address import Program
from retinue.tools.mcp.transport import MAX_MESSAGE_BYTES, TOO_LARGE, Transport

# Seconds that a server gets to exit: once after its input ends, and once after SIGTERM.
_PATIENCE = 1.0

# Seconds to read what a server wrote just before it died, which may be a result.
_LAST_WORDS = 0.05

_TAIL_SHOWN = 2000
_TAIL_KEPT = 8 * _TAIL_SHOWN  # more, so that a secret is blanked before it is cut in two


class Stdio(Transport):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._exit_code: int | None = None
        self._tail = b""

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        program = self._program
        process = await trio.lowlevel.open_process(
            program.command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=get_default_environment() | program.env,
            cwd=program.cwd,
            start_new_session=True,
        )
        assert process.stdin and process.stdout and process.stderr
        received, incoming = anyio.create_memory_object_stream[SessionMessage]()
        # Unbounded, so that a server that has stopped reading cannot hold up a cancellation.
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage](math.inf)
        with received, incoming, outgoing, unsent:
            async with process.stdin, process.stdout, process.stderr, trio.open_nursery() as tasks:
                tasks.start_soon(self._write, unsent, process.stdin)
                tasks.start_soon(self._read, process.stdout, received)
                tasks.start_soon(self._read_stderr, process.stderr)
                tasks.start_soon(self._watch, process)
                try:
                    yield incoming, outgoing
                finally:
                    outgoing.close()
                    await _end(process)
                    tasks.cancel_scope.cancel()

    def failure(self) -> ProcessError:
        blanked = self._program.blanked
        tail = blanked(self._tail.decode(errors="replace")).strip()[-_TAIL_SHOWN:]
        message = blanked(self.reason) + (f". Its last output was:\n{tail}" if tail else ".")
        return ProcessError(message, exit_code=self._exit_code, stderr=tail)

    async def _write(
        self, unsent: MemoryObjectReceiveStream[SessionMessage], stdin: trio.abc.SendStream
    ) -> None:
        with suppress(trio.BrokenResourceError):  # `_watch` will say why
            async with stdin:
                async for item in unsent:
                    line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                    await stdin.send_all(line.encode() + b"\n")

    async def _read(
        self, stdout: trio.abc.ReceiveStream, received: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        pending = bytearray()
        async for chunk in stdout:
            if len(pending) + len(chunk.partition(b"\n")[0]) > MAX_MESSAGE_BYTES:
                self.lose(TOO_LARGE)
                return
            pending += chunk
            if b"\n" in chunk:
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    await self._deliver(line, received)
        await trio.sleep(_PATIENCE)  # an exit status would tell more
        self.lose("It closed its output")

    async def _deliver(
        self, line: bytearray, received: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        try:
            message = _message(json.loads(line.decode("utf-8-sig", errors="replace")))
        except (ValueError, RecursionError):
            self._keep(line + b"\n")  # many servers print a banner or a log there
            await trio.lowlevel.checkpoint()  # or a flood of it would stall every agent
        else:
            with suppress(anyio.BrokenResourceError):  # the client has left
                await received.send(SessionMessage(message))

    async def _read_stderr(self, stderr: trio.abc.ReceiveStream) -> None:
        async for chunk in stderr:
            self._keep(chunk)

    def _keep(self, output: bytes | bytearray) -> None:
        self._tail = (self._tail + output)[-_TAIL_KEPT:]

    async def _watch(self, process: trio.Process) -> None:
        """The pipes do not show a death while a grandchild holds them open."""
        status = await process.wait()
        await trio.sleep(_LAST_WORDS)
        self._exit_code = status
        self.lose(f"It exited with status {status}")


def _message(data: Any) -> JSONRPCMessage:
    """An invalid answer becomes an error, so that its request does not wait for another."""
    try:
        # `to_json` mends a string that was cut inside an emoji, which the SDK would refuse.
        return jsonrpc_message_adapter.validate_json(to_json(data))
    except ValueError:
        if not (isinstance(data, dict) and "jsonrpc" in data and "method" not in data):
            raise
        error = {"code": PARSE_ERROR, "message": "Its answer was not valid"}
        return jsonrpc_message_adapter.validate_python(
            {"jsonrpc": "2.0", "id": data.get("id"), "error": error}
        )


async def _end(process: trio.Process) -> None:
    """End the whole process group: politely, or at once if there is no time left."""
    try:
        with trio.move_on_after(_PATIENCE):
            await process.wait()
        _signal(process, force=False)
        with trio.move_on_after(_PATIENCE):
            await process.wait()
    finally:
        _signal(process, force=True)
        with trio.CancelScope(shield=True, relative_deadline=_PATIENCE):
            await process.wait()


def _signal(process: trio.Process, *, force: bool) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):  # nothing in the group is alive
            os.killpg(process.pid, signal.SIGKILL if force else signal.SIGTERM)
