"""What an MCP server may send, and how long it may take."""

import json
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from retinue import MCP, Agent, Limits, Supervisor
from retinue.testing import ScriptedModel, call
from tests.agents.kit import results
from tests.durable.kit import raises_code
from tests.limits.kit import KIB, MIB, answers, let_pass, until
from tests.support.server import Response, json_response, serve
from tests.tools.mcp.kit import offered

pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")  # the SDK's

UNCUT = Limits(max_result_chars=100 * MIB)
# Sizes are counted as the bytes arrive, so they are exact only to one read from the pipe.
READ = 64 * KIB
PROGRAM = Path(__file__).with_name("mcp_server.py")


def server(tools=1, per_page=1, **options):
    return MCP(command=[sys.executable, "-IS", PROGRAM, str(tools), str(per_page)], **options)


@pytest.mark.memory(640)
async def test_a_line_may_have_64_mib():
    (result,) = await answers(call("t0", line=64 * MIB), server(), limits=UNCUT)
    assert 64 * MIB - 100 < result.content.count("x") == len(result.content)


async def test_a_longer_line_fails_its_call_and_the_turn_goes_on(caplog):
    (result,) = await answers(call("t0", line=64 * MIB + 2 * READ), server())
    assert result.is_error and "outcome is unknown" in result.content
    assert "over 64 MiB" in caplog.text


def over_http(size, form, type):
    """A server whose one tool answers with a body of that size."""

    def respond(request):
        method, reply = request.json["method"], {"jsonrpc": "2.0", "id": request.json.get("id")}
        if "id" not in request.json:
            return Response(status=202)
        if method == "tools/call":
            result = {"content": [{"type": "text", "text": "FILL"}]}
            body = form % json.dumps(reply | {"result": result}).encode()
            fill = b"x" * (size - len(body) + len("FILL"))
            return Response(body.replace(b"FILL", fill), 200, type)
        if method == "tools/list":
            reply["result"] = {"tools": [{"name": "t0", "inputSchema": {"type": "object"}}]}
        elif method == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "sized", "version": "1"}}
            reply["result"] = about | {"protocolVersion": "2025-06-18"}
        else:
            reply["error"] = {"code": -32601, "message": "No such method"}
        return json_response(200, reply)

    return serve(respond)


@pytest.mark.parametrize(
    ("form", "type", "spare"),
    [(b"%b", "application/json", 0), (b"data: %b\n\n", "text/event-stream", len("data: \n\n"))],
    ids=["plain", "an event"],
)
@pytest.mark.memory(768)
@pytest.mark.parametrize("fits", [True, False])
async def test_an_answer_over_http_has_64_mib(form, type, spare, fits):
    async with over_http(64 * MIB + (0 if fits else spare + 1), form, type) as site:
        (result,) = await answers(call("t0"), MCP(url=site.url), limits=UNCUT)
    assert (result.is_error, result.content.count("x") > 64 * MIB - 100) == (not fits, fits)


@pytest.mark.parametrize(("tools", "per_page"), [(10_000, 5000), (1000, 1)])
async def test_a_list_has_10_000_tools_on_1_000_pages(tools, per_page):
    async with Supervisor() as s:
        assert await offered(s, server(tools, per_page)) == [f"t{n}" for n in range(tools)]
        with raises_code("MCP_UNAVAILABLE", "over 10,000 tools or 1,000 pages"):
            await offered(s, server(tools + 1, per_page))


@pytest.mark.parametrize(("type", "mib"), [("image/png", 5), ("application/pdf", 20)])
async def test_as_base64_an_image_has_5_mib_and_a_document_20(type, mib):
    calls = [call("t0", file=size, type=type) for size in (mib * MIB, mib * MIB + 4)]
    kept, left_out = await answers(calls, server())
    assert len(kept.files[0].data) == mib * MIB // 4 * 3
    assert not left_out.files and f"left out, because it is over {mib} MiB" in left_out.content


@pytest.mark.parametrize("length", [2000, 2001])
async def test_an_error_has_the_last_2_000_characters_of_stderr(length):
    said = "<".ljust(length - 1, "e") + ">"
    program = MCP(command=[sys.executable, "-ISc", f"raise SystemExit({said!r})"])
    async with Supervisor() as s:
        with raises_code("MCP_UNAVAILABLE") as caught:
            await offered(s, program)
    assert caught.value.__cause__.stderr == said[-2000:]


@pytest.mark.parametrize(("secret", "is_shown"), [("1234567", True), ("12345678", False)])
async def test_a_value_of_8_characters_is_blanked(secret, is_shown):
    program = MCP(command=["sh", "-c", 'echo "Bad: $KEY" >&2'], env={"KEY": secret})
    async with Supervisor() as s:
        with raises_code("MCP_UNAVAILABLE") as caught:
            await offered(s, program)
    said = caught.value.__cause__.stderr
    assert "Bad: " in said and (secret in said) == is_shown


async def held_up(clock, folder, method, seconds, limit):
    """The result of a call to a server that answers `method` after so many seconds."""
    tools = [server(cwd=folder, env={"HOLD": method})]
    async with Supervisor() as s:
        handle = s.spawn(Agent(ScriptedModel([call("t0"), "done"]), tools=tools)).send("Go")
        await until((folder / "held").exists)
        await let_pass(clock, seconds)
        await trio.testing.wait_all_tasks_blocked()
        (folder / "go").touch()
        if seconds < limit:  # the clock stands still, however long the server takes
            await until(lambda: handle.state != "running")
        clock.rate = 1
        return results((await handle.result()).turn.messages)[0]


@pytest.mark.parametrize(("seconds", "told"), [(299.9, "done"), (300.1, "after 300 seconds")])
async def test_a_call_has_300_seconds(mock_clock, tmp_path, seconds, told):
    assert told in (await held_up(mock_clock, tmp_path, "tools/call", seconds, 300)).content


async def test_connecting_may_take_60_seconds(mock_clock, tmp_path):
    assert (await held_up(mock_clock, tmp_path, "tools/list", 59.9, 60)).content == "done"


async def test_connecting_may_not_take_longer(mock_clock, tmp_path):
    with raises_code("MCP_UNAVAILABLE", "within 60 seconds"):
        await held_up(mock_clock, tmp_path, "tools/list", 60.1, 60)


async def after_failed_restarts(clock, folder, failures):
    """The answer of a turn whose server dies, and then fails to start so many times."""
    script = f'echo >>starts; n=$(wc -l <starts); [ $n = 1 -o $n -gt {failures + 1} ] && exec "$@"'
    command = ["sh", "-c", script, "sh", sys.executable, "-IS", PROGRAM, "1", "1"]
    tools = [MCP(command=command, cwd=folder, connect_timeout=10**6)]
    clock.rate = 20  # the pauses between attempts add up to 25 seconds
    async with Supervisor() as s:
        agent = s.spawn(Agent(ScriptedModel([call("t0", die=True), "done"]), tools=tools))
        return (await agent.ask("Go")).response


async def test_the_8th_attempt_to_restart_a_server_is_made(mock_clock, tmp_path):
    assert await after_failed_restarts(mock_clock, tmp_path, 7) == "done"


async def test_a_9th_is_not(mock_clock, tmp_path):
    with raises_code("MCP_UNAVAILABLE"):
        await after_failed_restarts(mock_clock, tmp_path, 8)
    assert (tmp_path / "starts").read_text().count("\n") == 1 + 8
