"""An app on a free loopback port, and a client for it."""

import json
from contextlib import asynccontextmanager

import httpx2
import trio

from retinue.serve import create_app
from retinue.serve.server import Server

TOKEN = "a-token-for-the-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@asynccontextmanager
async def serving(s, token=TOKEN):
    """Yields a client that has the token. `client.base_url` is the server's address."""
    server = Server(create_app(s, token=token), await trio.open_tcp_listeners(0, host="127.0.0.1"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(server.run)
        async with client_for(server.url, token) as client:
            yield client
        nursery.cancel_scope.cancel()


def client_for(url, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx2.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False)


def events_in(text):
    """The (id, data) pairs of an event stream."""
    frames = [
        dict(line.split(": ", 1) for line in frame.split("\n"))
        for frame in text.split("\n\n")[:-1]
        if frame != ":"
    ]
    return [(int(f["id"]) if "id" in f else None, json.loads(f["data"])) for f in frames]
