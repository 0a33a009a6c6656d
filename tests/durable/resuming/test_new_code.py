"""A resume uses today's code, which is bound by what is on record."""

import pytest

from retinue import (
    Agent,
    ApprovalRequested,
    Compacted,
    Deny,
    Hooks,
    Limits,
    Message,
    PromptCompactor,
    Text,
    ToolCall,
    ToolFinished,
    handoff,
    parallelize,
    tool,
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
from tests.durable.kit import events_of, raises_code, running_here, until
from tests.durable.resuming.kit import Stall, is_unknown, stored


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


@pytest.mark.parametrize("change", ["no tool", "a veto", "no subagent"])
async def test_an_approval_for_a_call_that_todays_code_cannot_make_is_withdrawn(site, change):
    paid, stall = [], Stall()

    def lead(*tools, **hooks):
        steps, tools = (call("pay"), call("stall")), [*tools, stall.tool]
        child = scripted(*steps, name="child", tools=tools, hooks=Hooks(**hooks))
        return lead_of(child, hooks=Hooks(approve="defer"))

    def veto(ctx, asked):
        return Deny("no more payments") if asked.name == "pay" else None

    today = {
        "no tool": lead(),
        "a veto": lead(guarded(paid), before_tool=veto),
        "no subagent": scripted("", call("stall"), tools=[stall.tool]),
    }
    await site.begin(lead(guarded(paid)), stored(ApprovalRequested))
    async with site.worker(today[change]) as s:
        await site.wake(s)
        await stall.reached()
        assert await s.approvals() == []
    assert paid == []


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("decision", [True, False, None])
@pytest.mark.parametrize("change", ["no approval", "no approver", "says yes", "other call"])
async def test_a_stored_request_and_its_decision_bind_later_code(site, change, decision, depth):
    """With `None`, it is still undecided when the new worker takes it up, and is denied later."""
    paid = []

    def team(approval=True, approve="defer", amount=2):
        hooks = Hooks(before_tool=lambda ctx, asked: ToolCall("", "pay", {"amount": amount}))
        tools = [guarded(paid, approval=approval)]
        if depth:
            child = scripted(call("pay"), "ok", name="child", tools=tools, hooks=hooks)
            return lead_of(child, hooks=Hooks(approve=approve))
        hooks = Hooks(approve=approve, before_tool=hooks.before_tool)
        return scripted(call("pay"), "done", tools=tools, hooks=hooks)

    today = {
        "no approval": team(approval=lambda amount: False),
        "no approver": team(approval=False, approve=None),
        "says yes": team(approve=lambda request: True),
        "other call": team(amount=9),
    }[change]
    handle_id = await site.begin(team(), stored(ApprovalRequested))
    async with site.worker() as s:
        (request,) = await s.approvals()
        if decision is not None:
            assert await s.decide(request.id, decision)
    async with site.worker(today) as s:
        handle = await s.handle(handle_id)
        if decision is None:
            await site.wake(s)
            await until(lambda: running_here(s))
            assert await s.approvals() == [request]
            assert await s.decide(request.id, False)
        assert (await handle.result()).unwrap() == "done"
        told = next(e.result for e in await events_of(handle) if isinstance(e, ToolFinished))
    assert (paid, told.content) == (([2], "paid 2") if decision else ([], "The call was denied."))


@pytest.mark.parametrize(("old", "new"), [(False, True), (True, False)])
async def test_a_call_runs_again_only_if_it_was_and_is_idempotent(site, old, new):
    before, after = Stall(idempotent=old), Stall(idempotent=new, times=0)
    handle_id = await site.begin(scripted(call("stall"), tools=[before.tool]), before.reached)
    result = await site.finish(scripted(call("stall"), "done", tools=[after.tool]), handle_id)
    assert (after.call_ids, is_unknown(*results(result.turn.messages))) == ([], True)


async def test_a_subagent_that_has_become_a_function_does_not_start_its_work_over(site):
    stall, ran = Stall(), []

    @tool(idempotent=True)
    async def child(task: str) -> str:
        ran.append(task)
        return "again"

    old = lead_of(scripted(call("stall"), name="child", tools=[stall.tool]))
    handle_id = await site.begin(old, stall.reached)
    result = await site.finish(scripted("", "done", tools=[child]), handle_id)
    assert (ran, is_unknown(*results(result.turn.messages))) == ([], True)


async def test_a_batch_that_has_begun_is_not_refused_by_a_lower_limit(site):
    stall, steps = Stall(), (batch("stall", {}, {}), "done")
    old = scripted(*steps, tools=[parallelize(stall.tool, max_concurrency=1)])
    new = scripted(*steps, tools=[parallelize(stall.tool, max_items=1)])
    result = await site.finish(new, await site.begin(old, stall.reached))
    first, second = results(result.turn.messages)[0].content.split("},{")
    assert ("outcome is unknown" in first, "finished" in second) == (True, True)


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
