"""The SDK's transport for the MCP server, and the sessions that it keeps.

Sessions are for clients from before 2026, which cancel a call by a second request. All callers
share the SDK's limit on them, so a user who opens too many loses their own oldest.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from contextvars import Context
from typing import Any

import trio
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel import Server
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from retinue.actors.root import Root
from retinue.actors.tasks import Signal
from retinue.serve.callers import Caller
from retinue.serve.exchange import MAX_BODY

MAX_SESSIONS = 10_000
MAX_SESSIONS_OF_A_USER = 100

_OPENING_TIMEOUT = 5.0
_SHUTDOWN_GRACE = 2.0  # Callers get this many seconds to hear that a shutdown ended their calls.


class Sessions:
    """Runs the SDK's session manager from the first request until the supervisor ends.

    It is a service of the supervisor because an app that is mounted in another has no lifespan.
    """

    def __init__(self) -> None:
        self._manager: StreamableHTTPSessionManager | None = None
        self._ready = trio.Event()
        self._serving = trio.CancelScope(shield=True)
        self._answered = Signal()
        self._requests: Counter[str | None] = Counter()  # These are under way, by their session.
        # This has each user's session with their name, the one that was last used at the end.
        self._owners: OrderedDict[str, str] = OrderedDict()

    def start(self, root: Root, make_server: Callable[[], Server[Any]]) -> None:
        """Start the manager, unless it has been started."""
        if self._manager is None:
            manager = StreamableHTTPSessionManager(
                make_server(), max_request_body_size=MAX_BODY, max_sessions=MAX_SESSIONS
            )
            # The task outlives this request, so it must not inherit the request's trace.
            Context().run(root.nursery.start_soon, self._serve, manager)
            self._manager = manager

    async def handle(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        assert self._manager is not None
        # The SDK lets only the scope's user go on with a session that this user opened.
        identity = AccessToken(token="", client_id=ascii([caller.name, caller.operator]), scopes=[])
        scope = {**scope, "user": AuthenticatedUser(identity)}
        session, answering = Headers(scope=scope).get(MCP_SESSION_ID_HEADER), trio.CancelScope()

        async def note_session(message: Message) -> None:
            is_success = message.get("status") == 200
            if is_success and (id := Headers(raw=message["headers"]).get(MCP_SESSION_ID_HEADER)):
                if session is None:
                    # The SDK drops a session whose opening request is cancelled, and a client may
                    # hang up as soon as it has its answer.
                    answering.shield, answering.relative_deadline = True, _OPENING_TIMEOUT
                if scope["method"] == "DELETE":
                    self._owners.pop(id, None)
                elif not caller.operator:
                    await self._note_use(id, caller.name, scope)
            await send(message)

        self._requests[session] += 1
        try:
            await self._ready.wait()
            with answering:
                await self._manager.handle_request(scope, receive, note_session)
        finally:
            self._requests[session] -= 1
            if not self._requests[session]:
                del self._requests[session]
            self._answered.notify()

    async def _note_use(self, session: str, user: str, scope: Scope) -> None:
        """Put a session last. If it is new, end the user's idle ones that are past their share."""
        is_new = self._owners.pop(session, None) is None
        self._owners[session] = user
        if not is_new:
            return
        if len(self._owners) > MAX_SESSIONS:  # The SDK does not say when a session expires.
            self._owners.popitem(last=False)
        theirs = [id for id, owner in self._owners.items() if owner == user]
        ended = [id for id in theirs[:-MAX_SESSIONS_OF_A_USER] if id not in self._requests]
        for id in ended:
            del self._owners[id]
        for id in ended:
            await self._end(id, scope)

    async def _end(self, session: str, scope: Scope) -> None:
        """The SDK ends a session only at its client's request, so this makes one."""

        async def receive() -> Message:
            return {"type": "http.request"}

        async def send(message: Message) -> None:
            pass

        assert self._manager is not None
        headers = [(MCP_SESSION_ID_HEADER.encode(), session.encode())]
        request = {**scope, "method": "DELETE", "headers": headers}
        await self._manager.handle_request(request, receive, send)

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
            with trio.move_on_after(_SHUTDOWN_GRACE, shield=True):
                while self._requests:
                    await self._answered.wait()
            self._serving.cancel()
