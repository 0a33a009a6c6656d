"""What carries one session's messages."""

import json
import logging
import math
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from subprocess import PIPE
from typing import Any

import anyio
import httpx2
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import INTERNAL_ERROR, PARSE_ERROR, JSONRPCMessage, jsonrpc_message_adapter

from retinue.errors import ProcessError, RetinueError
from retinue.messages.text import to_json
from retinue.tools.mcp.address import Address, Program, Site

MAX_MESSAGE_BYTES = 64 * 2**20
TOO_LARGE = f"It sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB. Ask it for less at once"


class Transport(ABC):
    """Used once. Whoever notices that the server has gone says so with `lose`."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()  # around the whole session
        self.reason = ""  # why it was lost, once it is

    def lose(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.scope.cancel()

    @abstractmethod
    def streams(self) -> AbstractAsyncContextManager[Any]:
        """The pair of streams that the SDK's client reads and writes."""

    @abstractmethod
    def failure(self) -> RetinueError:
        """Why it was lost, with all that helps to find the cause and no secret."""


# FOLD: A server as a child process, one message a line.
# FOLD:
# FOLD:
# The SDK has such a transport too, but it spares the grandchildren of a server that exits, does not
# FOLD: say when or how one died, and logs a traceback for each line that is not a message.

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


# FOLD: A server at a URL, over the SDK's streamable HTTP transport.

# The specification says 404, but many servers answer 400 for a session that they do not know.
_SESSION_GONE = (400, 404)


class Http(Transport):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self._site = site
        self._refusal = ""

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        blank_logs(self._site)
        # Unbounded, so that a server that has stopped answering cannot hold up a cancellation.
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage](math.inf)
        async with (
            unsent,
            _Client(
                headers=self._site.headers,
                timeout=None,  # each call has its own
                limits=httpx2.Limits(max_connections=None),  # or calls would block their cancels
                event_hooks={"response": [self._inspect]},
            ) as client,
            streamable_http_client(
                self._site.url,
                http_client=client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as (incoming, posts),
            trio.open_nursery() as tasks,
            outgoing,
        ):
            tasks.start_soon(_forward, unsent, posts)
            yield incoming, outgoing

    def failure(self) -> RetinueError:
        return RetinueError(self._site.blanked(f"{self.reason}{self._refusal}."))

    async def _inspect(self, response: httpx2.Response) -> None:
        """The SDK does not pass on a status, which is what tells a wrong key from a wrong path."""
        request, status = response.request, response.status_code
        if request.method == "POST":
            self._refusal = f" (HTTP {status} {response.reason_phrase})" if status >= 400 else ""
            if status in _SESSION_GONE and "mcp-session-id" in request.headers:
                self.lose("It no longer knows our session")


class _Client(httpx2.AsyncClient):
    """Limits an answer's size, and names the bare HTTP status of a call. The SDK does neither."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        if not (_is_stream(response) or response.is_redirect):
            response = await _read_within_limit(response)
        if not (response.is_error and _is_call(request)) or b'"jsonrpc"' in response.content:
            return response
        message = f"HTTP {response.status_code} {response.reason_phrase}."
        if response.is_server_error:  # such as a gateway that gave up waiting
            message += " The outcome is unknown: the call may or may not have taken effect."
        body = {"jsonrpc": "2.0", "id": None, "error": {"code": INTERNAL_ERROR, "message": message}}
        return httpx2.Response(response.status_code, json=body, request=request)


def _is_stream(response: httpx2.Response) -> bool:
    kind: str = response.headers.get("content-type", "")
    return response.is_success and kind.lower().startswith("text/event-stream")


async def _read_within_limit(response: httpx2.Response) -> httpx2.Response:
    """The limit is on what it decompresses to. Past it, the connection counts as cut."""
    body = bytearray()
    async with aclosing(response):
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(TOO_LARGE, request=response.request)
    response.headers.pop("content-encoding", None)
    return httpx2.Response(
        response.status_code,
        headers=response.headers,
        content=bytes(body),
        request=response.request,
        extensions=response.extensions,
    )


def _is_call(request: httpx2.Request) -> bool:
    return request.method == "POST" and json.loads(request.content).get("method") == "tools/call"


async def _forward(unsent: MemoryObjectReceiveStream[SessionMessage], posts: Any) -> None:
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # the SDK has left
        async for message in unsent:
            await posts.send(message)


# FOLD: Keeps a connection's secrets out of what the SDK and its HTTP client log.

_ADDRESS: ContextVar[Address] = ContextVar("address")


def blank_logs(address: Address) -> None:
    """Applies to this task and to those that it starts. Other users of the SDK see no change."""
    _ADDRESS.set(address)
    for name in ("httpx2", "mcp.client.streamable_http"):
        logging.getLogger(name).addFilter(_blank)  # which adds it only once


def _blank(record: logging.LogRecord) -> bool:
    if address := _ADDRESS.get(None):
        if record.exc_info and isinstance(record.exc_info[1], anyio.BrokenResourceError):
            return False  # a message came as we were closing, which the SDK calls a parse error
        record.msg, record.args = address.blanked(record.getMessage()), ()
        record.exc_info = None  # it quotes pieces of the answer, which may be pieces of a secret
    return True
