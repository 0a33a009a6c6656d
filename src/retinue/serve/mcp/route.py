"""The SDK's streamable HTTP transport, as a route."""

from contextvars import Context
from functools import partial

import trio
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp, Receive, Scope, Send

from retinue.actors.signal import Signal
from retinue.serve.exchange import MAX_BODY
from retinue.serve.mcp.tools import server_for
from retinue.serve.operations import Call, Operation
from retinue.supervisor import Supervisor

_LAST_ANSWERS = 2.0  # seconds for callers to hear that a shutdown has ended their calls


class _Sessions:
    """A supervisor's service, since an app that is mounted in another has no lifespan.

    Sessions are for clients from before 2026, which cancel a call by a second request.
    """

    def __init__(self) -> None:
        self._manager: StreamableHTTPSessionManager | None = None
        self._ready = trio.Event()
        self._serving = trio.CancelScope(shield=True)
        self._requests = 0
        self._answered = Signal()

    async def handle(self, s: Supervisor, scope: Scope, receive: Receive, send: Send) -> None:
        if self._manager is None:
            manager = StreamableHTTPSessionManager(server_for(s), max_request_body_size=MAX_BODY)
            # It outlives this request, and so must not stay in its trace.
            Context().run(s._root.nursery.start_soon, self._serve, manager)
            self._manager = manager
        self._requests += 1
        try:
            await self._ready.wait()
            await self._manager.handle_request(scope, receive, send)
        finally:
            self._requests -= 1
            self._answered.notify()

    async def _serve(self, manager: StreamableHTTPSessionManager) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._end_with_supervisor)
            with self._serving:
                async with manager.run():
                    self._ready.set()
                    await trio.sleep_forever()

    async def _end_with_supervisor(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(_LAST_ANSWERS, shield=True):
                while self._requests:
                    await self._answered.wait()
            self._serving.cancel()


async def mcp(call: Call) -> ASGIApp:
    return partial(call.hosting._root.service(_Sessions).handle, call.supervisor)


# With no GET, no client holds a stream open for news that would never come.
OPERATIONS = [
    Operation(method, "/mcp", mcp, checks_origin=True, is_documented=False)
    for method in ("POST", "DELETE")
]
