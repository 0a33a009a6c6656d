"""What each key of an agent does, once its team is hosted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from retinue import RetinueError, Supervisor, Team, parallelize
from retinue.testing import ScriptedModel, call, override
from tests.claude_code import scripts
from tests.claude_code.conftest import fake  # noqa: F401
from tests.models.protocols.chat import says
from tests.support.server import serve
from tests.teams.kit import ask, results, team_of

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
STUB = Path(__file__).parents[1] / "tools/mcp/stub.py"


def scripted(script, **agents):
    return Team.load(team_of(**agents), model=ScriptedModel(script))


def test_importing_retinue_leaves_teams_for_their_first_use():
    code = (
        "import sys, retinue; assert 'retinue.teams' not in sys.modules; retinue.Team;"
        "assert not {'yaml', 'chardet', 'pathspec', 'jsonschema'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_named_budget_is_shared_by_all_conversations():
    budget = {"requests": 1, "name": "team", "period": "month"}
    team = scripted(["Hello."], lead={"budget": budget})
    async with Supervisor() as s:
        team.host(s)
        assert [(await s.address("lead", id).ask("Hi")).stopped for id in "12"] == [None, "budget"]
        assert (await s.spent("team")).requests == 1
    for wrong, why in (({"period": "day"}, "needs a name"), (budget | {"period": "days"}, "day")):
        with pytest.raises(RetinueError, match=f"agents.lead.budget.*{why}"):
            scripted([], lead={"budget": wrong})


async def test_an_output_applies_unless_the_sender_gives_another():
    team = scripted(["Three.", '{"n": 3}', "[1]"], lead={"output": COUNT})
    assert (await ask(team)).response == {"n": 3}
    assert (await ask(team, output=list[int])).response == [1]


@pytest.mark.parametrize("link", ["subagents", "peers"])
async def test_an_output_binds_a_child(link):
    script = [call("counter", task="Count."), "Three.", '{"n": 3}', "Done."]
    result = await ask(scripted(script, lead={link: ["counter"]}, counter={"output": COUNT}))
    assert json.loads(results(result.turn)[0].content) == {"n": 3}


@pytest.mark.parametrize(("link", "seen"), [("peers", "1 3 1"), ("subagents", "1 1 1")])
async def test_only_a_peer_remembers_and_only_within_one_conversation(link, seen):
    def reply(request):
        if request.system == "Count.":
            return str(len(request.messages))
        last = request.messages[-1]
        return last.parts[0].content if last.role == "tool" else call("memo", task="Note.")

    team = scripted(reply, lead={link: ["memo"]}, memo={"system": "Count."})
    async with Supervisor() as s:
        team.host(s)
        assert [(await s.address("lead", id).ask("Go.")).response for id in "aab"] == seen.split()


async def test_handoffs_can_circle_and_outlast_the_supervisor(tmp_path):
    model = ScriptedModel([call("transfer_to_billing"), "A.", call("transfer_to_desk"), "B."])
    agents = team_of(
        desk={"system": "Desk.", "handoffs": ["billing"]},
        billing={"system": "Billing.", "description": "Refunds.", "handoffs": ["desk"]},
    )
    for _ in range(2):
        async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db") as s:
            Team.load(agents, model=model).host(s)
            await s.address("desk", "1").ask("Go.")
    assert [each.system for each in model.requests] == ["Desk.", "Billing.", "Billing.", "Desk."]
    assert model.requests[0].tools[0].description == "Refunds."


async def test_the_largest_team_may_be_one_circle():
    agents = {f"a{n}": {"subagents": [f"a{(n + 1) % 100}"]} for n in range(100)}
    assert (await ask(scripted(["Hi."], **agents))).response == "Hi."


async def test_an_agent_that_is_its_own_subagent_starts_afresh():
    model = ScriptedModel([call("lead", task="Part."), "Half.", "Whole."])
    result = await ask(Team.load(team_of(lead={"subagents": ["lead"]}), model=model))
    assert result.response == "Whole."
    assert [message.text for message in model.requests[1].messages] == ["Part."]


@pytest.mark.parametrize(
    ("bound", "stopped"),
    [({"budget": {"requests": 2}}, "budget"), ({"limits": {"max_steps": 2}}, "max-steps")],
)
async def test_a_bound_stops_the_turn(bound, stopped):
    result = await ask(scripted(lambda request: call("nothing"), lead=bound))
    assert (result.stopped, result.usage.requests) == (stopped, 2)


async def test_compaction_summarises_the_history():
    model = ScriptedModel(lambda request: "word " * 200 if request.system == "Talk." else "Gist.")
    lead = {"system": "Talk.", "compaction": {"threshold_tokens": 10, "prompt": "Shorten."}}
    async with Supervisor() as s:
        Team.load(team_of(lead=lead), model=model).host(s)
        for _ in range(3):
            await s.address("lead", "1").ask("Go.")
    assert "Gist." in model.requests[-1].messages[0].text


async def test_tools_come_from_the_caller_or_from_a_module_beside_the_file(tmp_path):
    def read_file() -> str:
        return "given"

    (tmp_path / "beside_a_team.py").write_text("def lookup() -> str:\n    return 'imported'\n")
    path = tmp_path / "team.json"
    path.write_text(json.dumps(team_of(lead={"tools": ["read_file", "beside_a_team:lookup"]})))
    model = ScriptedModel([[call("read_file"), call("lookup")], "Done."])
    result = await ask(Team.load(path, tools=[read_file], model=model))
    assert [each.content for each in results(result.turn)] == ["given", "imported"]


async def test_a_models_settings_and_options_reach_the_server(monkeypatch):
    async with serve(says("Hi.")) as server:
        monkeypatch.setenv("GATEWAY", server.url)
        monkeypatch.setenv("MINE", "gateway-key-1")
        monkeypatch.delenv("SIZE", raising=False)
        model = {
            "name": "chat:${SIZE:-small}",
            "base_url": "${GATEWAY}/v1",
            "api_key": "${MINE}",
            "headers": {"x-note": "$${MINE}"},
            "price": {"input": 1e6, "output": 0},
        }
        lead = {"model": model, "system": "${MINE}", "options": {"temperature": 0.5}}
        result = await ask(Team.load(team_of(lead=lead)))
    (request,) = server.requests
    assert request.headers["authorization"] == "Bearer gateway-key-1"
    assert request.headers["x-note"] == request.json["messages"][0]["content"] == "${MINE}"
    assert (request.json["model"], request.json["temperature"]) == ("small", 0.5)
    assert result.usage.usd == 7


async def test_a_missing_key_is_raised_by_host_unless_the_model_is_overridden(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    team = Team.load(team_of(lead={"model": "anthropic:big"}))
    async with Supervisor() as s:
        with pytest.raises(RetinueError, match="ANTHROPIC_API_KEY"):
            team.host(s)
    with override(ScriptedModel(["Hi."])):
        assert (await ask(team)).response == "Hi."


async def test_agents_share_a_server_whose_listed_tools_need_approval(tmp_path):
    server = {"command": [sys.executable, str(STUB)], "cwd": str(tmp_path), "approval": ["die"]}
    mcp = {"mcp": {"stub": server}}
    script = [[call("pid"), call("die"), call("child", task="Go.")], call("pid"), "Ok.", "Done."]
    result = await ask(scripted(script, lead={"subagents": ["child"], **mcp}, child=mcp))
    pid, denied, _ = results(result.turn)
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [each["pid"] for each in log if "pid" in each] == [int(pid.content)]
    assert [each["params"]["name"] for each in log if "call" in each.get("method", "")] == [
        "pid",
        "pid",
    ]
    assert denied.is_error


async def test_the_file_says_who_may_approve_each_tool_of_each_agent(tmp_path):
    async def close(ticket: int) -> None: ...

    server = {"command": [sys.executable, str(STUB)], "cwd": str(tmp_path)}
    server |= {"approval": ["pid", "die"], "approver": {"pid": "user"}}
    tools = [
        {"name": "write_file", "approver": "user"},
        {"name": "close_batch", "approval": True, "approver": "user"},
        {"name": "close", "approval": True},
    ]
    lead = {"tools": tools, "subagents": ["child"], "mcp": {"stub": server}}
    write = call("write_file", path="a", content="b")
    calls = [write, call("close_batch", items=[1]), call("close", ticket=2), call("pid")]
    model = ScriptedModel([*calls, call("die"), call("child", task="Go."), write, "Ok.", "Done."])
    definition = team_of(lead=lead, child={"tools": ["write_file"]})
    team = Team.load(definition, model=model, tools=[close, parallelize(close)], folder=tmp_path)
    asked = []
    await ask(team, approve=lambda request: asked.append((request.tool, request.approver)))
    assert asked == [
        ("write_file", "user"),
        ("close", "user"),
        ("close", "operator"),
        ("pid", "user"),
        ("die", "operator"),
        ("write_file", "operator"),
    ]


async def test_claude_code_keeps_its_model_and_answers_by_its_output(fake, tmp_path):  # noqa: F811
    options = fake([*scripts.OPENING, scripts.result(structured_output={"n": 3}), scripts.END])
    coder = {
        "type": "claude-code",
        "model": "sonnet",
        "cli_path": str(options["cli_path"]),
        "env": options["env"],
        "allowed_tools": ["Read"],
        "output": COUNT,
    }
    team = Team.load(team_of(coder=coder), model="ollama:small", folder=tmp_path)
    assert (await ask(team)).response == {"n": 3}
    flags = (tmp_path / "script.started").read_text()
    assert "--model=sonnet" in flags
    assert "=Read" in flags
