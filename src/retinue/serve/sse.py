"""Server-sent events."""

from collections.abc import AsyncIterator
from contextlib import suppress

import attrs
import trio
from starlette.types import Receive, Scope, Send

MEDIA_TYPE = "text/event-stream"
HEARTBEAT = 15.0  # proxies drop a silent connection, and only a write finds a vanished reader

_AHEAD = 32  # frames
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
    """A response that takes frames no faster than its reader does."""

    _frames: AsyncIterator[bytes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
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
