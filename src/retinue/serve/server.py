"""The HTTP server of `retinue serve`: hypercorn's trio connections, behind our own listeners.

Hypercorn shields its writes from cancellation, so one reader that stopped reading would keep its
memory for good and hold up a shutdown. Here a write has a time limit, and a cancel closes the
socket.
"""

import logging
from functools import partial

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp

WRITE_TIMEOUT = 60.0

_CHUNK = 2**16
_MAX_HEAD = 2**17  # This has room for the longest kind and id, escaped, and for headers.

_logger = logging.getLogger("retinue.serve")


class Server:
    """Serves an app until `stop()` has been called and the requests in progress have ended."""

    def __init__(self, listeners: list[trio.SocketListener]) -> None:
        self._listeners = listeners
        self._accepting = trio.CancelScope()
        self._context = WorkerContext(max_requests=None)
        self._config = Config()
        self._config.errorlog = _logger
        self._config.include_server_header = False
        self._config.h11_max_incomplete_size = _MAX_HEAD

    @property
    def url(self) -> str:
        host, port, *_ = self._listeners[0].socket.getsockname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def run(self, app: ASGIApp) -> None:
        connect = partial(self._connect, ASGIWrapper(app))  # type: ignore[arg-type]
        async with trio.open_nursery() as connections:
            with self._accepting:
                await trio.serve_listeners(connect, self._listeners, handler_nursery=connections)
            await self._context.terminated.set()

    def stop(self) -> None:
        """Stop listening, and close each connection as soon as it is idle."""
        self._accepting.cancel()

    async def _connect(self, app: ASGIWrapper, stream: trio.SocketStream) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_close_when_cancelled, stream)
            try:
                await TCPServer(app, self._config, self._context, {}, _TimedStream(stream))  # type: ignore[arg-type]
            except Exception:  # One connection's fault must not end the others.
                _logger.exception("A connection failed")
            nursery.cancel_scope.cancel()


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


class _TimedStream:
    """A stream that hangs up on a peer that takes nothing for `WRITE_TIMEOUT`."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    async def send_all(self, data: bytes) -> None:
        for start in range(0, len(data), _CHUNK):
            with trio.move_on_after(WRITE_TIMEOUT) as timeout:
                await self._stream.send_all(data[start : start + _CHUNK])
            if timeout.cancelled_caught:
                self._stream.socket.close()
                raise trio.BrokenResourceError
