"""Reading a response's body, within limits on its size.

httpx2's generators warn unless they end from the inside. So nothing here breaks or raises out of
a loop over one: it cancels a scope and iterates on, and the next read unwinds them all.
"""

import re
from contextlib import suppress
from typing import Any, Self, cast

import httpx2
import trio

from retinue.models.protocols.codec import Decoder, json_or_text

MAX_EVENT = 32 * 2**20
MAX_RESPONSE = 256 * 2**20
MAX_ERROR_BODY = 2**20

# Reading to the end keeps the connection for reuse, but is not worth a long wait.
DRAIN_SECONDS = 0.25

# Gemini can end a stream with an error as bare JSON, which is no event.
_BARE_ERROR = re.compile(rb'^\[?\{\s*"error".*', re.MULTILINE | re.DOTALL)
_TAIL = 2**14


class _Meter(httpx2.AsyncByteStream):
    """Stands in for a response's bytes, and cancels `scope` once they pass `limit`."""

    def __init__(self, response: httpx2.Response, limit: int) -> None:
        self._source = cast(httpx2.AsyncByteStream, response.stream)
        self._chunks = aiter(self._source)
        self.scope = trio.CancelScope()
        self.limit = limit
        self.size = 0
        self.tail = bytearray()
        response.stream = self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        async for chunk in self._chunks:
            self.size += len(chunk)
            self.tail += chunk[-_TAIL:]
            del self.tail[:-_TAIL]
            if self.size <= self.limit:
                return chunk
            self.scope.cancel()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        # httpx2 itself leaves the body half read when it cannot decompress it.
        with trio.move_on_after(0), suppress(httpx2.TransportError):
            async for _ in self._chunks:
                pass
        await self._source.aclose()


async def read_events(response: httpx2.Response, decoder: Decoder) -> None:
    """Feed `decoder` up to its last event. Raise `ValueError` if the stream is unreadable."""
    meter = _Meter(response, MAX_EVENT)
    response.encoding = "utf-8-sig"  # events are UTF-8, whatever the header says
    ended = False
    fault: Exception | None = None
    with meter.scope:
        async for event in httpx2.EventSource(response, max_event_size=None):
            if ended or not event.data:
                continue
            meter.limit = min(meter.size + MAX_EVENT, MAX_RESPONSE)
            try:
                if ended := decoder.feed(event.event, event.data):
                    meter.scope.relative_deadline = DRAIN_SECONDS
            except Exception as error:
                ended, fault = True, error
                meter.scope.cancel()
    if fault is not None:
        raise fault
    if meter.size > meter.limit and not ended:
        what, limit = ("it", MAX_RESPONSE) if meter.size > MAX_RESPONSE else ("an event", MAX_EVENT)
        raise ValueError(f"{what} is larger than {limit >> 20} MiB")
    if not ended and (error_body := _BARE_ERROR.search(meter.tail)):
        decoder.feed("error", error_body[0].decode(errors="replace"))


async def read_error(response: httpx2.Response) -> Any:
    """As much of the body as arrives within the limit: JSON data if it is that, or else text."""
    pieces = []
    with _Meter(response, MAX_ERROR_BODY).scope, suppress(httpx2.RequestError):
        async for piece in response.aiter_text():
            pieces.append(piece)
    return json_or_text("".join(pieces))
