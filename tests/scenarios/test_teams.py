import pytest
import trio

from retinue import (
    Agent,
    ApprovalRequested,
    Budget,
    Deny,
    Hooks,
    Limits,
    Supervisor,
    ToolRegistry,
    handoff,
    peer,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    aborted,
    assert_sound,
    delegate,
    echo,
    guarded,
    lead_of,
    nap,
    outcomes,
    roles,
    scripted,
    texts,
)
from tests.support.hosts import on_both_hosts


def peers(s, **asks):
    """Agents that each ask the peers named by the letters given."""
    registry = ToolRegistry()
    agents = {}
    for name, others in asks.items():
        steps = [[call(other, task="go") for other in others]] if others else []
        agents[name] = s.spawn(scripted(*steps, name, name=name, registry=registry))
        registry.add(peer(agents[name], description="Ask."))
    return agents


async def test_loops_by_handoff_stop_after_exactly_n_requests_and_can_continue(s):
    model = ScriptedModel([call(f"transfer_to_{name}") for name in "bababab"] + ["done"])
    registry = ToolRegistry()
    a = Agent(model, name="a", registry=registry, limits=Limits(max_steps=7))
    b = Agent(model, name="b", tools=[handoff(a, description="Back.")])
    registry.add(handoff(b, description="On."))
    assert ((await s.spawn(a).ask("go")).stopped, len(model.requests)) == ("max-steps", 7)
    assert not any(failed for _, failed in outcomes(a.messages))
    assert (await a.ask("finish")).response == "done"


async def test_limits_are_inherited_through_three_levels(s, autojump_clock):
    async def fan_out(request):
        await trio.sleep(1)
        return [call(request.tools[0].name, task="go")] * 5

    model = ScriptedModel(fan_out)
    agent = Agent(model, name="leaf", tools=[echo])
    for name in ("middle", "top"):
        agent = Agent(model, name=name, tools=[delegate(agent)])
    result = await s.spawn(agent).ask("go", budget=Budget(requests=10))
    assert (result.stopped, len(model.requests), result.usage.requests) == ("budget", 10, 10)


@pytest.mark.parametrize(
    ("asks", "closer", "cycle"),
    [({"a": "a"}, "a", "a -> a"), ({"a": "b", "b": "a"}, "b", "b -> a -> b")],
)
async def test_deadlock_through_peers_fails_at_once_and_names_the_cycle(s, asks, closer, cycle):
    agents = peers(s, **asks)
    assert (await agents["a"].ask("go")).response == "a"
    ((text, failed),) = outcomes(agents[closer].messages)
    assert failed and cycle in text
    assert texts(agents["a"].messages) == ["go"]


@on_both_hosts
async def test_deadlock_is_not_seen_in_a_diamond_of_peers(s):
    agents = peers(s, a="bc", b="d", c="d", d="")
    await agents["a"].ask("go")
    assert outcomes(agents["b"].messages + agents["c"].messages) == [("d", False)] * 2


async def test_steering_follows_the_results_of_the_batch(s, autojump_clock):
    model = ScriptedModel([[call("nap", seconds=2), call("nap", seconds=3)], "done"])
    agent = s.spawn(Agent(model, tools=[nap]))
    handle = agent.send("go")
    await trio.sleep(1)
    assert agent.steer("left").id == handle.id
    await handle.result()
    seen = model.requests[1].messages
    assert (roles(seen), seen[-1].text) == (["user", "assistant", "tool", "user"], "left")
    assert outcomes(seen) == [("slept 2", False), ("slept 3", False)]


@pytest.mark.parametrize("interrupt", [False, True])
@pytest.mark.parametrize("moment", range(8))
async def test_steering_at_any_event_up_to_the_end_is_delivered_once(moment, interrupt):
    def on_event(event):
        events.append(event)
        if len(events) == moment + 1:
            handles.append(agent.steer("left", interrupt=interrupt))

    events, handles = [], []
    model = ScriptedModel([call("echo"), "one", "two", "three"])
    async with Supervisor(on_event=on_event) as s:
        agent = s.spawn(Agent(model, tools=[echo]))
        agent.send("go")
    assert (await handles[0].result()).ok
    assert texts(agent.messages) == texts(model.requests[-1].messages) == ["go", "left"]
    assert_sound(agent.messages)


@pytest.mark.parametrize("answer", [True, Deny("too much"), "cancel"])
async def test_nested_approval_reaches_the_root(s, autojump_clock, answer):
    paid, model = [], ScriptedModel([call("pay"), "done"])
    leaf = Agent(model, name="leaf", tools=[guarded(paid)])
    handle = s.spawn(lead_of(lead_of(leaf, "middle"), hooks=Hooks(approve="defer"))).send("go")
    await trio.sleep(1)
    (request,) = await s.approvals()
    assert request.path == ("lead", "middle#1", "leaf#2")
    if answer == "cancel":
        handle.cancel()
        assert not await s.decide(request.id, True)
        await aborted(handle)
    else:
        assert await s.decide(request.id, answer)
        await handle.result()
        told = ("paid 1", False) if answer else ("The call was denied: too much", True)
        assert outcomes(model.requests[1].messages) == [told]
    shown = [e.request async for e in handle.events() if isinstance(e, ApprovalRequested)]
    assert (shown, await s.approvals(), paid) == ([request], [], [1] if answer is True else [])


async def test_parallel_approvals_each_reach_their_own_call(s, autojump_clock):
    step = [call("pay", amount=n) for n in range(3)]
    agent = s.spawn(scripted(step, "done", tools=[guarded([])], hooks=Hooks(approve="defer")))
    handle = agent.send("go")
    await trio.sleep(1)
    ids = {request.arguments["amount"]: request.id for request in await s.approvals()}
    for amount, decision in [(2, Deny("two")), (1, True), (0, False)]:
        assert await s.decide(ids[amount], decision)
    told = [text for text, _ in outcomes((await handle.result()).turn.messages)]
    assert told == ["The call was denied.", "paid 1", "The call was denied: two"]
