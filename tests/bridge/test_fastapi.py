"""The FastAPI example, served by uvicorn and read over a socket."""

import asyncio
import socket

import httpx2
import uvicorn

from examples import fastapi_chat
from retinue.testing import ScriptedModel, call, override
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

    monkeypatch.setattr(fastapi_chat, "query_database", query_for_ever)
    model = ScriptedModel([["Let me look. ", call("order_status", order=7)], ["Still ", "here."]])
    server = uvicorn.Server(uvicorn.Config(fastapi_chat.app, log_config=None, ws="none"))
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
