"""From an error to its status and body."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import msgspec
import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from retinue.errors import RetinueError
from retinue.messages.text import to_json

_STATUSES = {
    "INVALID_REQUEST": 400,
    "INVALID_OPTIONS": 400,
    "UNAUTHORIZED": 401,
    "FOREIGN_ORIGIN": 403,
    "NOT_FOUND": 404,
    "METHOD_NOT_ALLOWED": 405,
    "REQUEST_TIMEOUT": 408,
    "KEY_CONFLICT": 409,
    "BODY_TOO_LARGE": 413,
    "MAILBOX_FULL": 429,
    "NOT_RUNNING": 503,
    "STORE_UNAVAILABLE": 503,
    "SUSPENDED": 503,
    "STEER_PENDING": 504,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Error(msgspec.Struct, frozen=True):
    """An error and its chain of causes. In a 400, `details.field` names what is wrong."""

    name: str
    message: str
    code: Any = None  # text, unless a user's code raised it with something else
    id: Any = None
    details: Any = None
    cause: "Error | None" = None


class Refusal(msgspec.Struct, frozen=True):
    """The body of every response that is not a success."""

    error: Error


def bad_request(field: str, message: str) -> RetinueError:
    return RetinueError(message, code="INVALID_REQUEST", details={"field": field})


@contextmanager
def checking(field: str) -> Iterator[None]:
    """Whatever the library finds invalid in here is the fault of the request's `field`."""
    try:
        yield
    except RetinueError as error:
        if error.code == "INVALID_OPTIONS":
            raise bad_request(field, error.message) from None
        raise


def not_found(message: str) -> RetinueError:
    return RetinueError(message, code="NOT_FOUND")


def json_response(value: object, status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(to_json(value), status, headers | _HEADERS.get(status, {}), "application/json")


def refusal(error: RetinueError) -> Response:
    return json_response({"error": error.to_dict()}, _STATUSES.get(error.code, 500))


async def on_error(request: Request, error: Exception) -> Response:
    """Starlette raises an undeclared error again afterwards, for the server to log."""
    if isinstance(error, RetinueError):
        return refusal(error)
    if not isinstance(error, HTTPException):
        return refusal(RetinueError("The server failed. Its log says why.", code="SERVER_ERROR"))
    if error.status_code != 405:
        return refusal(
            not_found("There is no such route. See /openapi.json, and write / in an id as %2F.")
        )
    allowed = (error.headers or {})["Allow"]
    message = f"This route takes {allowed}, not {request.method}."
    response = refusal(RetinueError(message, code="METHOD_NOT_ALLOWED"))
    response.headers["Allow"] = allowed
    return response


# FOLD: Server-sent events.

EVENT_STREAM = "text/event-stream"
HEARTBEAT = 15.0  # proxies drop a silent connection, and only a write finds a vanished reader

_AHEAD = 32  # frames
_STREAM_HEADERS = [
    (b"content-type", f"{EVENT_STREAM}; charset=utf-8".encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def frame(data: bytes, *, id: int | None = None) -> bytes:
    """One event. `data` is compact JSON, so it has no line break."""
    return b"data: %b\n\n" % data if id is None else b"id: %d\ndata: %b\n\n" % (id, data)


@attrs.frozen
class EventStream:
    """A response that takes frames no faster than its reader does."""

    _frames: AsyncIterator[bytes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if scope["method"] != "HEAD":
            outbox, waiting = trio.open_memory_channel[bytes](_AHEAD)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_write, waiting, send)
                with outbox:
                    async for data in self._frames:
                        await outbox.send(data)
        await send({"type": "http.response.body"})


async def _write(waiting: trio.MemoryReceiveChannel[bytes], send: Send) -> None:
    """All the frames that wait go in one write, which costs far more than a frame does."""
    with suppress(trio.EndOfChannel):
        while True:
            frames = []
            with trio.move_on_after(HEARTBEAT):
                frames.append(await waiting.receive())
            frames += [
                waiting.receive_nowait() for _ in range(waiting.statistics().current_buffer_used)
            ]
            body = b"".join(frames) or b":\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})
