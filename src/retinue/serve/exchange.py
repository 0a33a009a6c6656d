"""One request's traffic: its body is read first, and its work ends when its client leaves."""

import trio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retinue.errors import RetinueError

MAX_BODY = 16 * 2**20
MAX_VALUES = 1_000_000  # decoding stalls every agent, and its cost goes by values, not bytes
BODY_TIMEOUT = 60.0
_LINGER = 5.0


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._body: bytes | None = b""  # `None` once the app has it
        self._is_read = self._is_answered = False
        self._closed = trio.Event()

    async def read_body(self) -> None:
        body = bytearray()
        with trio.move_on_after(BODY_TIMEOUT):
            while not self._is_read:
                body += await self._next_chunk()
                if len(body) > MAX_BODY:
                    message = f"A request's body may have {MAX_BODY >> 20} MiB. Send less at once."
                    raise RetinueError(message, code="BODY_TOO_LARGE")
        if not self._is_read:
            message = f"The request's body did not arrive within {BODY_TIMEOUT:g} seconds."
            raise RetinueError(f"{message} Send it again.", code="REQUEST_TIMEOUT")
        if sum(map(body.count, b",[{")) > MAX_VALUES:
            message = f"A request's body may have {MAX_VALUES:,} commas and opening brackets."
            raise RetinueError(f"{message} Send less at once.", code="BODY_TOO_LARGE")
        self._body = bytes(body)

    async def skip_body(self) -> None:
        """A client that is cut off while it still sends sees a reset, and not our refusal."""
        with trio.move_on_after(_LINGER):
            while not self._is_read:
                await self._next_chunk()

    async def run(self, app: ASGIApp) -> None:
        if self._closed.is_set():
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch, nursery.cancel_scope)
            await app(self._scope, self._replay, self._forward)
            nursery.cancel_scope.cancel()

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._closed.set()
        self._is_read = not message.get("more_body")
        return bytes(message.get("body", b""))

    async def _watch(self, work: trio.CancelScope) -> None:
        """It also empties the server's queue, without which hypercorn cannot end a response."""
        while not self._closed.is_set():
            await self._next_chunk()
        if not self._is_answered:  # a server also says "disconnect" when a response is complete
            work.cancel()

    async def _replay(self) -> Message:
        body, self._body = self._body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._is_answered = True
        await self._send(message)
