"""A scripted HTTP server on a loopback port, which misbehaves on request."""

import inspect
import json
import random
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import sniffio
import trio
from anyio.from_thread import start_blocking_portal


@dataclass
class Response:
    """`then` is what follows the body: a proper "end", a "cut" connection, or a "stall".

    With a `seed`, the body goes out in pieces of random sizes.
    """

    body: bytes = b""
    status: int = 200
    content_type: str = "text/event-stream"
    headers: dict = field(default_factory=dict)
    then: str = "end"
    seed: int | None = None

    def pieces(self):
        sizes, start = random.Random(self.seed), 0
        while start < len(self.body):
            size = len(self.body) if self.seed is None else sizes.choice((1, 2, 3, 17, 90, 400))
            yield self.body[start : start + size]
            start += size


@dataclass
class Request:
    path: str
    headers: dict
    json: dict
    time: float


def sse(*events, **options):
    """A stream. An event is JSON data, a string to send as it is, or a (name, either) pair."""
    lines = []
    for event in events:
        if isinstance(event, tuple):
            name, event = event
            lines.append(f"event: {name}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return Response("".join(lines).encode(), **options)


def json_response(status, body, headers=None):
    return Response(json.dumps(body).encode(), status, "application/json", headers or {})


class Server:
    def __init__(self, script, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.requests = []
        self.connections = 0
        self.hung_up = trio.Event()  # set once a client closes a connection
        self._script = script

    async def _next_response(self, request):
        """The script is used in order, and its last entry repeats."""
        self.requests.append(request)
        response = self._script[min(len(self.requests), len(self._script)) - 1]
        if callable(response):
            response = response(request)
        return await response if inspect.isawaitable(response) else response

    async def _serve(self, stream):
        self.connections += 1
        with suppress(trio.BrokenResourceError):
            while request := await _read_request(stream):
                response = await self._next_response(request)
                if response is None:
                    return
                await _write_response(stream, response)
                if response.then == "cut":
                    return
        self.hung_up.set()


async def _read_request(stream):
    buffer = bytearray()
    while b"\r\n\r\n" not in buffer:
        if not (received := await stream.receive_some()):
            return None
        buffer += received
    head, _, body = buffer.partition(b"\r\n\r\n")
    first, *lines = head.decode().split("\r\n")
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    while len(body) < int(headers.get("content-length", 0)):
        if not (received := await stream.receive_some()):
            return None
        body += received
    return Request(first.split()[1], headers, json.loads(body or "{}"), trio.current_time())


async def _write_response(stream, response):
    headers = {"content-type": response.content_type, "transfer-encoding": "chunked"}
    lines = [f"{name}: {value}\r\n" for name, value in (headers | response.headers).items()]
    await stream.send_all(f"HTTP/1.1 {response.status} Scripted\r\n{''.join(lines)}\r\n".encode())
    for piece in response.pieces():
        await stream.send_all(b"%x\r\n%b\r\n" % (len(piece), piece))
    if response.then == "end":
        await stream.send_all(b"0\r\n\r\n")


@asynccontextmanager
async def serve(*script, port=0):
    """Run a `Server`. Each entry of the script answers one request.

    An entry is a `Response`, `None` to hang up, or a function (sync or async) from the `Request`
    to one of those.
    """
    listeners = await trio.open_tcp_listeners(port, host="127.0.0.1")
    server = Server(script, listeners[0].socket.getsockname()[1])
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(trio.serve_listeners, server._serve, listeners)
            yield server
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        raise group.exceptions[0] from group.exceptions[0].__cause__


@asynccontextmanager
async def serve_beside(*script):
    """Like `serve`, under either host. Under asyncio, the server's trio code has a thread."""
    if sniffio.current_async_library() == "trio":
        async with serve(*script) as server:
            yield server
    else:
        with (
            start_blocking_portal("trio") as trio_thread,
            trio_thread.wrap_async_context_manager(serve(*script)) as server,
        ):
            yield server
