"""The SDK's streamable HTTP transport, as a route."""

from contextvars import Context

import trio
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp

from retinue.runtime.supervisor import Supervisor
from retinue.serve.exchange import MAX_BODY
from retinue.serve.mcp.tools import server_for
from retinue.serve.operations import Call, Operation


class _Sessions:
    """A supervisor's service. An app that is mounted in another has no lifespan to run it in.

    Sessions are for clients from before 2026, which cancel a call by a second request.
    """

    def __init__(self) -> None:
        self._manager: StreamableHTTPSessionManager | None = None
        self._ready = trio.Event()

    async def app(self, s: Supervisor) -> ASGIApp:
        if self._manager is None:
            manager = StreamableHTTPSessionManager(server_for(s), max_request_body_size=MAX_BODY)
            # It outlives this request, and so must not stay in its trace.
            Context().run(s._root.nursery.start_soon, self._run, manager)
            self._manager = manager
        await self._ready.wait()
        return self._manager.handle_request

    async def _run(self, manager: StreamableHTTPSessionManager) -> None:
        try:
            async with manager.run():
                self._ready.set()
                await trio.sleep_forever()
        finally:
            self._ready.set()


async def mcp(call: Call) -> ASGIApp:
    root = call.supervisor._open_hosting()._root
    return await root.service(_Sessions).app(call.supervisor)


# With no GET, no client holds a stream open for news that would never come.
OPERATIONS = [Operation(method, "/mcp", mcp, is_documented=False) for method in ("POST", "DELETE")]
