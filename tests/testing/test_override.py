"""`override` covers hosted kinds, and keeps the agents that it misses off the network."""

import sys

import pytest
from click.testing import CliRunner

from retinue import (
    Agent,
    ModelFailure,
    PromptCompactor,
    RetinueError,
    Supervisor,
    Team,
    generate,
    handoff,
    peer,
    subagent,
)
from retinue.claude_code import ClaudeCode
from retinue.cli import main
from retinue.models import ChatCompletions, Fallback, Model
from retinue.testing import ScriptedModel, call, override
from tests.support.server import json_response, serve


@pytest.fixture
async def api():
    """Stands for the network."""
    async with serve(*[json_response(400, {"error": {"message": "Reached."}})] * 3) as server:
        yield server


@pytest.fixture
def real(api):
    return ChatCompletions("real", base_url=api.url, api_key="", retries=0)


def saying(*replies):
    return ScriptedModel(replies)


@pytest.mark.parametrize("kind", ["support", "first/line 100%"])
@pytest.mark.parametrize("name", [None, "clerk"])
async def test_a_hosted_agent_goes_by_its_kind(real, kind, name):
    with override({kind: saying("Scripted.")}):
        async with Supervisor() as s:
            s.host(kind, lambda id: Agent(real, name=name))
            assert (await s.address(kind, "1").ask("Hi.")).unwrap() == "Scripted."


async def test_its_own_name_comes_before_its_kind(real):
    with override({"support": saying("Kind."), "clerk": saying("Name.")}):
        async with Supervisor() as s:
            s.host("support", lambda id: Agent(real, name="clerk"))
            assert (await s.address("support", "1").ask("Hi.")).unwrap() == "Name."


async def test_a_teams_agents_go_by_their_names_and_one_that_never_runs_needs_no_key(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    agents = {name: {"model": "anthropic:big"} for name in ("lead", "child", "friend", "idle")}
    agents["lead"] |= {"subagents": ["child", "idle"], "peers": ["friend"]}
    lead = saying([call("child", task="Go."), call("friend", task="Go.")], "Done.")
    with override({"lead": lead, "child": saying("One."), "friend": saying("Two.")}):
        async with Supervisor() as s:
            Team.load({"version": 1, "agents": agents}).host(s)
            result = await s.address("lead", "1").ask("Hi.")
    told = [each.content for message in result.turn.messages for each in message.results]
    assert (told, result.response) == (["One.", "Two."], "Done.")


class Wrapping(Model):
    def __init__(self, inner):
        self.inner = inner

    async def respond(self, request, stream):
        return await self.inner.respond(request, stream)


ASKS = call("missed", task="Go.")
WAYS = {
    "alone": lambda s, real: s.spawn(Agent(real, name="missed")),
    "by name": lambda s, real: s.spawn(Agent("ollama:real", name="missed")),
    "hosted": lambda s, real: s.address("missed", "1"),
    "wrapped": lambda s, real: s.spawn(Agent(Wrapping(real), name="missed")),
    "fallback": lambda s, real: s.spawn(
        Agent(Fallback(saying(ModelFailure("Down.")), real), name="missed")
    ),
    "subagent": lambda s, real: s.spawn(
        Agent(saying(ASKS), tools=[subagent(Agent(real, name="missed"), description="Work.")])
    ),
    "peer": lambda s, real: s.spawn(
        Agent(saying(ASKS), tools=[peer(s.address("missed", "1"), description="Work.")])
    ),
    "handoff": lambda s, real: s.spawn(
        Agent(
            saying(call("transfer_to_missed")),
            tools=[handoff(Agent(real, name="missed"), description="Work.")],
        )
    ),
    "Claude Code": lambda s, real: s.spawn(ClaudeCode(name="missed", cli_path="/no/such/program")),
}


@pytest.mark.parametrize("way", WAYS)
async def test_an_agent_that_is_missed_raises_and_reaches_nothing(api, real, way, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", api.url)
    with override({"other": saying()}):
        async with Supervisor() as s:
            s.host("missed", lambda id: Agent(real))
            with pytest.raises(RetinueError, match=r"override\(\{'missed': ") as caught:
                await WAYS[way](s, real).ask("Hi.")
    assert (caught.value.code, api.requests) == ("NOT_OVERRIDDEN", [])


async def test_a_compactor_that_is_missed_raises_too(api, real):
    compactor = PromptCompactor(real, threshold_tokens=20)
    with override({"lead": saying("word " * 100)}):
        async with Supervisor() as s:
            agent = s.spawn(Agent(real, name="lead", compactor=compactor))
            assert (await agent.ask("Hi.")).ok
            with pytest.raises(RetinueError, match="'compactor' would reach the network"):
                await agent.ask("Again.")
    assert api.requests == []


async def test_a_model_that_stays_off_the_network_needs_no_cover(real):
    with override({"other": saying()}):
        assert (await generate(Fallback(saying("Own."), real), "Hi.")).unwrap() == "Own."


async def test_the_network_is_open_to_those_that_are_named_for_it(api, real):
    with override(saying()), override({"kept": None, "given": real}):
        for name in ("kept", "given"):
            assert "Reached." in (await generate(real, "Hi.", name=name)).error.message
    with override(raise_tool_errors=True):
        assert not (await generate(real, "Hi.")).ok
    assert len(api.requests) == 3


async def test_claude_code_runs_under_an_override_only_if_it_is_named_for_it():
    async def code_of_error():
        async with Supervisor() as s:
            s.host("coder", lambda id: ClaudeCode(cli_path="/no/such/program"))
            with pytest.raises(RetinueError) as caught:
                await s.address("coder", "1").ask("Hi.")
        return caught.value.code

    with override(saying()):
        assert await code_of_error() == "NOT_OVERRIDDEN"
        with override({"coder": None}):
            assert await code_of_error() == "PROCESS_ERROR"


def coder():
    return ClaudeCode(cli_path="/no/such/program")


def test_the_commands_model_option_leaves_claude_code_alone(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    result = CliRunner().invoke(main, ["run", f"{__name__}:coder", "Hi.", "--model", "ollama:x"])
    assert "Claude Code was not found" in result.stderr
