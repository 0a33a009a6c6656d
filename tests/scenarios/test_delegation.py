import pytest
import trio

from retinue import Agent, AgentAbortError, Limits, ToolRegistry, TurnStarted
from retinue.testing import ScriptedModel, call
from tests.agents.kit import delegate, echo, lead_of, nap, scripted


def self_delegating(*steps):
    registry = ToolRegistry([nap])
    agent = scripted(*steps, name="me", registry=registry)
    registry.add(delegate(agent))
    return agent


def descendants(node):
    return sum(1 + descendants(child) for child in node.children)


async def test_loops_stop_after_exactly_n_requests_and_can_continue(s):
    model = ScriptedModel([call("echo")] * 7 + ["done"])
    agent = s.spawn(Agent(model, tools=[echo], limits=Limits(max_steps=7)))
    assert ((await agent.ask("go")).stopped, len(model.requests)) == ("max-steps", 7)
    assert (await agent.ask("finish")).response == "done"


async def test_unbounded_spawning_meets_the_depth_limit_and_one_cancel_ends_it(s, autojump_clock):
    agent = self_delegating([call("me", task="go")] * 2 + [call("nap", seconds=60)])
    handle = s.spawn(agent).send("go")
    await trio.sleep(1)
    assert descendants(s.tree()) == 2**9 - 1
    handle.cancel()
    with pytest.raises(AgentAbortError) as caught:
        await handle.result()
    assert (descendants(s.tree()), caught.value.usage.requests) == (1, 2**9 - 1)


async def test_unbounded_spawning_meets_the_parallelism_limit(s, autojump_clock):
    child = scripted(call("nap", seconds=2), "done", name="child", tools=[nap])
    lead = scripted([call("child", task="go")] * 300, "done", tools=[delegate(child)])
    handle = s.spawn(lead).send("go")
    await trio.sleep(1)
    assert descendants(s.tree().children[0]) == 256
    assert (await handle.result()).usage.requests == 602


async def test_subagent_events_are_live_tagged_and_kept_out_of_the_history(s, autojump_clock):
    leaf = scripted(call("nap", seconds=1), "SECRET", name="leaf", tools=[nap])
    tools = [delegate(lead_of(leaf, "a")), delegate(scripted("B", name="b"))]
    lead = scripted([call("a", task="go"), call("b", task="go")], "done", name="top", tools=tools)
    handle = s.spawn(lead).send("go")
    seen = {}
    async for event in handle.events():
        seen.setdefault("/".join(name.split("#")[0] for name in event.path), []).append(event)
        if isinstance(event, TurnStarted):
            assert trio.current_time() == 0
    assert set(seen) == {"top", "top/a", "top/b", "top/a/leaf"}
    for path, parent, position in [
        ("top/a", "top", 0),
        ("top/b", "top", 1),
        ("top/a/leaf", "top/a", 0),
    ]:
        first, *_, last = seen[path]
        assert (first.turn_id, last.status) == (last.turn_id, "done")
        assert {e.parent_call_id for e in seen[path]} == {
            seen[parent][1].message.calls[position].id
        }
    assert "SECRET" not in repr(lead.messages)
