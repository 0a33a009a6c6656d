"""The gate that every request passes before it reaches a route.

In order, the gate checks the request's origin and its token, reads its body within the limits, and
runs the app in the caller's trace. Three rules follow from doing this in one place:

- A path needs the token unless its route says otherwise, so an unknown path gives 401 too.
- No body is kept for a client without the token, and a handler never waits for a slow one.
- A handler is cancelled when its client leaves, so no route has to watch for that.
"""

import hmac
import re
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import attrs
import trio
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retinue.actors.traces import trace_in, within
from retinue.checks import invalid, shown
from retinue.errors import RetinueError
from retinue.messages.secrets import Secret
from retinue.serve.operations import Access, Route
from retinue.serve.responses import refusal

MAX_BODY = 16 * 2**20
# Decoding a body stalls every agent, and its cost depends on values more than on bytes.
MAX_VALUES = 1_000_000
BODY_TIMEOUT = 60.0

_SKIP_TIMEOUT = 5.0
_FITS_A_HEADER = re.compile(r"[!-~]+")

_NO_TOKEN = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
_FOREIGN_ORIGIN = (
    "This route refuses the pages of other sites, and the request's Origin is one. To allow it, "
    "name it in `retinue serve --origin`, or in create_app(origins=[...])."
)
_NOT_TRIO = (
    "Retinue's app runs on trio, and this server runs asyncio. Serve it with "
    "hypercorn.trio.serve or `retinue serve`, or call agents from your own routes with "
    "retinue.bridge.Bridge."
)


@attrs.frozen(eq=False)
class Gate:
    """An ASGI app that guards `app`, whose routes are `routes`."""

    _app: ASGIApp
    _routes: list[Route]
    _token: "Token"
    _origins: "Origins"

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
        headers, exchange = Headers(scope=scope), _Exchange(scope, receive, send)
        try:
            if self._authorize(scope, headers):
                await exchange.read_body()
        except RetinueError as error:
            await exchange.skip_body()
            await exchange.run(refusal(error))
            return
        trace = trace_in(headers) if "traceparent" in headers else None
        work = exchange.run(self._app)
        await (work if trace is None else within(trace, work))

    def _authorize(self, scope: Scope, headers: Headers) -> bool:
        """Whether the request has the token. Raises if the request may not pass at all."""
        if not self._origins.allow(headers) and self._route_has(Access.TOKEN_AND_ORIGIN, scope):
            raise RetinueError(_FOREIGN_ORIGIN, code="FOREIGN_ORIGIN")
        has_token = self._token.is_in(headers.get("authorization", ""))
        if not (has_token or self._route_has(Access.PUBLIC, scope)):
            raise RetinueError(_NO_TOKEN, code="UNAUTHORIZED")
        return has_token

    def _route_has(self, access: Access, scope: Scope) -> bool:
        return any(
            route.access is access and route.matches(scope)[0] is not Match.NONE
            for route in self._routes
        )


class Token:
    """The bearer token. `name` is what an error calls it."""

    def __init__(self, value: str, name: str = "The token") -> None:
        if not (isinstance(value, str) and _FITS_A_HEADER.fullmatch(value)):
            raise invalid(
                f"{name} must be ASCII text that is not empty and has no spaces, such as "
                "secrets.token_urlsafe() makes."
            )
        self._secret = Secret(value)  # Errors leave the value out for as long as this lives.
        self._digest = sha256(value.encode()).digest()

    def is_in(self, authorization: str) -> bool:
        """Whether the value of an `Authorization` header holds this token."""
        scheme, _, given = authorization.partition(" ")
        # Digests are compared, so that the time taken does not even show the token's length.
        matches = hmac.compare_digest(sha256(given.strip().encode()).digest(), self._digest)
        return matches and scheme.lower() == "bearer"


