"""HTTP servers that misbehave."""

import gzip
import logging

import pytest
import trio

from retinue import MCP, Supervisor
from tests.agents.kit import aborted
from tests.support.server import Response, json_response, serve, sse
from tests.tools.mcp.kit import caller, order, servers, until, use

pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "site", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
}


def site(fault):
    """A server that shakes hands and lists a tool. `fault` answers calls and cancellations."""

    def answer(request):
        method, reply = request.json["method"], {"jsonrpc": "2.0", "id": request.json.get("id")}
        if method in ("tools/call", "notifications/cancelled"):
            return fault() if callable(fault) else fault
        if method in RESULTS:
            return json_response(200, reply | {"result": RESULTS[method]})
        if reply["id"] is None:
            return Response(status=202)
        return json_response(200, reply | {"error": {"code": -32601, "message": "No such method"}})

    return serve(answer)


def got(server, method):
    return sum(request.json["method"] == method for request in server.requests)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (json_response(401, {"error": "expired"}), "HTTP 401"),
        (Response(b"<html>", 504, "text/html"), "HTTP 504 Scripted. The outcome is unknown"),
        (
            json_response(500, {"jsonrpc": "2.0", "id": 1, "error": {"code": 1, "message": "Oh"}}),
            "error: Oh",
        ),
    ],
)
async def test_a_refused_call_says_why_and_is_not_sent_again(fault, said):
    async with site(fault) as server, Supervisor() as s:
        result = await use(s.spawn(caller(MCP(url=server.url))), "pay")
        assert result.is_error and said in result.content
        assert (got(server, "tools/call"), servers(s)[0].restarts) == (1, 0)


@pytest.mark.parametrize(
    "fault",
    [
        sse("{made-up-header"),
        Response(status=307, headers={"location": "/made-up-path/moved?k=made-up-query"}),
    ],
)
async def test_no_secret_reaches_the_logs_of_the_sdk_or_its_client(fault, caplog):
    caplog.set_level(logging.INFO)
    async with site(fault) as server, Supervisor() as s:
        url = f"{server.url}/made-up-path/mcp?k=made-up-query"
        agent = s.spawn(caller(MCP(url=url, headers={"X-Team": "made-up-header"})))
        result = await use(agent, "pay")
    assert result.is_error and "[redacted]" in caplog.text
    assert "made-up" not in result.content + caplog.text


async def test_a_server_that_hangs_on_cancellations_too_holds_up_no_abort():
    released = trio.Event()

    async def hang():
        await released.wait()
        return Response(status=202)

    async with site(hang) as server, Supervisor() as s:
        shared = MCP(url=server.url)
        handles = [s.spawn(caller(shared)).send(order("pay")) for _ in range(3)]
        await until(lambda: got(server, "tools/call") == 3)
        for handle in handles:
            handle.cancel()
            await aborted(handle)
        released.set()
        await until(lambda: got(server, "notifications/cancelled") == 3)  # so none was given up


@pytest.mark.parametrize("status", [200, 500])
async def test_an_answer_past_the_limit_tells_the_model_why(status):
    body = gzip.compress(b" " * (64 * 2**20 + 1), compresslevel=1)
    answer = Response(body, status, "application/json", {"content-encoding": "gzip"})
    async with site(answer) as server, Supervisor() as s:
        result = await use(s.spawn(caller(MCP(url=server.url))), "pay")
    assert result.is_error and "over 64 MiB" in result.content and "unknown" in result.content
    assert got(server, "tools/call") == 1
