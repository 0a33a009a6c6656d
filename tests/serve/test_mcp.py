"""The official client, in both eras of the protocol, and Retinue's own `MCP`."""

import json
import re
from contextlib import asynccontextmanager

import pytest
import trio
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from retinue import (
    MCP,
    Agent,
    Hooks,
    Limits,
    ModelFailure,
    RetinueError,
    Supervisor,
    Team,
    ToolFatalError,
    subagent,
    tool,
)
from retinue.serve import create_app, server
from retinue.serve.exchange import MAX_BODY
from retinue.serve.mcp_sessions import Sessions
from retinue.stores import ops
from retinue.testing import ScriptedModel, call
from tests.serve.kit import BEARER, raw_request, serving

# The SDK returns from inside its loop over an HTTP response, which drops httpx2's generators.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")


@asynccontextmanager
async def connected(client, mode, **options):
    transport = streamable_http_client(
        f"{client.base_url}".rstrip("/") + "/mcp", http_client=client
    )
    with trio.fail_after(60):
        async with Client(transport, mode=mode, **options) as mcp:
            yield mcp


@pytest.fixture(params=["auto", "legacy"])
def connect(request, client):
    return lambda: connected(client, request.param)


def host(s, script, kind="lead", **options):
    model = ScriptedModel(script)
    s.host(kind, lambda id: Agent(model, **options))
    return model


def recite(request):
    return " ".join(message.text for message in request.messages if message.role == "user")


async def ask(mcp, message, name="lead", **arguments):
    result = await mcp.call_tool(name, {"message": message, **arguments})
    assert not result.is_error, result.content
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def test_a_team_file_describes_its_tools_and_types_their_answers(s, connect):
    output = {"type": "object", "properties": {"n": {"type": "integer"}}}
    agents = {"counter": {"description": "Counts.", "output": output}, "plain": {}}
    Team.load({"version": 1, "agents": agents}, model=ScriptedModel(['{"n": 3}'])).host(s)
    async with connect() as mcp:
        tools = (await mcp.list_tools()).tools
        answer = await ask(mcp, "Count.", "counter")
    described = {tool.name: tool.description for tool in tools}
    assert described == {"counter": "Counts.", "plain": "The agent plain."}
    assert tools[0].input_schema["required"] == ["message"]
    assert answer["response"] == {"n": 3}


async def test_a_conversation_goes_on_only_when_it_is_named(s, connect):
    host(s, recite)
    async with connect() as mcp:
        conversation = (await ask(mcp, "One."))["conversation"]
        assert (await ask(mcp, "Two.", conversation=conversation))["response"] == "One. Two."
        assert (await ask(mcp, "Three.", conversation=""))["response"] == "Three."
    assert len(await s.address("lead", conversation).history()) == 4


async def test_a_key_runs_a_turn_once(s, connect):
    model = host(s, recite)
    async with connect() as mcp:
        assert await ask(mcp, "Pay.", key="k") == await ask(mcp, "Pay.", key="k")
    assert len(model.requests) == 1


async def test_a_kind_of_any_text_has_a_valid_name_of_its_own(s, connect):
    kinds = ["a b", "a/b", "a_b", "客服", "", "x" * 100, "x" * 101]
    for kind in kinds:
        host(s, [f"I am {kind}"], kind)
    async with connect() as mcp:
        tools = (await mcp.list_tools()).tools
        answers = [(await ask(mcp, "Who?", tool.name))["response"] for tool in tools]
    assert answers == [f"I am {kind}" for kind in kinds]
    assert all(re.fullmatch(r"[\w-]{1,64}", tool.name, re.ASCII) for tool in tools)


async def test_progress_names_the_work_and_an_approval_but_nothing_that_was_said(s, connect):
    @tool(approval=True)
    async def pay(account: str) -> str:
        return "secret result"

    model = ScriptedModel([["secret text", call("pay", account="secret")], "Paid."])
    clerk = subagent(Agent(model, name="clerk", tools=[pay]), description="Pays.")
    host(s, [call("clerk", task="secret"), "Done."], tools=[clerk], hooks=Hooks(approve="defer"))
    news = []

    async def note(progress, total, message):
        news.append((progress, message))
        if "approval" in message:
            assert await s.decide(message.rpartition(" ")[2], True)

    async with connect() as mcp:
        result = await mcp.call_tool(
            "lead", {"message": "Go.", "conversation": "c"}, progress_callback=note
        )
    assert news[:3] == [
        (1, "lead/c started"),
        (2, "lead/c is calling clerk"),
        (3, "clerk#1 started"),
    ]
    assert result.structured_content == {"response": "Done.", "conversation": "c"}
    assert "secret" not in repr((news, result))


