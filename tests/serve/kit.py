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
async def serving(s, token=TOKEN, **options):
    """Yields a client that has the token. `client.base_url` is the server's address."""
    server = Server(await trio.open_tcp_listeners(0, host="127.0.0.1"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(server.run, create_app(s, token=token, **options))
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


async def send(client, input, to="echo/1", **fields):
    """The path of the new handle."""
    response = await client.post(f"/agents/{to}/messages", json={"input": input, **fields})
    assert response.status_code == 202, response.text
    return f"/handles/{response.json()['handle']}"


async def settled(client, handle):
    return (await client.get(handle, params={"wait": 50})).json()


async def follow(client, handle, on_event=None, after=None):
    """All the (id, data) pairs of a handle's stream. `on_event` is awaited with each type."""
    headers = {} if after is None else {"Last-Event-ID": str(after)}
    events = []
    async with client.stream("GET", f"{handle}/events", headers=headers) as response:
        text = ""
        async for chunk in response.aiter_text():
            text += chunk
            for event in events_in(text)[len(events) :]:
                events.append(event)
                if on_event:
                    await on_event(event[1]["type"])
    return events


async def raw_request(client, path, *headers, body=b""):
    """A connection that has asked for `path`, and reads only if the test does."""
    sock = trio.socket.socket()
    sock.setsockopt(trio.socket.SOL_SOCKET, trio.socket.SO_RCVBUF, 4096)
    await sock.connect(("127.0.0.1", client.base_url.port))
    stream = trio.SocketStream(sock)
    name = "Authorization" if "Authorization" in client.headers else "Cookie"
    token = f"{name}: {client.headers[name]}"
    method, length = ("POST", [f"Content-Length: {len(body)}"]) if body else ("GET", [])
    head = [f"{method} {path} HTTP/1.1", "Host: x", token, *length, *headers, "", ""]
    await stream.send_all("\r\n".join(head).encode() + body)
    return stream


async def until(client, handle, event_type):
    """Follow a handle until it has had such an event, and then leave."""
    async with await raw_request(client, f"{handle}/events") as stream:
        seen = b""
        while f'"type":"{event_type}"'.encode() not in seen:
            chunk = await stream.receive_some()
            assert chunk, seen
            seen += chunk
