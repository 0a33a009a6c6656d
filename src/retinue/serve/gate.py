"""The bearer token."""

import hmac
import re
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_address
from urllib.parse import quote, urlsplit

import attrs
import trio
from starlette.datastructures import Headers
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retinue.actors.traces import trace_in, within
from retinue.checks import invalid, shown
from retinue.errors import RetinueError
from retinue.messages.secrets import Secret
from retinue.serve.responses import refusal

_FITS_A_HEADER = re.compile(r"[!-~]+")


class Token:
    def __init__(self, value: str, name: str = "The token") -> None:
        if not (isinstance(value, str) and _FITS_A_HEADER.fullmatch(value)):
            raise invalid(
                f"{name} must be ASCII text that is not empty and has no spaces, such as "
                "secrets.token_urlsafe() makes."
            )
        self._secret = Secret(value)  # errors leave it out for as long as this lives
        self._digest = sha256(value.encode()).digest()

    def is_in(self, authorization: str) -> bool:
        """Digests are compared, so that the time taken does not even show the token's length."""
        scheme, _, given = authorization.partition(" ")
        matches = hmac.compare_digest(sha256(given.strip().encode()).digest(), self._digest)
        return matches and scheme.lower() == "bearer"


# FOLD: One request's traffic: its body is read first, and its work ends when its client leaves.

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


# FOLD: What every request passes through: its origin, the token, its body's limits, and its trace.

_NO_TOKEN = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
_FOREIGN = (
    "This route refuses the pages of other sites, and the request's Origin is one. To allow it, "
    "name it in `retinue serve --origin`, or in create_app(origins=[...])."
)
_NOT_TRIO = (
    "Retinue's app runs on trio, and this server runs asyncio. Serve it with "
    "hypercorn.trio.serve or `retinue serve`, or call agents from your own routes with "
    "retinue.bridge.Bridge."
)


class Origins:
    """The web pages that may call a route. A client that is no browser sends no `Origin`."""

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

    def admit(self, headers: Headers) -> bool:
        host = headers.get("host", "")
        return all(self._admits(_site_of(each), host) for each in headers.getlist("origin"))

    def _admits(self, site: tuple[str, str, int | None] | None, host: str) -> bool:
        """A page that points its own name at this server also sends that name as `Host`.

        So the two being equal counts only for a host that DNS has no say in.
        """
        if site is None or site in self._named:
            return site is not None
        scheme, name, _ = site
        return site == _site_of(f"{scheme}://{host}") and (name == "localhost" or _is_ip(name))


def _site_of(origin: str) -> tuple[str, str, int | None] | None:
    """The scheme, host and port, or `None` for text that is no origin, such as `null`."""
    with suppress(ValueError):
        url = urlsplit(origin)
        is_bare = not (url.path.strip("/") or url.query or url.fragment or {*"@*"} & {*url.netloc})
        if url.scheme and url.hostname and is_bare:
            return url.scheme, url.hostname, url.port or {"http": 80, "https": 443}.get(url.scheme)
    return None


def _is_ip(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _is_among(routes: list[Route], scope: Scope) -> bool:
    return any(route.matches(scope)[0] is not Match.NONE for route in routes)


@attrs.frozen(eq=False)
class Gate:
    """Guards every path but those of the `public` routes. No body is kept without the token."""

    _app: ASGIApp
    _token: Token
    _public: list[Route]
    _origins: Origins
    _checking_origin: list[Route]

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
            if not self._origins.admit(headers) and _is_among(self._checking_origin, scope):
                raise RetinueError(_FOREIGN, code="FOREIGN_ORIGIN")
            if self._token.is_in(headers.get("authorization", "")):
                await exchange.read_body()
            elif not _is_among(self._public, scope):
                raise RetinueError(_NO_TOKEN, code="UNAUTHORIZED")
        except RetinueError as error:
            await exchange.skip_body()
            await exchange.run(refusal(error))
            return
        trace = trace_in(headers) if "traceparent" in headers else None
        work = exchange.run(self._app)
        await (work if trace is None else within(trace, work))