async def test_cancelling_a_call_aborts_its_turn(s, connect):
    started = trio.Event()

    async def wait() -> None:
        started.set()
        await trio.sleep_forever()

    host(s, [call("wait"), "Next."], tools=[wait])
    async with connect() as mcp:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mcp.call_tool, "lead", {"message": "Go.", "conversation": "c"})
            await started.wait()
            nursery.cancel_scope.cancel()
        assert (await ask(mcp, "And?", conversation="c"))["response"] == "Next."
    assert "aborted" in (await s.address("lead", "c").history())[2].results[0].content


async def test_failures_are_error_results(s, connect, monkeypatch):
    async def explode() -> None:
        raise ToolFatalError("No database.")

    async def error(mcp, **arguments):
        result = await mcp.call_tool("lead", {"message": "Go.", "conversation": "c", **arguments})
        assert result.is_error
        return result.content[0].text

    model = ScriptedModel([["secret", call("explode")]])
    child = subagent(Agent(model, name="child", tools=[explode]), description="Fails.")
    host(s, [ModelFailure("Down.", status=500), call("child", task="secret")], tools=[child])
    async with connect() as mcp:
        assert await error(mcp) == (
            "FAILURE: The agent failed (model failure, HTTP 500): Down.\nconversation: c"
        )
        assert await error(mcp) == "TOOL_FATAL_ERROR: ToolFatalError: No database.\nconversation: c"
        assert "$.message" in await error(mcp, message=7)
        assert "`thread`" in await error(mcp, thread="t")
        monkeypatch.setattr(ops, "INBOX_CAPACITY", 0)
        assert (await error(mcp)).startswith("MAILBOX_FULL")
        with pytest.raises(MCPError, match="no tool 'other'"):
            await mcp.call_tool("other", {"message": "Go."})


async def test_an_early_stop_is_said_beside_the_answer(s, connect):
    host(s, [["So far.", call("missing")]], limits=Limits(max_steps=1))
    async with connect() as mcp:
        assert (await ask(mcp, "Go."))["stopped"] == "max-steps"


async def test_an_agent_uses_the_server_through_mcp(s, client):
    host(s, recite, "front desk")

    def script(request):
        name, last = request.tools[0].name, request.messages[-1]
        if not last.results:
            return call(name, message="One.")
        answer = json.loads(last.results[0].content)
        if answer["response"] == "One.":
            return call(name, message="Two.", conversation=answer["conversation"])
        return answer["response"]

    remote = MCP(url=str(client.base_url.join("/mcp")), headers=BEARER)
    agent = s.spawn(Agent(ScriptedModel(script), tools=[remote]))
    assert (await agent.ask("Go.")).response == "One. Two."


@pytest.mark.parametrize("version", ["2025-06-18", "2026-07-28"])
async def test_a_caller_that_stops_reading_holds_up_nobody_and_is_dropped(
    s, client, monkeypatch, version
):
    monkeypatch.setattr(server, "WRITE_TIMEOUT", 1)
    host(s, lambda request: "x" * int(request.messages[-1].text))
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    params = {"name": "lead", "arguments": {"message": "5000000", "conversation": "c"}}
    if version < "2026":
        info = {"name": "test", "version": "1"}
        hello = {"protocolVersion": version, "capabilities": {}, "clientInfo": info}
        opened = await client.post("/mcp", json=rpc("initialize", hello), headers=headers)
        headers["Mcp-Session-Id"] = opened.headers["mcp-session-id"]
    else:
        meta = {"protocolVersion": version, "clientCapabilities": {}}
        params["_meta"] = {f"io.modelcontextprotocol/{name}": each for name, each in meta.items()}
        headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "lead"}
    lines = [f"{name}: {each}" for name, each in headers.items()]
    lines.append(f"Mcp-Protocol-Version: {version}")
    body = json.dumps(rpc("tools/call", params)).encode()
    async with await raw_request(client, "/mcp", *lines, body=body) as stalled:
        assert (await stalled.receive_some()).startswith(b"HTTP/1.1 200")
        async with connected(client, "auto") as mcp:
            assert (await ask(mcp, "2", conversation="c"))["response"] == "xx"
            while s._root.service(Sessions)._requests:
                await trio.sleep(0.05)
        assert sum([len(chunk) async for chunk in stalled]) < 10_000_000  # it has the text twice


