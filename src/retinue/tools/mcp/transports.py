"""What carries the messages of one session: the pipes of a child process, or HTTP.

A transport gives the SDK's client its pair of streams, and adds what the SDK lacks: a limit on the
size of a message, and the reason why a server went away. Its queue of outgoing messages has no
bound, so that a server that has stopped reading cannot hold up a cancellation.
"""

import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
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
from retinue.processes import Child, LineReader, StopPolicy
from retinue.tools.mcp.endpoints import Endpoint, HttpEndpoint, StdioEndpoint

MAX_MESSAGE_BYTES = 64 * 2**20
_TOO_LARGE = f"It sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB. Ask it for less at once"

_STOP = StopPolicy(grace=1.0, kill_on_cancel=True)

# The seconds to go on reading after a server has died, since its last line may be a result.
_READ_AFTER_EXIT = 0.05

# More of a server's output is kept than shown, so that a secret is redacted before it is cut.
_TAIL_SHOWN = 2000
_TAIL_KEPT = 8 * _TAIL_SHOWN

# The specification says 404, but many servers answer 400 for a session that they do not know.
_SESSION_GONE = (400, 404)


class Transport(ABC):
    """A transport serves one session. Whoever finds that the server has gone calls `lose`."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        """The whole session runs inside this."""
        self.reason = ""
        """Why the server was lost, or nothing while it is there."""
        self.has_state = True
        """Whether the server may know something that it would not know in a new session."""

    def lose(self, reason: str) -> None:
        """Cancel the session. The first reason that is given stands."""
        self.reason = self.reason or reason
        self.scope.cancel()

    @abstractmethod
    def streams(self) -> AbstractAsyncContextManager[Any]:
        """The pair of streams that the SDK's client reads and writes."""

    @abstractmethod
    def failure(self) -> RetinueError:
        """Why it was lost, with all that helps to find the cause and no secret."""


def transport_for(endpoint: Endpoint) -> Transport:
    if isinstance(endpoint, StdioEndpoint):
        return _StdioTransport(endpoint)
    assert isinstance(endpoint, HttpEndpoint)
    return _HttpTransport(endpoint)


