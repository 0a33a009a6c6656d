"""Questions and timed approvals in a team's definition, and teams whose turns are parked."""

import sys
from pathlib import Path

import pytest
import trio

from retinue import Agent, ApprovalRequested, Supervisor, Team, ToolWaiting, parallelize, subagent
from retinue.testing import ScriptedModel, call
from tests.durable.kit import first, parked
from tests.teams.kit import MODEL, ask, mistake, results, team_of

STUB = Path(__file__).parents[1] / "tools/mcp/stub.py"


def server(tmp_path, **settings):
    return {"stub": {"command": [sys.executable, str(STUB)], "cwd": str(tmp_path), **settings}}


async def test_each_agents_question_waits_as_long_as_its_entry_says(autojump_clock):
    question = call("ask_user", question="Which?")
    model = ScriptedModel([question, call("child", task="Go."), question, "Ok.", "Done."])
    lead = {"tools": [{"name": "ask_user", "timeout": "90"}], "subagents": ["child"]}
    team = Team.load(team_of(lead=lead, child={"tools": ["ask_user"]}), model=model)
    async with Supervisor() as s:
        team.host(s)
        handle = s.address("lead", "1").send("Go.")
        await trio.sleep(3600)
        [waiting] = await s.waiting()
        assert (len(waiting.path), waiting.deadline) == (2, None)
        await s.resolve(waiting.call_id, "That one.")
        assert "within 90 seconds" in results((await handle.result()).turn)[0].content


async def test_any_tools_approval_can_be_timed(tmp_path):
    async def close(ticket: int) -> None: ...

    child = subagent(Agent(ScriptedModel([])), name="child", description="Helps.")
    tools = [
        {"name": "write_file", "approval_timeout": 10},
        {"name": "close", "approval": True, "approval_timeout": 20},
        {"name": "close_batch", "approval": True, "approval_timeout": 30},
        {"name": "child", "approval": True, "approval_timeout": 40},
        "run_command",
    ]
    mcp = server(tmp_path, approval=["pid", "die"], approval_timeout={"pid": 50})
    calls = [call("write_file", path="a", content="b"), call("close", ticket=1)]
    calls += [call("close_batch", items=[1]), call("child", task="Go."), call("pid"), call("die")]
    model = ScriptedModel([*calls, call("run_command", command="true"), "Done."])
    given = {"model": model, "tools": [close, parallelize(close), child], "folder": tmp_path}
    team, asked = Team.load(team_of(lead={"tools": tools, "mcp": mcp}), **given), []
    await ask(team, approve=asked.append)
    seconds = [each.deadline and (each.deadline - each.since).total_seconds() for each in asked]
    assert seconds == [10, 20, 30, 40, 50, None, None]


@pytest.mark.parametrize(
    ("entry", "place", "words"),
    [
        ({"name": "list_files", "approval_timeout": 5}, "", "Add `approval: true`"),
        ({"name": "write_file", "approval_timeout": 0}, "", "approval_timeout must"),
        ({"name": "write_file", "approval_timeout": "5m"}, ".approval_timeout", "in digits"),
        ({"name": "run_command", "timeout": 5}, ".timeout", "write approval_timeout"),
        ({"name": "ask_user", "timeout": -1}, ".timeout", "timeout must"),
    ],
)
def test_a_timeout_that_cannot_work_is_a_mistake(entry, place, words):
    error = mistake(team_of(lead={"model": MODEL, "tools": [entry]}))
    assert error.details["place"] == f"agents.lead.tools[0]{place}"
    assert words in error.message


async def test_a_question_ties_a_turn_to_no_folder(tmp_path):
    def team(folder, *script):
        model = ScriptedModel(list(script))
        return Team.load(team_of(lead={"tools": ["ask_user"]}), model=model, folder=folder)

    store = f"sqlite:///{tmp_path}/agents.db"
    async with Supervisor(store=store) as s:
        team(".", call("ask_user", question="Which?")).host(s)
        waiting = await first(ToolWaiting, handle := s.address("lead", "1").send("Go."))
    async with Supervisor(store=store) as s:
        team(tmp_path, "Done.").host(s)
        await s.resolve(waiting.call_id, "That one.")
        assert (await (await s.handle(handle.id)).result()).response == "Done."


async def test_a_parked_turn_keeps_its_server_its_speaker_and_its_folder(tmp_path, quick_parking):
    write = call("write_file", path="made", content="x")
    model = ScriptedModel([call("transfer_to_clerk"), call("pid"), write, call("pid"), "Done."])
    clerk = {"tools": ["write_file"], "mcp": server(tmp_path)}
    definition = team_of(lead={"handoffs": ["clerk"]}, clerk=clerk)
    store, elsewhere = f"sqlite:///{tmp_path}/agents.db", tmp_path / "elsewhere"
    elsewhere.mkdir()
    async with Supervisor(store=store) as s, Supervisor(store=store) as other:
        Team.load(definition, model=model, folder=tmp_path).host(s, approve="defer")
        Team.load(definition, model=model, folder=elsewhere).host(other, approve="defer")
        asked = await first(ApprovalRequested, handle := s.address("lead", "1").send("Go."))
        await parked(s)
        await other.decide(asked.request.id, True)
        _, before, _, after = results((await handle.result()).turn)
    assert before.content == after.content
    assert [path.parent for path in tmp_path.rglob("made")] == [tmp_path]
