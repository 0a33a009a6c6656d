"""A supervisor's HTTP clients."""

import ssl
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import httpx2

from retinue.models.http.endpoint import Route, trusting

# A client's work grows with the square of its connections, so there are many small clients.
STREAMS_PER_CLIENT = 16

_LIMITS = httpx2.Limits(
    max_connections=None, max_keepalive_connections=STREAMS_PER_CLIENT, keepalive_expiry=30
)


class Connections:
    """Lends clients, and makes another whenever all are full."""

    def __init__(self) -> None:
        self._clients: list[httpx2.AsyncClient] = []
        # A client is listed once for each further stream that it can take.
        self._free: defaultdict[Route, list[httpx2.AsyncClient]] = defaultdict(list)

    @contextmanager
    def client(self, route: Route) -> Iterator[httpx2.AsyncClient]:
        free = self._free[route]
        if not free:
            self._clients.append(_new_client(route))
            free += self._clients[-1:] * STREAMS_PER_CLIENT
        client = free.pop()
        try:
            yield client
        finally:
            free.append(client)

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()


def _new_client(route: Route) -> httpx2.AsyncClient:
    context = trusting(route.ca_bundle) if route.ca_bundle else _default_context(route.tls)
    try:
        return httpx2.AsyncClient(verify=context, proxy=route.proxy, limits=_LIMITS)
    except (ImportError, ValueError) as error:
        raise httpx2.UnsupportedProtocol(f"the proxy setting is unusable: {error}") from None


@cache
def _default_context(tls: bool) -> ssl.SSLContext:
    """Loading certificates is slow. Plain HTTP gets a context that trusts none."""
    return httpx2.create_ssl_context() if tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
