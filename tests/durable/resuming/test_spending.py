"""A resumed turn has its usage, its budgets, its limits and its deadline."""

import time

import pytest

from retinue import (
    Agent,
    AgentAbortError,
    Budget,
    Limits,
    TextDelta,
    ToolContext,
    ToolProgress,
    Usage,
)
from retinue.models import Price
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    Stalling,
    assert_sound,
    counts,
    delegate,
    echo,
    lead_of,
    outcomes,
    requests,
    results,
    scripted,
)
from tests.durable.resuming.kit import CrashingSite, Stall, stored


def looping(stall, **options):
    """Calls `stall` for ever, at a dollar a request."""
    model = ScriptedModel(lambda _: call("stall"), price=Price(100_000, 0))
    return Agent(model, name="looper", tools=[stall.tool], **options)


@pytest.mark.parametrize("given_to", ["send", "agent"])
@pytest.mark.parametrize(
    "budget", [Budget(requests=4), Budget(tokens=60), Budget(usd=4), Budget(tool_calls=3)], ids=str
)
async def test_a_budget_spans_every_resume(crashes, budget, given_to):
    stall = Stall(times=2)
    agent = looping(stall, budget=budget if given_to == "agent" else None)
    handle_id = await crashes.begin(
        agent, stall.reached, budget=budget if given_to == "send" else None
    )
    async with crashes.worker(agent):
        await stall.reached(times=2)
    result = await crashes.finish(agent, handle_id)
    assert (result.stopped, counts(result.usage), result.usage.usd) == ("budget", requests(4), 4)


async def test_a_call_that_runs_again_is_counted_once(site):
    stall = Stall(idempotent=True)
    agent = looping(stall, budget=Budget(tool_calls=2))
    await site.finish(agent, await site.begin(agent, stall.reached))
    assert (len(stall.call_ids), len(set(stall.call_ids))) == (3, 2)


@pytest.mark.parametrize("given_to", ["child", "tool", "lead"])
async def test_a_budget_above_a_subagent_spans_a_resume(site, given_to):
    stall, budgets = Stall(), dict.fromkeys(["child", "tool", "lead"])
    budgets[given_to] = Budget(requests=3)
    tools = [delegate(looping(stall, budget=budgets["child"]), budget=budgets["tool"])]
    agent = scripted(call("looper", task="go"), "done", tools=tools, budget=budgets["lead"])
    result = await site.finish(agent, await site.begin(agent, stall.reached))
    assert counts(result.usage) == requests(3 if given_to == "lead" else 5)
    assert "stopped early: budget" in results(result.turn.messages)[0].content


async def test_steps_and_repairs_are_counted_across_a_resume(site):
    stall = Stall()
    agent = looping(stall, limits=Limits(max_steps=3))
    result = await site.finish(agent, await site.begin(agent, stall.reached))
    assert (result.stopped, counts(result.usage)) == ("max-steps", requests(3))

    stall = Stall()
    agent = Agent(ScriptedModel(["bad", call("stall"), "worse", "1"]), tools=[stall.tool])
    result = await site.finish(agent, await site.begin(agent, stall.reached, output=int))
    assert (result.error.kind, result.error.text) == ("parse", "worse")


async def test_a_cut_request_is_sent_again_and_counts_if_it_could_be_recorded(site):
    handle_id = await site.begin(Agent(Stalling("par", "tial")), stored(TextDelta, 2))
    result = await site.finish(scripted("whole"), handle_id)
    assert [message.text for message in await site.history()] == ["go", "whole"]
    assert counts(result.usage) == (requests(1) if isinstance(site, CrashingSite) else (2, 17, 7))


async def test_what_a_tool_reported_is_kept(site):
    stall = Stall()

    async def search(ctx: ToolContext) -> str:
        ctx.report_usage(Usage(input_tokens=1000))
        ctx.emit("paid for")
        return await stall.tool(ctx)

    agent = lead_of(scripted(call(search), "ok", name="child", tools=[search]))
    result = await site.finish(agent, await site.begin(agent, stored(ToolProgress)))
    assert counts(result.usage) == (4, 1040, 20)


@pytest.fixture
def an_hour_passes(monkeypatch):
    now = time.time
    return lambda: monkeypatch.setattr(time, "time", lambda: now() + 3600)


async def test_the_deadline_is_on_the_wall_clock(site, an_hour_passes):
    stall = Stall(idempotent=True)
    agent = scripted(call("stall"), "done", tools=[stall.tool], limits=Limits(timeout=3000))
    handle_id = await site.begin(agent, stall.reached)
    an_hour_passes()
    with pytest.raises(AgentAbortError, match="timeout") as caught:
        await site.finish(agent, handle_id)
    assert (counts(caught.value.usage), len(stall.call_ids)) == (requests(1), 1)
    assert caught.value.messages == await site.history()
    assert_sound(caught.value.messages)


async def test_what_is_left_of_a_childs_time_runs_out(site, an_hour_passes):
    stall = Stall(idempotent=True, times=2)
    child = scripted(call("stall"), name="child", tools=[stall.tool], limits=Limits(timeout=3600.3))
    agent = scripted(call("child", task="go"), call(echo), "done", tools=[delegate(child), echo])
    handle_id = await site.begin(agent, stall.reached)
    an_hour_passes()
    (text, failed), last = outcomes((await site.finish(agent, handle_id)).turn.messages)
    assert (failed, "timeout" in text, last) == (True, True, ("echo", False))
