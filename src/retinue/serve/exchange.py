"""One request's messages to and from the ASGI server, which may run on trio or on asyncio.

The app is trio code, and reaches the server's `receive` and `send` only through an `Exchange`. That
calls them on the server's own loop, and cancels the app when the client leaves or the server stops.
"""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import trio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retinue.actors import user_code
from retinue.actors.root import Root
from retinue.errors import RetinueError
from retinue.pauses import Patience
from retinue.serve.responses import refusal

MAX_BODY = 16 * 2**20
# Decoding a body stalls every agent, and its cost depends on values more than on bytes.
MAX_VALUES = 1_000_000
BODY_TIMEOUT = 60.0
STOP_GRACE = 5.0  # A request gets this many seconds to end by itself once uvicorn is stopping.

_SKIP_TIMEOUT = 5.0
_LAST_WORD_TIMEOUT = 1.0
_POLL_INTERVAL = 0.25


class Exchange:
    """The app is given the whole body as one message, and after that hears only of a disconnect."""

    def __init__(self, root: Root, scope: Scope, receive: Receive, send: Send) -> None:
        self._root = root
        self._scope = scope
        self._receive = receive
        self._send = send
        self._body: bytes | None = b""  # It is `None` once the app has it.
        self._request_ended = self._response_started = self._response_ended = False
        self._disconnected = trio.Event()
        self._work = trio.CancelScope()

    async def read_body(self) -> None:
        """Keep the body for the app. Raises if it is past a limit."""
        body = bytearray()
        with Patience(BODY_TIMEOUT):
            while not self._request_ended:
                body += await self._next_chunk()
                if len(body) > MAX_BODY:
                    message = f"A request's body may have {MAX_BODY >> 20} MiB. Send less at once."
                    raise RetinueError(message, code="BODY_TOO_LARGE")
        if not self._request_ended:
            message = f"The request's body did not arrive within {BODY_TIMEOUT:g} seconds."
            raise RetinueError(f"{message} Send it again.", code="REQUEST_TIMEOUT")
        if sum(map(body.count, b",[{")) > MAX_VALUES:
            message = f"A request's body may have {MAX_VALUES:,} commas and opening brackets."
            raise RetinueError(f"{message} Send less at once.", code="BODY_TOO_LARGE")
        self._body = bytes(body)

    async def skip_body(self) -> None:
        """Discard the rest. A client that is cut off as it sends sees a reset, not the refusal."""
        with trio.move_on_after(_SKIP_TIMEOUT):
            while not self._request_ended:
                await self._next_chunk()

    async def run(self, app: ASGIApp) -> None:
        """Let `app` answer, and cancel it if the client leaves or the server stops first."""
        if not self._disconnected.is_set():
            with self._work, _ending_with_uvicorn(self._root, self._work):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._cancel_on_disconnect)
                    await app(self._scope, self._app_receive, self._app_send)
                    nursery.cancel_scope.cancel()
        if not self._response_ended:
            with trio.move_on_after(_LAST_WORD_TIMEOUT):
                await self._end_response()

    async def _end_response(self) -> None:
        """Middleware takes a missing or unfinished response for a fault, even with no client."""
        if self._response_started:
            await self._app_send({"type": "http.response.body"})
        else:
            message = "The server is shutting down, or the client has left. Try again."
            response = refusal(RetinueError(message, code="NOT_RUNNING"))
            await response(self._scope, self._app_receive, self._app_send)

    async def _next_chunk(self) -> bytes:
        message = await user_code.call(self._receive)
        if message["type"] == "http.disconnect":
            self._disconnected.set()
        self._request_ended = not message.get("more_body")
        return bytes(message.get("body", b""))

    async def _cancel_on_disconnect(self) -> None:
        # This also empties the server's queue, without which hypercorn cannot end a response.
        while not self._disconnected.is_set():
            await self._next_chunk()
        # A server also reports a disconnect when a response is complete.
        if not self._response_ended:
            self._work.cancel()

    async def _app_receive(self) -> Message:
        body, self._body = self._body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def _app_send(self, message: Message) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._response_started = True
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._response_ended = True
        try:
            await user_code.call(self._send, message)
        except OSError:  # From ASGI 2.4 on, a server may report a disconnect in this way too.
            self._disconnected.set()
            self._work.cancel()


# Uvicorn's shutdown


def server_is_stopping() -> bool:
    return bool(getattr(_uvicorn(), "should_exit", False))


def _uvicorn() -> object | None:
    """The uvicorn server of this process, if any. Its method is the handler of SIGTERM."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return server if hasattr(server, "should_exit") else None


def _ending_with_uvicorn(root: Root, work: trio.CancelScope) -> AbstractContextManager[None]:
    if root.open and _uvicorn() is not None:
        return root.service(_Stop).watching(root, work)
    return nullcontext()


class _Stop:
    """A supervisor's service, which ends its requests when uvicorn is told to stop.

    Uvicorn ends the lifespan, and so the supervisor, only after every response has ended. A stream
    ends only with its turn or its supervisor, so each would wait for the other. ASGI has no message
    that tells an app of this, and so the server's own flag is read.
    """

    def __init__(self) -> None:
        self._requests: set[trio.CancelScope] = set()
        self._is_polling = False

    @contextmanager
    def watching(self, root: Root, work: trio.CancelScope) -> Iterator[None]:
        self._requests.add(work)
        if not self._is_polling:
            self._is_polling = True
            root.start_shared(self._poll)
        try:
            yield
        finally:
            self._requests.remove(work)

    async def _poll(self) -> None:
        while self._requests:
            await trio.sleep(_POLL_INTERVAL)
            if server_is_stopping():
                for work in self._requests:
                    work.deadline = min(work.deadline, trio.current_time() + STOP_GRACE)
        self._is_polling = False
