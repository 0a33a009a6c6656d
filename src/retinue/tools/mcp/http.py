"""A server at a URL, over the SDK's streamable HTTP transport."""

import json
import math
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import trio
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import INTERNAL_ERROR

from retinue.errors import RetinueError
from retinue.tools.mcp.address import Site
from retinue.tools.mcp.logs import blank_logs
from retinue.tools.mcp.transport import MAX_MESSAGE_BYTES, TOO_LARGE, Transport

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
