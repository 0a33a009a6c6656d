"""The real program, against a mock of the Messages API."""

import json
import os
import signal
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import msgspec
import pytest
import trio

from retinue import (
    Agent,
    AgentAbortError,
    ApprovalRequested,
    Budget,
    Deny,
    File,
    Hooks,
    Instruct,
    ProcessError,
    ResultError,
    ResultMessage,
    Supervisor,
    TextDelta,
    ToolFatalError,
    ToolFinished,
    ToolStarted,
    subagent,
    tool,
)
from retinue.claude_code import ClaudeCode, query
from retinue.testing import ScriptedModel, call
from tests.claude_code.real import options, running_in, says
from tests.support.hosts import on_both_hosts
from tests.support.server import json_response, serve_beside

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

SLEEP = says(("Bash", {"command": "sleep 100"}))
TOUCH = says(("Bash", {"command": "touch made"}))
OVERLOADED = json_response(529, {"type": "error", "error": {"type": "overloaded_error"}})
COST = 0.0022  # of one reply


@pytest.fixture
def project(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def team(tmp_path, project):
    @asynccontextmanager
    async def team(*script, **more):
        events = []
        with anyio.fail_after(90):
            async with serve_beside(*script) as api, Supervisor(on_event=events.append) as s:
                settings = options(tmp_path, api)
                agent = s.spawn(ClaudeCode(**settings | more))
                yield SimpleNamespace(agent=agent, api=api, s=s, events=events, options=settings)
        assert running_in(project) == {}

    return team


def sent(api):
    return json.dumps(api.requests[-1].json)


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.02)


def sleeping(project):
    return "sleep" in running_in(project).values()


def programs(project):
    return [pid for pid, name in running_in(project).items() if name == "claude"]


async def test_one_process_serves_two_turns_and_another_resumes_them(team, project):
    async with team(says("Plum."), says("Pear."), says("Fig.")) as t:
        first, pids = await t.agent.ask("One"), programs(project)
        second = await t.agent.ask("Two")
        assert len(pids) == 1 and programs(project) == pids
        assert [message.text for message in t.agent.messages] == ["One", "Plum.", "Two", "Pear."]
        await t.s.remove(t.agent)
        third = await query("Three", resume=t.agent.session_id, **t.options)
        assert "Pear." in sent(t.api)
        assert "You are a test agent." in json.dumps(t.api.requests[-1].json["system"])
    for result, answer in [(first, "Plum."), (second, "Pear."), (third, "Fig.")]:
        usage = result.usage
        assert (result.response, usage.requests, usage.total_tokens) == (answer, 1, 1020)
        assert usage.usd == pytest.approx(COST)


async def test_prompts_stay_text_and_off_the_command_line(team, project):
    async with team(says("Fine.")) as t:
        (project / "notes.txt").write_text("the hidden word")
        note = File(b"an attached word", "text/plain", "note.txt")
        await t.agent.ask(Instruct("See @notes.txt", files=[note]))
        assert "the hidden word" not in sent(t.api) and "an attached word" in sent(t.api)
        assert (await t.agent.ask("/clear")).response == "Fine."
        line = await trio.Path(f"/proc/{programs(project)[0]}/cmdline").read_text()
        assert "test agent" not in line and "notes.txt" not in line


async def test_python_tools_run_at_once_and_are_approved_once_each(team):
    arrived, asked = [], []

    @tool(approval=True)
    async def double(n: int) -> int:
        """Double a number."""
        arrived.append(n)
        await until(lambda: len(arrived) == 2)
        return 2 * n

    step = says("Both.", *[("mcp__retinue__double", {"n": n}) for n in (1111, 2222)])
    hooks = Hooks(approve=lambda request: asked.append(request.tool) or True)
    async with team(step, says("Done."), tools=[double], hooks=hooks) as t:
        await t.agent.ask("Go")
        assert "4444" in sent(t.api)
    _, asking, results, _ = t.agent.messages
    assert asked == ["double", "double"]
    assert [(r.name, r.content) for r in results.results] == [
        ("double", "2222"),
        ("double", "4444"),
    ]
    assert all(c.wire_id.startswith("toolu_") and c.id != c.wire_id for c in asking.calls)


def broken(request):
    raise KeyError("not today")


