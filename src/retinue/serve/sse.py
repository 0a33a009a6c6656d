"""Server-sent events."""

from collections.abc import AsyncIterator, Awaitable, Callable

import attrs
import trio
from starlette.types import Receive, Scope, Send

MEDIA_TYPE = "text/event-stream"
HEARTBEAT = 15.0  # proxies drop a silent connection, and only a write finds a vanished reader

_HEADERS = [
    (b"content-type", f"{MEDIA_TYPE}; charset=utf-8".encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def frame(data: bytes, *, id: int | None = None) -> bytes:
    """One event. `data` is compact JSON, so it has no line break."""
    return b"data: %b\n\n" % data if id is None else b"id: %d\ndata: %b\n\n" % (id, data)


@attrs.frozen
class EventStream:
    """A response that takes a frame only when the last is sent, so it buffers nothing."""

    _frames: AsyncIterator[bytes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = trio.Lock()

        async def write(data: bytes) -> None:
            async with writing:
                await send({"type": "http.response.body", "body": data, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        if scope["method"] != "HEAD":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_beat, write)
                async for data in self._frames:
                    await write(data)
                async with writing:
                    nursery.cancel_scope.cancel()
        await send({"type": "http.response.body"})


async def _beat(write: Callable[[bytes], Awaitable[None]]) -> None:
    while True:
        await trio.sleep(HEARTBEAT)
        await write(b":\n\n")
