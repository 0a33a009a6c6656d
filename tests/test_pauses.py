"""Retinue's limits on models, MCP servers and Claude Code do not count a pause of the loop.

`limits` has the tests in which the same limits run out.
"""

import sys
import time
from pathlib import Path

import pytest
import trio
import trio.testing

from retinue import MCP, Agent, Supervisor, TextDelta, generate, stream, tool
from retinue.claude_code import ClaudeCode, program, run
from retinue.models import ChatCompletions
from retinue.testing import ScriptedModel, call
from tests.agents.kit import results
from tests.claude_code.conftest import fake as fake
from tests.claude_code.scripts import END, OPENING, PROMPT, TURN, hears, result, writes
from tests.durable.kit import first, until
from tests.models.http.test_routes import pem as pem
from tests.models.http.test_routes import tls_before
from tests.support.server import serve, sse

HI = {"choices": [{"delta": {"content": "Hi"}}]}
STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def model_at(url, **options):
    return ChatCompletions("any", base_url=url, api_key="", retries=0, **options)


async def test_a_request_to_a_model_outlasts_a_pause_at_any_step(pem, mock_clock):
    """The server shares the loop, so a jump of the clock is the same as a pause."""
    pauses = []

    async def pause_after(steps):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        pauses.append(mock_clock.jump(10_000))

    async with serve(sse(HI, STOP, "[DONE]")) as server, tls_before(server, pem) as port:
        model = model_at(f"https://127.0.0.1:{port}", ca_bundle=pem)
        for count, steps in enumerate(range(0, 1000, 3)):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pause_after, steps)
                assert (await generate(model, "Hi")).unwrap() == "Hi"
                if len(pauses) == count:  # The request ended first, so every step was tried.
                    break
    assert count > 10


async def test_a_silent_model_is_given_up_though_the_loop_keeps_pausing(mock_clock):
    async with serve(sse(HI, then="stall")) as server, stream(model_at(server.url), "Hi") as handle:
        await first(TextDelta, handle)
        for _ in range(250):  # Each counts for the 3 seconds between two looks.
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(10_000)
        assert handle.state != "running"
        assert "silent for 600 seconds" in (await handle.result()).error.message


@pytest.mark.parametrize(
    ("method", "limit"), [("initialize", "connect_timeout"), ("tools/call", "timeout")]
)
async def test_an_mcp_server_outlasts_a_pause(tmp_path, method, limit):
    command = [sys.executable, "-IS", Path(__file__).parent / "limits/mcp_server.py", "1", "1"]
    tools = [MCP(command=command, cwd=tmp_path, env={"HOLD": method}, **{limit: 1})]
    async with Supervisor() as s:
        handle = s.spawn(Agent(ScriptedModel([call("t0"), "done"]), tools=tools)).send("Go")
        await until((tmp_path / "held").exists)
        (tmp_path / "go").touch()
        time.sleep(1)
        assert results((await handle.result()).turn.messages)[0].content == "done"


@pytest.mark.parametrize("request_kind", ["initialize", "interrupt"])
async def test_claude_code_is_kept_though_a_pause_holds_up_a_request(
    fake, tmp_path, monkeypatch, request_kind
):
    def send(process, frame, send=program.Process.send):
        written = send(process, frame)
        if frame.get("request", {}).get("subtype") == request_kind:
            time.sleep(1)
        return written

    monkeypatch.setattr(program.Process, "send", send)
    limit = "START_LIMIT" if request_kind == "initialize" else "_INTERRUPT_LIMIT"
    monkeypatch.setattr(run, limit, 1)
    interrupted = [
        hears("control_request", request_id="stop"),
        writes("control_response", response={"subtype": "success", "request_id": "stop"}),
        result(subtype="error_during_execution", is_error=True),
    ]
    script = [*OPENING, *TURN[:2], *interrupted, *PROMPT, result(), END]
    async with Supervisor() as s:
        agent = s.spawn(ClaudeCode(**fake(script, [*OPENING, result(), END])))
        await first(TextDelta, handle := agent.send("Hi"))
        handle.cancel()
        assert (await agent.ask("Hi")).ok
    assert len((tmp_path / "script.started").read_text().splitlines()) == 1


async def test_a_tools_own_timeout_counts_a_pause(mock_clock):
    @tool(timeout=5)
    async def slow() -> str:
        mock_clock.jump(6)
        await trio.sleep_forever()

    answer = await generate(ScriptedModel([call(slow), "done"]), "Go", tools=[slow])
    assert "timed out" in results(answer.turn.messages)[0].content