@pytest.mark.parametrize(
    ("approve", "told"),
    [
        (lambda request: request.arguments["command"] == "touch made", None),
        (lambda request: Deny("not today"), "not today"),
        (broken, "not today"),
        (None, "no approver"),
    ],
    ids=["allowed", "denied", "raises", "no-approver"],
)
async def test_the_approver_decides_on_the_programs_own_tools(team, project, approve, told):
    async with team(TOUCH, says("Done."), hooks=Hooks(approve=approve)) as t:
        await t.agent.ask("Go")
    started, finished = [e for e in t.events if isinstance(e, ToolStarted | ToolFinished)]
    assert (started.call.name, finished.result.is_error) == ("Bash", told is not None)
    assert (project / "made").exists() == (told is None)
    assert told is None or told in sent(t.api)


async def test_a_deferred_approval_is_decided_or_given_up_at_shutdown(team, project):
    async with team(TOUCH, says("Done."), TOUCH, hooks=Hooks(approve="defer")) as t:
        handle = t.agent.send("Go")
        async for event in handle.events():
            if isinstance(event, ApprovalRequested):
                await t.s.decide(event.request.id, True)
        assert (project / "made").exists()
        undecided = t.agent.send("Again")
    assert (handle.state, undecided.state) == ("done", "aborted")


async def test_errors_leave_the_process_usable(team):
    read = says(("Bash", {"command": "true"}))
    async with team(OVERLOADED, read, read, says("Back."), max_turns=2) as t:
        with pytest.raises(ResultError) as overloaded:
            await t.agent.ask("One")
        with pytest.raises(ResultError) as too_long:
            await t.agent.ask("Two")
        assert (await t.agent.ask("Three")).response == "Back."
    assert (overloaded.value.api_error_status, overloaded.value.exit_code) == (529, None)
    assert (too_long.value.subtype, too_long.value.original_error) == ("error_max_turns", None)
    assert [e.is_error for e in t.events if isinstance(e, ResultMessage)] == [True, True, False]


@on_both_hosts
async def test_clear_ends_a_command_and_leaves_the_process_usable(team, project):
    async with team(SLEEP, says("Back."), allowed_tools=["Bash"]) as t:
        handle = t.agent.send("Sleep")
        await until(lambda: sleeping(project))
        pids = programs(project)
        t.agent.clear()
        with pytest.raises(AgentAbortError) as aborted:
            await handle.result()
        assert not sleeping(project)
        assert (await t.agent.ask("Again")).response == "Back."
        assert programs(project) == pids
    assert aborted.value.messages[-1].results[0].is_error
    assert (aborted.value.usage.total_tokens, aborted.value.usage.usd) == (1020, COST)


async def test_a_cancel_in_mid_stream_gives_the_partial_message(team):
    async with team(says("Half of", stall=True), says("Back.")) as t:
        handle = t.agent.send("Talk")
        await until(lambda: any(isinstance(event, TextDelta) for event in t.events))
        handle.cancel()
        with pytest.raises(AgentAbortError) as aborted:
            await handle.result()
        assert (await t.agent.ask("Again")).response == "Back."
    assert (aborted.value.partial.text, aborted.value.usage.input_tokens) == ("Half of", 1000)
    assert [message.text for message in t.agent.messages] == ["Talk", "Again", "Back."]


async def test_a_fatal_tool_error_ends_the_turn_but_not_the_process(team, project):
    async def fail() -> None:
        """Fail."""
        raise ToolFatalError("No way.")

    async with team(says(("mcp__retinue__fail", {})), says("Back."), tools=[fail]) as t:
        with pytest.raises(ToolFatalError, match="No way"):
            await t.agent.ask("Go")
        assert (len(t.api.requests), len(programs(project))) == (1, 1)
        assert (await t.agent.ask("Again")).response == "Back."


async def test_a_killed_program_takes_its_command_along_and_is_resumed(team, project):
    async with team(says("Plum."), SLEEP, says("Back."), allowed_tools=["Bash"]) as t:
        await t.agent.ask("One")
        handle = t.agent.send("Sleep")
        await until(lambda: sleeping(project))
        os.kill(programs(project)[0], signal.SIGKILL)
        with pytest.raises(ProcessError, match="status 137"):
            await handle.result()
        assert running_in(project) == {}
        back = await t.agent.ask("Again")
        assert (back.response, back.usage.usd) == ("Back.", pytest.approx(COST))
        assert "Plum." in sent(t.api)


