"""A resume uses today's code."""

import pytest

from retinue import (
    Agent,
    ApprovalRequested,
    Compacted,
    Hooks,
    Limits,
    Message,
    PromptCompactor,
    Text,
    ToolCall,
    ToolFinished,
    handoff,
    parallelize,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    assert_sound,
    batch,
    echo,
    guarded,
    lead_of,
    results,
    scripted,
    texts,
)
from tests.hosted.kit import events_of, raises_code
from tests.resuming.kit import Stall, is_unknown, stored


async def test_a_tool_that_is_gone_gives_an_error_result(site):
    stall, one_by_one = Stall(idempotent=True), Limits(max_parallel_tools=1)
    steps = [call("stall"), call(echo)], "done"
    old = scripted(*steps, tools=[stall.tool, echo], limits=one_by_one)
    result = await site.finish(scripted(*steps), await site.begin(old, stall.reached))
    started, waiting = results(result.turn.messages)
    assert is_unknown(started)
    assert waiting.is_error and "Unknown tool 'echo'" in waiting.content


async def test_a_batch_that_is_gone_tells_which_items_were_done(site):
    stall = Stall()
    steps = batch("stall", {}, {}), "done"
    old = scripted(*steps, tools=[parallelize(stall.tool)])
    result = await site.finish(scripted(*steps), await site.begin(old, stored(ToolFinished)))
    (answer,) = results(await site.history())
    assert (result.unwrap(), is_unknown(answer)) == ("done", True)
    assert answer.content.count(": finished") == 1


@pytest.mark.parametrize("change", ["no tool", "no approval", "other call", "no subagent"])
async def test_an_approval_that_todays_code_does_not_ask_for_is_withdrawn(site, change):
    paid, stall = [], Stall()

    def lead(*tools, **hooks):
        steps, tools = (call("pay"), call("stall")), [*tools, stall.tool]
        child = scripted(*steps, name="child", tools=tools, hooks=Hooks(**hooks))
        return lead_of(child, hooks=Hooks(approve="defer"))

    def pay_more(ctx, asked):
        return ToolCall("", "pay", {"amount": 9}) if asked.name == "pay" else None

    today = {
        "no tool": lead(),
        "no approval": lead(guarded(paid, approval=False)),
        "other call": lead(guarded(paid), before_tool=pay_more),
        "no subagent": scripted("", call("stall"), tools=[stall.tool]),
    }
    await site.begin(lead(guarded(paid)), stored(ApprovalRequested))
    async with site.worker(today[change]) as s:
        await stall.reached()
        assert await s.approvals() == []
    assert paid == ([1] if change == "no approval" else [])


@pytest.mark.parametrize("is_gone", [False, True])
async def test_a_handoff_target_speaks_after_a_resume_unless_it_is_gone(site, is_gone):
    stall = Stall()

    def desk(name, target=None, *tools):
        first = call(f"transfer_to_{target.name}") if target else call("stall")
        transfers = [handoff(target, description="Pass on.")] if target else []
        return Agent(ScriptedModel([first, f"{name} here"]), name=name, tools=[*transfers, *tools])

    old = desk("front", desk("middle", desk("back", None, stall.tool)))
    handle_id = await site.begin(old, stall.reached)
    new = Agent(ScriptedModel(lambda _: "front here")) if is_gone else old
    result = await site.finish(new, handle_id)
    assert result.unwrap() == ("front here" if is_gone else "back here")


async def test_a_factory_that_fails_ends_the_resumed_turn_with_a_valid_history(site):
    stall, made = Stall(), iter([None, Agent(ScriptedModel(["next"]))])
    agent = scripted(call("stall"), tools=[stall.tool])
    handle_id = await site.begin(agent, stall.reached)
    async with site.worker() as s:
        s.host("agent", lambda id: next(made) or 1 / 0)
        with raises_code("REMOTE_ERROR", "ZeroDivisionError"):
            await (await s.handle(handle_id)).result()
        assert (await s.address("agent", "1").ask("again")).unwrap() == "next"
    assert is_unknown(*results(await site.history()))


async def test_a_seed_history_is_used_once(site):
    stall = Stall()

    def seeded(text):
        history = [Message("user", (Text(text),))]
        return scripted(call("stall"), "done", tools=[stall.tool], history=history)

    await site.finish(seeded("new"), await site.begin(seeded("old"), stall.reached))
    assert texts(await site.history()) == ["old", "go"]


async def test_a_long_turn_compacts_between_steps_after_a_resume(site):
    stall = Stall()
    steps = [call(echo, text="word " * 40) for _ in range(40)]
    steps[5] = call("stall")
    compactor = PromptCompactor(ScriptedModel(lambda _: "Echoes."), threshold_tokens=2000)
    model = ScriptedModel([*steps, "done"])
    agent = Agent(model, tools=[echo, stall.tool], compactor=compactor)
    handle_id = await site.begin(agent, stall.reached)
    async with site.worker(agent) as s:
        events = await events_of(await s.handle(handle_id))
    assert sum(isinstance(event, Compacted) for event in events) >= 2
    assert max(len(request.messages) for request in model.requests) < 50
    assert_sound(history := await site.history())
    assert history[-1].text == "done"