class _StdioTransport(Transport):
    """A server as a child process, with one message on each line.

    The SDK has such a transport too, but it spares the grandchildren of a server that exits, does
    not say when or how one died, and logs a traceback for each line that is not a message.
    """

    def __init__(self, endpoint: StdioEndpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._exit_code: int | None = None
        self._tail = b""

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        endpoint = self._endpoint
        env = get_default_environment() | endpoint.env
        child = await Child.start(endpoint.command, _STOP, cwd=endpoint.cwd, env=env)
        received, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage](math.inf)
        with received, incoming, outgoing, unsent:
            async with child, trio.open_nursery() as tasks:
                tasks.start_soon(self._write, unsent, child.stdin)
                tasks.start_soon(self._read, child.stdout, received)
                tasks.start_soon(self._read_stderr, child.stderr)
                tasks.start_soon(self._watch, child)
                try:
                    yield incoming, outgoing
                finally:
                    outgoing.close()
                    await child.finish()
                    tasks.cancel_scope.cancel()

    def failure(self) -> ProcessError:
        redact = self._endpoint.redact
        tail = redact(self._tail.decode(errors="replace")).strip()[-_TAIL_SHOWN:]
        message = redact(self.reason) + (f". Its last output was:\n{tail}" if tail else ".")
        return ProcessError(message, exit_code=self._exit_code, stderr=tail)

    async def _write(
        self, unsent: MemoryObjectReceiveStream[SessionMessage], stdin: trio.abc.SendStream
    ) -> None:
        with suppress(trio.BrokenResourceError):  # `_watch` will say why.
            async with stdin:
                async for item in unsent:
                    line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                    await stdin.send_all(line.encode() + b"\n")

    async def _read(
        self, stdout: trio.abc.ReceiveStream, received: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        lines = LineReader(stdout, MAX_MESSAGE_BYTES)
        try:
            while (line := await lines.receive()) is not None:
                await self._deliver(line, received)
        except ValueError:
            self.lose(_TOO_LARGE)
        else:
            await trio.sleep(_STOP.grace)  # An exit status would tell more, so wait for one.
            self.lose("It closed its output")

    async def _deliver(
        self, line: bytes | bytearray, received: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        try:
            message = _parse_message(json.loads(line.decode("utf-8-sig", errors="replace")))
        except (ValueError, RecursionError):
            self._keep(line + b"\n")  # Many servers print a banner or a log there.
            await trio.lowlevel.checkpoint()  # A flood of such lines must not stall the agents.
        else:
            with suppress(anyio.BrokenResourceError):  # The client has left.
                await received.send(SessionMessage(message))

    async def _read_stderr(self, stderr: trio.abc.ReceiveStream) -> None:
        async for chunk in stderr:
            self._keep(chunk)

    def _keep(self, output: bytes | bytearray) -> None:
        self._tail = (self._tail + output)[-_TAIL_KEPT:]

    async def _watch(self, child: Child) -> None:
        """The pipes do not show a death while a grandchild holds them open."""
        status = await child.wait()
        await trio.sleep(_READ_AFTER_EXIT)
        self._exit_code = status
        self.lose(f"It exited with status {status}")


def _parse_message(data: Any) -> JSONRPCMessage:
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


class _HttpTransport(Transport):
    """A server at a URL, over the SDK's streamable HTTP transport."""

    def __init__(self, endpoint: HttpEndpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._refusal = ""
        self.has_state = False

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        _redact_logs(self._endpoint)
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage](math.inf)
        async with (
            unsent,
            _HttpClient(
                headers=self._endpoint.headers,
                timeout=None,  # Each call has its own.
                # With a limit, calls could take the connections that their own cancels need.
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [self._inspect]},
            ) as client,
            streamable_http_client(
                self._endpoint.url,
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
        return RetinueError(self._endpoint.redact(f"{self.reason}{self._refusal}."))

    async def _inspect(self, response: httpx2.Response) -> None:
        """The SDK does not pass on a status, which is what tells a wrong key from a wrong path."""
        request, status = response.request, response.status_code
        self.has_state |= "mcp-session-id" in response.headers
        if request.method == "POST":
            self._refusal = f" (HTTP {status} {response.reason_phrase})" if status >= 400 else ""
            if status in _SESSION_GONE and "mcp-session-id" in request.headers:
                self.lose("It no longer knows our session")


class _HttpClient(httpx2.AsyncClient):
    """Limits the size of an answer, and turns a call's bare HTTP error into a JSON-RPC one."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        if not (_is_stream(response) or response.is_redirect):
            response = await _read_within_limit(response)
        if not (response.is_error and _is_call(request)) or b'"jsonrpc"' in response.content:
            return response
        message = f"HTTP {response.status_code} {response.reason_phrase}."
        if response.is_server_error:  # A gateway may have given up waiting.
            message += " The outcome is unknown: the call may or may not have taken effect."
        body = {"jsonrpc": "2.0", "id": None, "error": {"code": INTERNAL_ERROR, "message": message}}
        return httpx2.Response(response.status_code, json=body, request=request)


def _is_stream(response: httpx2.Response) -> bool:
    kind: str = response.headers.get("content-type", "")
    return response.is_success and kind.lower().startswith("text/event-stream")


async def _read_within_limit(response: httpx2.Response) -> httpx2.Response:
    """The limit is on the decompressed body. Past it, the connection counts as broken."""
    body = bytearray()
    async with aclosing(response):
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(_TOO_LARGE, request=response.request)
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
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # The SDK has left.
        async for message in unsent:
            await posts.send(message)


_ENDPOINT: ContextVar[Endpoint] = ContextVar("endpoint")


def _redact_logs(endpoint: Endpoint) -> None:
    """Keep the endpoint's secrets out of what the SDK and its HTTP client log.

    This applies to this task and to those that it starts. Other users of the SDK see no change.
    """
    _ENDPOINT.set(endpoint)
    for name in ("httpx2", "mcp.client.streamable_http"):
        logging.getLogger(name).addFilter(_redact_record)  # A filter is added only once.


def _redact_record(record: logging.LogRecord) -> bool:
    if endpoint := _ENDPOINT.get(None):
        if record.exc_info and isinstance(record.exc_info[1], anyio.BrokenResourceError):
            return False  # A message came during the close. The SDK calls that a parse error.
        record.msg, record.args = endpoint.redact(record.getMessage()), ()
        record.exc_info = None  # It quotes pieces of the answer, which may be pieces of a secret.
    return True
