"""MCP servers, Claude Code and commands are trio's children, beside those of the host's loop."""

import asyncio
import sys

import pytest
from mcp.server.mcpserver import Context, MCPServer

from retinue import (
    MCP,
    Hooks,
    Supervisor,
    Team,
    ToolProgress,
)
from retinue.claude_code import ClaudeCode, query
from retinue.testing import ScriptedModel, call
from tests.claude_code.conftest import fake  # noqa: F401
from tests.claude_code.real import options, running_in, says
from tests.claude_code.scripts import END, OPENING, TURN
from tests.hosts.kit import in_a_thread, on_each_loop, until
from tests.hosts.servers import on_this_loop
from tests.support.server import serve
from tests.teams.kit import ask, results, use, user_of
from tests.tools.mcp.kit import Stub, caller, order, running
from tests.tools.mcp.kit import use as use_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@on_each_loop
async def test_an_mcp_server_on_stdio_is_cancelled_restarted_and_ended(tmp_path):
    stub, asked = Stub(tmp_path), asyncio.Queue()

    async def approve(request):
        await asyncio.sleep(0.001)
        await asked.put(request.tool)
        return True

    async with Supervisor() as s:
        agent = s.spawn(caller(stub(approval={"pid": True}), hooks=Hooks(approve=approve)))
        first = (await use_server(agent, "pid")).content
        hanging = agent.send(order("hang"))
        await until(lambda: len(stub.got("tools/call")) == 2)
        hanging.cancel()
        await until(lambda: stub.got("notifications/cancelled"))
        assert "outcome is unknown" in (await use_server(agent, "die")).content
        assert (await use_server(agent, "pid")).content != first
    assert asked.qsize() == 2 and len(stub.pids()) == 2 and not any(map(running, stub.pids()))


@pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")
@on_each_loop
async def test_an_mcp_server_over_http_may_share_the_loop():
    """So the SDK runs on asyncio as the server, and on trio as the client, in one thread."""
    server, loop, cancelled = MCPServer("shop"), asyncio.get_running_loop(), asyncio.Event()

    @server.tool()
    async def wait(seconds: float, ctx: Context) -> str:
        await ctx.report_progress(1)
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return f"Here: {asyncio.get_running_loop() is loop}"

    async with on_this_loop(server.streamable_http_app()) as url, Supervisor() as s:
        agent = s.spawn(caller(MCP(url=f"{url}/mcp")))
        handle = agent.send(order("wait", seconds=600))
        async for event in handle.events():
            if isinstance(event, ToolProgress):
                handle.cancel()
        await cancelled.wait()
        assert "Here: True" in (await use_server(agent, "wait", seconds=0)).content


@on_each_loop
async def test_claude_code_calls_asyncio_code_and_an_abort_ends_its_commands(tmp_path):
    seen, project = [], tmp_path / "project"

    async def lookup(order: int) -> str:
        """Look up an order."""
        await asyncio.sleep(0.001)
        return f"Order {order} has shipped."

    async def approve(request):
        await asyncio.sleep(0.001)
        seen.append(request.tool)
        return True

    script = [
        says(("mcp__retinue__lookup", {"order": 7})),
        says("Shipped."),
        says(("Bash", {"command": "touch made; sleep 100"})),
    ]
    with in_a_thread(serve(*script)) as api:
        settings = options(tmp_path, api) | {"tools": [lookup], "hooks": Hooks(approve=approve)}
        async with Supervisor() as s:
            agent = s.spawn(ClaudeCode(**settings))
            assert (await agent.ask("Where is order 7?")).unwrap() == "Shipped."
            assert "Order 7 has shipped." in str(api.requests[-1].json)
            asking = asyncio.create_task(agent.ask("Wait."))
            await until(lambda: "sleep" in running_in(project).values())
            asking.cancel()
            await asyncio.wait([asking])
            assert asking.cancelled() and "sleep" not in running_in(project).values()
    assert (seen, running_in(project)) == (["Bash"], {})


@on_each_loop
async def test_query(fake):  # noqa: F811
    assert (await query("Hello", **fake([*OPENING, *TURN, END]))).unwrap() == "Hi."


async def exit_code_of(command):
    return await (await asyncio.create_subprocess_shell(command)).wait()


@on_each_loop
async def test_neither_loop_takes_the_exit_status_of_the_others_children(tmp_path):
    codes = range(1, 16)
    ours = [use(tmp_path, "run_command", command=f"sleep 0.05; exit {code}") for code in codes]
    theirs = [exit_code_of(f"sleep 0.05; exit {code}") for code in codes]
    ours, theirs = await asyncio.gather(asyncio.gather(*ours), asyncio.gather(*theirs))
    assert [result.content for result in ours] == [f"[Exit status {code}.]" for code in codes]
    assert theirs == list(codes)


@on_each_loop
async def test_a_cancel_ends_a_command_and_spares_the_applications_child(tmp_path):
    team = user_of(tmp_path, call("run_command", command="sleep 100 & sleep 100"))
    child = await asyncio.create_subprocess_exec("cat", stdin=-1, stdout=-1)
    asking = asyncio.create_task(ask(team, approve=lambda request: True))
    await until(lambda: list(running_in(tmp_path).values()).count("sleep") == 2)
    asking.cancel()
    await asyncio.wait([asking])
    assert asking.cancelled() and running_in(tmp_path) == {}
    assert await child.communicate(b"Still here.") == (b"Still here.", None)


TEAM = """
version: 1
agents:
  clerk:
    tools: [write_file, edit_file, read_file, search_files, "hosted_tools:ping"]
"""
TOOLS = '''
import asyncio

async def ping() -> str:
    """Ping."""
    return await asyncio.sleep(0.001, "Pong.")
'''


@on_each_loop
async def test_a_team_file_has_the_built_in_tools_and_its_own(tmp_path, monkeypatch):
    (tmp_path / "team.yaml").write_text(TEAM)
    (tmp_path / "hosted_tools.py").write_text(TOOLS)
    script = [
        call("write_file", path="note.txt", content="red lamp"),
        call("edit_file", path="note.txt", old="red", new="blue"),
        [call("read_file", path="note.txt"), call("search_files", text="blue"), call("ping")],
        "Done.",
    ]
    try:
        team = Team.load(tmp_path / "team.yaml", model=ScriptedModel(script), folder=tmp_path)
        result = await ask(team, approve=lambda request: asyncio.sleep(0.001, True))
    finally:
        sys.modules.pop("hosted_tools", None)
    *_, read, found, pinged = (each.content for each in results(result.turn))
    assert "blue lamp" in read and "note.txt" in found and pinged == "Pong."
