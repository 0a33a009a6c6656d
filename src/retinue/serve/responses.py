"""The three forms of a response: JSON, a refusal made from an error, and server-sent events."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import attrs
import msgspec
import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from retinue.errors import RetinueError
from retinue.messages.text import to_json

EVENT_STREAM = "text/event-stream"
# Proxies drop a silent connection, and only a write finds out that a reader has vanished.
HEARTBEAT = 15.0

Write: TypeAlias = Callable[[bytes], Awaitable[None]]

_STATUS_BY_CODE = {
    "INVALID_REQUEST": 400,
    "INVALID_OPTIONS": 400,
    "UNAUTHORIZED": 401,
    "FORBIDDEN": 403,
    "FOREIGN_ORIGIN": 403,
    "NOT_FOUND": 404,
    "METHOD_NOT_ALLOWED": 405,
    "REQUEST_TIMEOUT": 408,
    "CONFLICT": 409,
    "KEY_CONFLICT": 409,
    "BODY_TOO_LARGE": 413,
    "NOT_JSON": 415,
    "INVALID_RESULT": 422,
    "MAILBOX_FULL": 429,
    "NOT_RUNNING": 503,
    "STORE_UNAVAILABLE": 503,
    "SUSPENDED": 503,
    "STEER_PENDING": 504,
}
_JSON_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_STREAM_HEADERS = [
    (b"content-type", f"{EVENT_STREAM}; charset=utf-8".encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]
_BUFFERED_WRITES = 32


def json_response(value: object, status: int) -> Response:
    headers = _JSON_HEADERS | _HEADERS_BY_STATUS.get(status, {})
    return Response(to_json(value), status, headers, "application/json")


class Error(msgspec.Struct, frozen=True):
    """An error and its chain of causes. In a 400, `details.field` names what is wrong."""

    name: str
    message: str
    code: Any = None  # It is text, unless a user's code raised the error with something else.
    id: Any = None
    details: Any = None
    cause: "Error | None" = None


class Refusal(msgspec.Struct, frozen=True):
    """The body of every response that is not a success."""

    error: Error


class Refused(RetinueError):
    """An error that is written for the client, so that any caller may read all of it."""

    @property
    def name(self) -> str:
        return RetinueError.__name__


def bad_request(field: str, message: str) -> RetinueError:
    return Refused(message, code="INVALID_REQUEST", details={"field": field})


def not_found(message: str) -> RetinueError:
    return Refused(message, code="NOT_FOUND")


def conflict(message: str) -> RetinueError:
    return Refused(message, code="CONFLICT")


def server_error() -> RetinueError:
    return Refused("The server failed. Its log says why.", code="SERVER_ERROR")


@contextmanager
def checking(field: str) -> Iterator[None]:
    """Report whatever the library finds invalid in this block as a fault in `field`."""
    try:
        yield
    except RetinueError as error:
        if error.code == "INVALID_OPTIONS":
            raise bad_request(field, error.message) from None
        raise


@contextmanager
def reworded(refused: RetinueError) -> Iterator[None]:
    """Raise `refused` for this block's error with the same code, which may name a stored id."""
    try:
        yield
    except RetinueError as error:
        if error.code == refused.code:
            raise refused from None
        raise


def refusal(error: RetinueError) -> Response:
    """The response for an error. Its code decides the status."""
    return json_response({"error": error.to_dict()}, _STATUS_BY_CODE.get(error.code, 500))


async def on_error(request: Request, error: Exception) -> Response:
    """Refuse for what the router raised, or for a fault in a handler."""
    if not isinstance(error, HTTPException):
        # Starlette raises this error again afterwards, and the server logs it.
        return refusal(server_error())
    if error.status_code != 405:
        return refusal(
            not_found("There is no such route. See /openapi.json, and write / in an id as %2F.")
        )
    allowed = (error.headers or {})["Allow"]
    message = f"This route takes {allowed}, not {request.method}."
    response = refusal(RetinueError(message, code="METHOD_NOT_ALLOWED"))
    response.headers["Allow"] = allowed
    return response


def frame(data: bytes, *, id: int | None = None) -> bytes:
    """One server-sent event. `data` must be compact JSON, which has no line break."""
    return b"data: %b\n\n" % data if id is None else b"id: %d\ndata: %b\n\n" % (id, data)


@attrs.frozen
class EventStream:
    """A response of server-sent events, which lasts until `produce` returns.

    `produce` is given a function that writes frames. That function waits while the reader is
    behind, so a slow reader costs only a small buffer.
    """

    _produce: Callable[[Write], Awaitable[None]]
    _headers: tuple[tuple[bytes, bytes], ...] = ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*_STREAM_HEADERS, *self._headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if scope["method"] != "HEAD":
            sender, buffer = trio.open_memory_channel[bytes](_BUFFERED_WRITES)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_send_frames, buffer, send)
                with sender:
                    await self._produce(sender.send)
        await send({"type": "http.response.body"})


async def _send_frames(buffer: trio.MemoryReceiveChannel[bytes], send: Send) -> None:
    """Send all the frames that wait at once, since a send costs far more than a frame does."""
    with suppress(trio.EndOfChannel):
        while True:
            frames = []
            with trio.move_on_after(HEARTBEAT):
                frames.append(await buffer.receive())
            frames += [
                buffer.receive_nowait() for _ in range(buffer.statistics().current_buffer_used)
            ]
            body = b"".join(frames) or b":\n\n"  # The heartbeat is an empty comment.
            await send({"type": "http.response.body", "body": body, "more_body": True})