class Origins:
    """The sites whose pages may call a route that checks origins."""

    def __init__(self, named: Collection[str]) -> None:
        if isinstance(named, str) or not isinstance(named, Collection):
            raise invalid(f'origins is a list, as in ["https://example.com"], not {shown(named)}.')
        for each in named:
            if not (isinstance(each, str) and _site_of(each)):
                raise invalid(
                    "An origin is a scheme and a host, with any port, such as "
                    f"https://example.com:8443. {shown(each)} is not."
                )
        self._named = {_site_of(each) for each in named}

    def allow(self, headers: Headers) -> bool:
        """Whether every `Origin` is named here or is the server's own. Only browsers send one."""
        return all(
            site is not None and (site in self._named or _is_own(site, headers.get("host", "")))
            for site in map(_site_of, headers.getlist("origin"))
        )


class _Site(NamedTuple):
    scheme: str
    host: str
    port: int | None


def _site_of(origin: str) -> _Site | None:
    """The site that `origin` names, or `None` for text that is no origin, such as `null`."""
    with suppress(ValueError):
        url = urlsplit(origin)
        is_bare = not (url.path.strip("/") or url.query or url.fragment or {*"@*"} & {*url.netloc})
        if url.scheme and url.hostname and is_bare:
            port = url.port or {"http": 80, "https": 443}.get(url.scheme)
            return _Site(url.scheme, url.hostname, port)
    return None


def _is_own(site: _Site, host_header: str) -> bool:
    """Whether `site` is this server, under an address that DNS has no say in.

    A page that points its own name at this server sends that name as both `Origin` and `Host`, so
    for any other name it proves nothing that the two are equal.
    """
    if site.host != "localhost":
        try:
            ip_address(site.host)
        except ValueError:
            return False
    return site == _site_of(f"{site.scheme}://{host_header}")


class _Exchange:
    """The ASGI messages of one request and its response.

    Only this reads from the server. The app is given the whole body as one message, and after that
    hears only of a disconnect.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._body: bytes | None = b""  # It is `None` once the app has it.
        self._request_ended = self._response_ended = False
        self._disconnected = trio.Event()

    async def read_body(self) -> None:
        """Keep the body for the app. Raises if it is past a limit."""
        body = bytearray()
        with trio.move_on_after(BODY_TIMEOUT):
            while not self._request_ended:
                body += await self._next_chunk()
                if len(body) > MAX_BODY:
                    message = f"A request's body may have {MAX_BODY >> 20} MiB. Send less at once."
                    raise RetinueError(message, code="BODY_TOO_LARGE")
        if not self._request_ended:
            message = f"The request's body did not arrive within {BODY_TIMEOUT:g} seconds."
            raise RetinueError(f"{message} Send it again.", code="REQUEST_TIMEOUT")
        if sum(map(body.count, b",[{")) > MAX_VALUES:
            message = f"A request's body may have {MAX_VALUES:,} commas and opening brackets."
            raise RetinueError(f"{message} Send less at once.", code="BODY_TOO_LARGE")
        self._body = bytes(body)

    async def skip_body(self) -> None:
        """Discard the rest. A client that is cut off as it sends sees a reset, not the refusal."""
        with trio.move_on_after(_SKIP_TIMEOUT):
            while not self._request_ended:
                await self._next_chunk()

    async def run(self, app: ASGIApp) -> None:
        """Let `app` answer, and cancel it if the client leaves first."""
        if self._disconnected.is_set():
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._cancel_on_disconnect, nursery.cancel_scope)
            await app(self._scope, self._app_receive, self._app_send)
            nursery.cancel_scope.cancel()

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._disconnected.set()
        self._request_ended = not message.get("more_body")
        return bytes(message.get("body", b""))

    async def _cancel_on_disconnect(self, work: trio.CancelScope) -> None:
        # This also empties the server's queue, without which hypercorn cannot end a response.
        while not self._disconnected.is_set():
            await self._next_chunk()
        # A server also reports a disconnect when a response is complete.
        if not self._response_ended:
            work.cancel()

    async def _app_receive(self) -> Message:
        body, self._body = self._body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def _app_send(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._response_ended = True
        await self._send(message)