async def test_a_detached_command_ends_with_its_turn(team, project):
    detach = says(("Bash", {"command": "setsid nohup sleep 100 >/dev/null 2>&1 &"}))

    async def once_it_runs(request):
        await until(lambda: sleeping(project))
        return says("Done.")(request)

    async with team(detach, once_it_runs, hooks=Hooks(approve=lambda request: True)) as t:
        await t.agent.ask("Go")
        assert not sleeping(project)


HOST = """
import functools, json, sys, trio
from retinue.claude_code import query
trio.run(functools.partial(query, "Sleep", allowed_tools=["Bash"], **json.loads(sys.argv[1])))
"""


async def test_nothing_outlives_a_killed_host(team, project):
    async with team(SLEEP) as t:
        settings = json.dumps(t.options, default=str)
        host = await trio.lowlevel.open_process([sys.executable, "-c", HOST, settings])
        try:
            await until(lambda: sleeping(project))
        finally:
            host.kill()
            await host.wait()
        await until(lambda: not running_in(project))


class Verdict(msgspec.Struct):
    answer: int


async def test_output_can_differ_from_turn_to_turn(team):
    async with team(says("Plum."), says(("StructuredOutput", {"answer": 42})), says("Fig.")) as t:
        await t.agent.ask("One")
        assert (await t.agent.ask("Two", output=Verdict)).response == Verdict(42)
        assert (await t.agent.ask("Three")).response == "Fig."
        assert "Plum." in sent(t.api)


async def test_the_model_sees_a_schema_that_the_program_drops(team):
    async with team(says('{"value": [7, "seven"]}')) as t:
        assert (await t.agent.ask("One", output=tuple[int, str])).response == (7, "seven")
    assert "prefixItems" in sent(t.api) and t.agent.messages[0].text == "One"


@pytest.mark.parametrize(
    "budget", [Budget(requests=2), Budget(tokens=1500), Budget(tool_calls=1), Budget(usd=0.003)]
)
async def test_a_budget_stops_each_turn(team, budget):
    hooks = Hooks(approve=lambda request: True)
    async with team(TOUCH, hooks=hooks, budget=budget) as t:
        results = [await t.agent.ask("Go"), await t.agent.ask("Go on")]
    assert [(r.stopped, r.usage.requests) for r in results] == [("budget", 2)] * 2
    assert len(t.api.requests) == 4


async def test_a_subagent_gives_its_parent_an_answer_or_an_error_result(team):
    async with team(says("Fixed."), OVERLOADED) as t:
        coder = subagent(ClaudeCode(name="coder", **t.options), description="Write code.")
        model = ScriptedModel([call("coder", task="Fix"), call("coder", task="More"), "Over."])
        lead = t.s.spawn(Agent(model, name="lead", tools=[coder]))
        handle = lead.send("Go")
        await until(lambda: t.s.tree().children[1].children)
        assert t.s.tree().children[1].children[0].name == "coder#1"
        result = await handle.result()
    good, bad = [r for message in lead.messages for r in message.results]
    assert good.content == "Fixed." and bad.is_error and "ResultError" in bad.content
    assert result.usage.total_tokens == 1020 + 3 * 15


async def test_the_copies_of_a_resumed_subagent_stay_apart(team):
    async with team(says("Plum."), says("Pear."), says("Fig.")) as t:
        await t.agent.ask("One")
        await t.s.remove(t.agent)
        template = ClaudeCode(name="coder", resume=t.agent.session_id, **t.options)
        model = ScriptedModel([call("coder", task="Two"), call("coder", task="Three"), "Over."])
        await t.s.spawn(Agent(model, tools=[subagent(template, description="Code.")])).ask("Go")
    assert len(t.api.requests) == 3
    assert "Plum." in sent(t.api) and "Pear." not in sent(t.api)


async def test_hooks_see_every_call_when_there_are_only_python_tools(team):
    def pay() -> None:
        """Pay."""

    hooks = Hooks(before_tool=lambda context, call: Deny(f"never {call.name}"))
    script = says(("mcp__retinue__pay", {})), says("Done.")
    async with team(*script, tools=[pay], builtin_tools=[], hooks=hooks) as t:
        await t.agent.ask("Go")
    offered = {offer["name"] for offer in t.api.requests[0].json["tools"]}
    assert offered - {"DeferredToolPlaceholder"} == {"mcp__retinue__pay"}  # the program adds that
    assert "never pay" in sent(t.api)
