import dataclasses
from collections import UserDict

import msgspec
import pytest
import trio
import trio.testing

from retinue import Agent, Limits, ToolContext
from retinue.testing import ScriptedModel, call
from tests.agents.kit import City, delegate, lead_of, nap, results, scripted


async def test_a_factory_makes_the_very_agent_of_each_call(s):
    made = []

    def factory():
        made.append(scripted(call("nap", seconds=3600), name="child", tools=[nap]))
        return made[-1]

    step = [call("child", task="go")] * 2
    handle = s.spawn(scripted(step, "done", tools=[delegate(factory)])).send("go")
    await trio.testing.wait_all_tasks_blocked()
    assert [agent.clear("enough") for agent in made] == [1, 1]
    result = await handle.result()
    assert [(r.is_error, r.content) for r in results(result.turn.messages)] == [
        (True, "Aborted: enough")
    ] * 2


async def test_each_call_gets_a_fresh_copy_and_returns_only_its_answer(s):
    template = Agent(ScriptedModel(lambda r: f"saw {len(r.messages)}"), name="child")
    tool = delegate(template)
    step = call("child", task="go")
    result = await s.spawn(scripted(step, step, "done", tools=[tool])).ask("go")
    assert [r.content for r in results(result.turn.messages)] == ["saw 1", "saw 1"]
    assert (template.name, template.messages, result.usage.requests) == ("child", (), 5)
    assert tool.parameters["required"] == ["task"]


async def test_input_and_output_are_typed(s):
    mirror = Agent(ScriptedModel(lambda request: request.messages[0].text))
    tool = delegate(mirror, name="check", input=City, output=City)
    calls = [call("check", name="Oslo", population="7"), call("check", task="go")]
    lead = s.spawn(scripted(calls, "done", tools=[tool]))
    good, bad = results((await lead.ask("go")).turn.messages)
    assert good.content == '{"name":"Oslo","population":7}'
    assert bad.is_error and "Invalid arguments" in bad.content


@pytest.mark.parametrize(("own", "seen"), [(None, "lead's"), ("child's", "child's")])
async def test_a_child_inherits_context_and_deps_unless_it_has_its_own(s, own, seen):
    looks = []

    async def look(ctx: ToolContext) -> None:
        looks.append((ctx.path, ctx.deps, dict(ctx.context)))

    child = scripted(call("look"), "done", name="child", tools=[look], deps=own)
    await s.spawn(lead_of(child, deps="lead's")).ask("go", context={"id": 1})
    assert looks == [(("lead", "child#1"), seen, {"id": 1})]


async def test_running_subagents_are_in_the_tree_and_in_the_handles_usage(s, autojump_clock):
    child = scripted(call("nap", seconds=2), "done", name="child", tools=[nap])
    handle = s.spawn(lead_of(child)).send("go")
    await trio.sleep(1)
    (node,) = s.tree().children[0].children
    assert (node.name, node.state, handle.usage.requests) == ("child#1", "running", 2)
    await handle.result()
    assert s.tree().children[0].children == ()


async def test_a_child_that_stopped_early_says_so_beside_its_answer(s):
    child = scripted(["half", call("x")], name="child", limits=Limits(max_steps=1))
    (result,) = results((await s.spawn(lead_of(child)).ask("go")).turn.messages)
    assert result.content == "half\n[The agent stopped early: max-steps.]"
    assert not result.is_error


async def test_max_depth_binds_the_whole_chain_below(s):
    lead = lead_of(lead_of(scripted("leaf"), "middle"), limits=Limits(max_depth=1))
    assert (await s.spawn(lead).ask("go")).usage.requests == 4


class InStruct(msgspec.Struct):
    outcome: object


@dataclasses.dataclass
class InDataclass:
    outcome: object


@pytest.mark.parametrize(
    "holder", [InStruct, InDataclass, lambda outcome: UserDict(outcome=outcome)]
)
async def test_a_result_inside_a_users_own_type_is_cut_down_to_its_answer(s, holder):
    child = s.spawn(scripted("fine", name="child"))

    async def consult() -> object:
        return [holder(await child.ask("a private question"))]

    result = await s.spawn(scripted(call("consult"), "done", tools=[consult])).ask("go")
    assert results(result.turn.messages)[0].content == '[{"outcome":"fine"}]'
