"""A bridge in FastAPI, served by uvicorn and read over a socket."""

import asyncio
import gc
import socket

import httpx2
import pytest
import uvicorn

from retinue.testing import ScriptedModel, call, override
from tests.bridge import chat_app
from tests.bridge.kit import on_asyncio


@on_asyncio
async def test_it_streams_a_turn_and_aborts_one_whose_client_leaves(monkeypatch):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def query_for_ever(order):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    monkeypatch.setattr(chat_app, "query_database", query_for_ever)
    model = ScriptedModel([["Let me look. ", call("order_status", order=7)], ["Still ", "here."]])
    server = uvicorn.Server(uvicorn.Config(chat_app.app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener, override(model):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chat/1"
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx2.AsyncClient(trust_env=False, timeout=30) as client:
            async with client.stream("POST", url, json={"text": "Where is order 7?"}) as response:
                pieces = response.aiter_text()
                assert await anext(pieces) == "Let me look. "
                await started.wait()
                await pieces.aclose()
            await cancelled.wait()
            assert (await client.post(url, json={"text": "Hello?"})).text == "Still here."
        server.should_exit = True
        await serving
    assert "aborted" in model.requests[1].messages[2].results[0].content


@pytest.mark.parametrize("writes", range(3))
@on_asyncio
async def test_a_client_that_stops_reading_and_then_leaves_aborts_its_turn(writes, monkeypatch):
    monkeypatch.setattr(chat_app, "query_database", lambda order: asyncio.Event().wait())
    incoming, written = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": b'{"text": "Hi"}'})

    async def send(message):
        if len(written) == writes:
            incoming.put_nowait({"type": "http.disconnect"})
            await asyncio.Event().wait()
        written.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/chat/1", "query_string": b""}
    app = chat_app.app
    with override(ScriptedModel([["One ", "two ", call("order_status", order=7)]])):
        async with chat_app.lifespan(app):
            s, handles = app.state.agents, []
            real = type(s.address("support", "1")).send
            monkeypatch.setattr(
                "retinue.bridge.AddressProxy.send",
                lambda *arguments: handles.append(real(*arguments)) or handles[-1],
            )
            gc.disable()  # which would close a forgotten generator, in its own time
            try:
                await app(scope | {"headers": headers}, incoming.get, send)
                assert [handle.cancel() for handle in handles] == [False]
            finally:
                gc.enable()