def rpc(method, params):
    return {"jsonrpc": "2.0", "id": method, "method": method, "params": params}


async def test_requests_that_are_refused(client):
    client.headers["Accept"] = "application/json, text/event-stream"
    for method in "GET", "POST", "DELETE":
        response = await client.request(method, "/mcp", headers={"Authorization": "Bearer wrong"})
        assert response.status_code == 401
    assert (await client.get("/mcp")).status_code == 405
    assert (await client.post("/mcp", json={"method": 7})).status_code == 400
    assert (await client.post("/mcp", json={}, headers={"Mcp-Session-Id": "x"})).status_code == 404
    assert (await client.post("/mcp", content=b" " * (MAX_BODY + 1))).status_code == 413


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_shutdown_answers_a_waiting_call_and_keeps_its_turn(tmp_path, mode):
    @tool(approval=True)
    async def pay() -> None:
        pass

    store, leaving = f"sqlite:///{tmp_path}/agents.db", trio.Event()

    async def supervise(task_status):
        async with Supervisor(store=store) as s:
            host(s, [call("pay")], tools=[pay], hooks=Hooks(approve="defer"))
            task_status.started(s)
            await leaving.wait()

    async def note(progress, total, message):
        if "approval" in message:
            leaving.set()

    async with (
        trio.open_nursery() as nursery,
        serving(await nursery.start(supervise)) as client,
        connected(client, mode) as mcp,
    ):
        result = await mcp.call_tool("lead", {"message": "Pay."}, progress_callback=note)
    assert result.content[0].text.startswith("SUSPENDED")
    async with Supervisor(store=store) as s:
        assert len(await s.approvals()) == 1


@pytest.mark.parametrize(
    ("origin", "host_header", "status"),
    [
        (None, "agents.example", 200),
        ("http://127.0.0.1:8000", "127.0.0.1:8000", 200),
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("https://app.example", "127.0.0.1:8000", 200),  # through a proxy
        ("https://app.example", "app.example", 200),
        ("https://other.example", "127.0.0.1:8000", 403),
        ("http://other.example:8000", "other.example:8000", 403),  # its name was pointed here
        ("http://localhost.other.example", "localhost.other.example", 403),
        ("http://localhost:3000", "localhost:8000", 403),
        ("http://192.0.2.1:8000", "127.0.0.1:8000", 403),
        ("http://app.example", "app.example", 403),
        ("https://app.example:8443", "app.example:8443", 403),
        ("https://app.example.other.example", "app.example", 403),
        ("null", "127.0.0.1:8000", 403),
        ("http://[", "127.0.0.1:8000", 403),
        ("", "127.0.0.1:8000", 403),
    ],
)
async def test_only_a_page_of_this_server_or_of_a_named_site_may_call(
    s, origin, host_header, status
):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    hello["clientInfo"] = {"name": "page", "version": "1"}
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    async with serving(s, origins=["HTTPS://App.example:443/"]) as client:
        client.headers.update(
            {"Host": host_header} | ({} if origin is None else {"Origin": origin})
        )
        assert (await client.post("/mcp", json=body)).status_code == status
        assert (await client.get("/tree")).status_code == 200  # as the console asks, by any name


@pytest.mark.parametrize("method", ["POST", "DELETE", "GET"])
@pytest.mark.parametrize("authorization", [BEARER["Authorization"], "Bearer wrong"])
async def test_a_foreign_origin_is_refused_first_and_told_the_way_out(
    client, method, authorization
):
    headers = {"Origin": "https://other.example", "Authorization": authorization}
    response = await client.request(method, "/mcp", headers=headers)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (403, "FOREIGN_ORIGIN")
    assert "--origin" in error["message"]


@pytest.mark.parametrize(
    "origins",
    [
        "https://a.example",
        ["a.example"],
        ["*"],
        ["https://*.example"],
        ["https://a.example/b"],
        [1],
    ],
)
def test_what_is_no_origin_cannot_be_named(origins):
    with pytest.raises(RetinueError, match=r"https://example\.com"):
        create_app(Supervisor(), token="token", origins=origins)
