"""What every request passes through: the token, the limits on its body, and its trace."""

from urllib.parse import quote

import attrs
import trio
from starlette.datastructures import Headers
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from retinue.actors.traces import trace_in, within
from retinue.checks import invalid
from retinue.errors import RetinueError
from retinue.serve.exchange import Exchange
from retinue.serve.refusals import refusal
from retinue.serve.token import Token

_NO_TOKEN = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
_NOT_TRIO = (
    "Retinue's app runs on trio, and this server runs asyncio. Serve it with "
    "hypercorn.trio.serve or `retinue serve`, or call agents from your own routes with "
    "retinue.bridge.Bridge."
)


@attrs.frozen(eq=False)
class Gate:
    """Guards every path but those of the `public` routes. No body is kept without the token."""

    _app: ASGIApp
    _token: Token
    _public: list[Route]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not trio.lowlevel.in_trio_task():
            if scope["type"] == "lifespan":
                await receive()
                await send({"type": "lifespan.startup.failed", "message": _NOT_TRIO})
            raise invalid(_NOT_TRIO)
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # Routes match the path as it was sent, so that %2F in an id is no separator.
        raw_path = scope.get("raw_path") or quote(scope["path"]).encode()
        scope = {**scope, "path": raw_path.decode("latin-1")}
        headers, exchange = Headers(scope=scope), Exchange(scope, receive, send)
        try:
            if self._token.is_in(headers.get("authorization", "")):
                await exchange.read_body()
            elif all(route.matches(scope)[0] is Match.NONE for route in self._public):
                raise RetinueError(_NO_TOKEN, code="UNAUTHORIZED")
        except RetinueError as error:
            await exchange.skip_body()
            await exchange.run(refusal(error))
            return
        trace = trace_in(headers) if "traceparent" in headers else None
        work = exchange.run(self._app)
        await (work if trace is None else within(trace, work))
