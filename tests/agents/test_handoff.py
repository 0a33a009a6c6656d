import trio

from retinue import (
    Agent,
    Budget,
    Deny,
    HandedOff,
    Hooks,
    Limits,
    ToolContext,
    ToolRegistry,
    handoff,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import aborted, echo, lead_of, nap, outcomes, scripted


def to(agent):
    return handoff(agent, description="Hand over.")


async def test_the_target_speaks_until_another_handoff_or_a_reset(s):
    front = ScriptedModel([call("transfer_to_back"), "front", call("transfer_to_back"), "anew"])
    back = ScriptedModel(["back", call("transfer_to_front"), "back again"])
    registry = ToolRegistry()
    agent = Agent(front, name="front", system="Greet.", registry=registry)
    registry.add(to(Agent(back, name="back", system="Refund.", tools=[to(agent)])))
    handle = s.spawn(agent).send("1")
    assert [e.to async for e in handle.events() if isinstance(e, HandedOff)] == ["back"]
    assert [(await agent.ask(n)).response for n in "23"] == ["front", "back again"]
    first = back.requests[0]
    assert (first.system, [t.name for t in first.tools]) == ("Refund.", ["transfer_to_front"])
    assert first.messages == agent.messages[:3]
    await agent.reset()
    assert ((await agent.ask("4")).response, len(agent.messages)) == ("anew", 2)


async def test_hooks_limits_and_budget_stay_the_spawned_agents(s):
    own = {"hooks": Hooks(before_tool=lambda *_: Deny()), "limits": Limits(max_steps=1)}
    target = Agent(ScriptedModel(lambda _: call("echo")), name="b", tools=[echo], **own)
    hooks = Hooks(before_tool=lambda ctx, call: seen.append(call.name))
    seen = []
    agent = scripted(call("transfer_to_b"), tools=[to(target)], hooks=hooks, budget=Budget(3))
    assert (await s.spawn(agent).ask("go")).stopped == "budget"
    assert seen == ["transfer_to_b", "echo", "echo"]
    assert not any(failed for _, failed in outcomes(agent.messages))


async def test_the_first_transfer_of_a_step_wins_and_survives_a_cancel(s, autojump_clock):
    tools = [to(Agent(ScriptedModel([name]), name=name)) for name in "ab"]
    step = [call("transfer_to_a"), call("transfer_to_b"), call("nap", seconds=9)]
    agent = s.spawn(scripted(step, tools=[*tools, nap], limits=Limits(max_parallel_tools=1)))
    handle = agent.send("go")
    await trio.sleep(1)
    handle.cancel()
    assert [failed for _, failed in outcomes((await aborted(handle)).messages)] == [0, 1, 1]
    assert (await agent.ask("who?")).response == "a"


async def test_a_denied_transfer_changes_nothing(s):
    hooks = Hooks(before_tool=lambda *_: Deny())
    agent = scripted(call("transfer_to_b"), "me", tools=[to(scripted(name="b"))], hooks=hooks)
    assert (await s.spawn(agent).ask("go")).response == "me"


async def test_each_copy_of_a_subagent_hands_over_anew_and_the_target_brings_its_deps(s):
    async def whose(ctx: ToolContext) -> str:
        seen.append(ctx.deps)
        return ""

    seen = []
    target = scripted(None, call("whose"), "B", name="b", tools=[whose], deps="b")
    child = scripted([call("whose"), call("transfer_to_b")], tools=[whose, to(target)])
    lead = s.spawn(lead_of(child, deps="lead"))
    await lead.ask("1")
    await lead.ask("2")
    assert (outcomes(lead.messages), seen) == ([("B", False)] * 2, ["lead", "b"] * 2)
