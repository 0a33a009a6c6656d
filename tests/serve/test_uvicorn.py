"""The app mounted in FastAPI, under the real `uvicorn` command, on asyncio and on uvloop."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
import pytest
import trio

from retinue import Supervisor
from tests.serve.kit import BEARER, client_for, events_in, follow, send, settled
from tests.serve.test_mcp import ask, connected, pytestmark  # noqa: F401
from tests.serve.users import JSON

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX: SIGTERM and uvloop")

# The command, with a shorter grace for the requests that are open when it stops.
UVICORN = """
import sys, uvicorn, retinue.serve.exchange as exchange
exchange.STOP_GRACE = float(sys.argv.pop(1))
uvicorn.main()
"""


@contextmanager
def uvicorn(folder, *flags, app="app", grace=0.3, store=None):
    """Yields the process, its URL and its log."""
    command = [sys.executable, "-c", UVICORN, str(grace), f"tests.serve.web_app:{app}", *flags]
    environment = os.environ | ({"STORE": store} if store else {})
    with (log := folder / "uvicorn.log").open("w") as file:
        process = subprocess.Popen(
            [*command, "--port", "0", "--no-access-log"],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=file,
            stderr=file,
        )
    try:
        while not (found := re.search(r"running on (\S+)", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        yield process, found[1], log
    finally:
        process.kill()
        process.wait()


def complaints(log):
    return [line for line in log.read_text().splitlines() if not line.startswith("INFO:")]


@pytest.fixture(
    scope="module",
    params=[("asyncio", "h11"), pytest.param(("uvloop", "httptools"), marks=posix)],
    ids="-".join,
)
def server(request, tmp_path_factory):
    flags = "--loop", request.param[0], "--http", request.param[1], "--root-path", "/edge"
    with uvicorn(tmp_path_factory.mktemp("uvicorn"), *flags) as (_, url, log):
        yield url, log


@pytest.fixture
def url(server):
    url, log = server
    before = len(complaints(log))
    yield url
    assert complaints(log)[before:] == []


@asynccontextmanager
async def signed_in(url, name):
    options = {"headers": JSON, "trust_env": False, "timeout": 60}
    async with httpx2.AsyncClient(base_url=f"{url}/ai", **options) as client:
        await client.post(f"{url}/sign-in/{name}")
        yield client


async def until_busy(client, **counts):
    with trio.fail_after(30):
        while (await client.get(client.base_url.join("/busy"))).json() != counts:
            await trio.sleep(0.02)


async def test_a_signed_in_user_sends_follows_and_approves(url):
    async with signed_in(url, "ada") as ada, signed_in(url, "bob") as bob:
        result = (await settled(ada, await send(ada, "who", "desk/a%2Fb")))["result"]
        assert result["response"] == 'Got: {"who":"ada","via":"FastAPI"}'
        handle = await send(ada, "confirm", "desk/a%2Fb")

        async def approve(type):
            if type == "approval_requested":  # So no middleware has held the stream back.
                assert (await bob.get(handle)).status_code == 404
                [request] = (await ada.get("/approvals")).json()
                await ada.post(f"/approvals/{request['id']}", json={"allow": True})

        events = [event for _, event in await follow(ada, handle, approve)]
        assert "".join(e["text"] for e in events if e["type"] == "text_delta") == "Got: confirmed"
        assert (await ada.get("/openapi.json")).json()["servers"] == [{"url": "/edge/ai"}]
        bob.cookies.clear()
        refused = await bob.get("/approvals", headers={"Origin": "https://shop.example"})
        assert refused.status_code == 401
        assert refused.headers["access-control-allow-origin"] == "https://shop.example"
    async with client_for(f"{url}/ai") as operator:
        assert len((await operator.get("/agents/desk/ada%2Fa%2Fb/messages")).json()) == 8
        assert (await operator.post("/agents/desk/1/clear", json=["x" * 2**24])).status_code == 413


async def test_a_client_that_leaves_ends_its_request_and_not_its_turn(url):
    async with signed_in(url, "cy") as cy, trio.open_nursery() as nursery:
        handle = await send(cy, "nap", "desk/1")
        async with trio.open_nursery() as readers:
            readers.start_soon(follow, cy, handle)
            readers.start_soon(settled, cy, handle)
            await until_busy(cy, tools=1, requests=2)
            readers.cancel_scope.cancel()
        await until_busy(cy, tools=1, requests=0)
        nursery.start_soon(follow, cy, handle)
        await cy.delete(handle)
        assert (await settled(cy, handle))["error"]["code"] == "ABORTED"
        await until_busy(cy, tools=0, requests=0)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_client_calls_and_cancels(url, mode):
    async with signed_in(url, "di") as di, connected(di, mode) as mcp:
        assert (await ask(mcp, "who", "desk"))["response"] == 'Got: {"who":"di","via":"FastAPI"}'
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, mcp, "nap", "desk")
            await until_busy(di, tools=1, requests=1)
            nursery.cancel_scope.cancel()
        await until_busy(di, tools=0, requests=0)


async def mcp_call(client, key):
    """One call in the protocol of 2026, in which to hang up is to cancel."""
    version = "2026-07-28"
    meta = {"protocolVersion": version, "clientCapabilities": {}}
    params = {"name": "desk", "arguments": {"message": "confirm", "conversation": key, "key": key}}
    params["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in meta.items()}
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": "tools/call", "Mcp-Name": "desk"}
    headers["Accept"] = "application/json, text/event-stream"
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return await client.post("/mcp", content=json.dumps(message), headers=headers)


@posix
@pytest.mark.parametrize("ended_by", ["the app", "uvicorn's timeout"])
async def test_sigterm_ends_open_requests_and_leaves_their_turns_to_the_next(tmp_path, ended_by):
    store, got = f"sqlite:///{tmp_path}/agents.db", {}
    is_ours = ended_by == "the app"
    flags, grace = ([], 0.3) if is_ours else (["--timeout-graceful-shutdown", "1"], 600)

    async def keep(name, request, *arguments):
        try:
            got[name] = await request(*arguments)
        except httpx2.TransportError:
            got[name] = None

    with uvicorn(tmp_path, *flags, grace=grace, store=store) as (process, url, log):
        async with signed_in(url, "ada") as ada, trio.open_nursery() as nursery:
            handle = await send(ada, "confirm", "desk/1")
            message = {"id": "m", "role": "user", "content": "nap"}
            run = {"threadId": "3", "runId": "r", "messages": [message]}
            nursery.start_soon(keep, "stream", ada.get, f"{handle}/events")
            nursery.start_soon(keep, "wait", ada.get, f"{handle}?wait=600")
            nursery.start_soon(keep, "mcp", mcp_call, ada, "2")
            nursery.start_soon(
                keep, "ag-ui", lambda: ada.post("/ag-ui/desk", json=run, headers=BEARER)
            )
            await until_busy(ada, tools=1, requests=4)
            while len((await ada.get("/approvals")).json()) < 2:
                await trio.sleep(0.02)
            process.terminate()
        await trio.to_thread.run_sync(process.wait, 30)
    assert "Application shutdown complete." in log.read_text()
    if is_ours:
        assert complaints(log) == []
        assert events_in(got["stream"].text)[-1][1]["type"] == "approval_requested"
        assert (got["wait"].status_code, got["wait"].headers["retry-after"]) == (503, "1")
    async with Supervisor(store=store) as s:
        assert len(await s.approvals()) == 2
        assert await s.address("desk", "3").clear() == 1


@posix
async def test_served_by_itself_it_answers_the_lifespan_and_says_what_is_missing(tmp_path):
    with uvicorn(tmp_path, "--lifespan", "on", app="agents") as (process, url, log):
        async with client_for(url) as client:
            response = await client.get("/healthz")
        process.terminate()
        await trio.to_thread.run_sync(process.wait, 30)
    assert response.status_code == 503
    assert "has not opened its Supervisor" in response.text
    assert "Application shutdown complete." in log.read_text()
    assert complaints(log) == []
