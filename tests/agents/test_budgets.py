import pytest
import trio

from retinue import (
    Actor,
    Agent,
    Budget,
    ModelFailure,
    Price,
    RetinueError,
    Supervisor,
    ToolContext,
    Usage,
    generate,
    peer,
)
from retinue.models import Fallback
from retinue.testing import ScriptedModel, call
from tests.agents.kit import Stalling, aborted, assert_sound, echo, lead_of, scripted

CENT = Price(input=500, output=1000)  # for each scripted request


def looping(**options):
    return ScriptedModel(lambda _: call("echo"), **options)


@pytest.mark.parametrize("place", ["send", "agent"])
@pytest.mark.parametrize(
    ("budget", "made"),
    [
        (Budget(requests=0), 0),
        (Budget(requests=3), 3),
        (Budget(tokens=31), 3),
        (Budget(tool_calls=2), 3),
        (Budget(usd=0.03), 3),
    ],
)
async def test_each_turn_stops_when_it_runs_out_and_can_go_on(s, place, budget, made):
    own, sent = (budget, None) if place == "agent" else (None, budget)
    agent = s.spawn(Agent(looping(price=CENT), tools=[echo], budget=own))
    for _ in range(2):
        result = await agent.ask("go", budget=sent)
        assert (result.stopped, result.usage.requests) == ("budget", made)
    assert_sound(agent.messages)


async def test_a_supervisor_and_a_group_bound_all_beneath_for_their_lifetime():
    async with Supervisor(budget=Budget(requests=5)) as s:
        group = s.group("team", budget=Budget(requests=2))
        inner = group.group("inner").spawn(Agent(looping(), tools=[echo]))
        outer = s.spawn(Agent(looping(), tools=[echo]))
        made = [(await agent.ask("go")).usage.requests for agent in (inner, inner, outer, outer)]
    assert made == [2, 0, 3, 0]


@pytest.mark.parametrize("tool", ["worker", "relay", "one_shot"])
async def test_a_budget_follows_every_ask_and_is_charged_once(tool):
    class Relay(Actor[str, str]):
        async def receive(self, message):
            return (await worker.ask(message)).response

    async def one_shot(task: str) -> str:
        return (await generate(model, task, tools=[echo])).response

    model = looping()
    async with Supervisor(budget=Budget(requests=6)) as s:
        worker, relay = s.spawn(Agent(model, name="worker", tools=[echo])), s.spawn(Relay("relay"))
        tools = [one_shot, peer(worker, description="Ask."), peer(relay, description="Ask.")]
        step = call(tool, **{"message" if tool == "relay" else "task": "go"})
        result = await s.spawn(scripted(step, tools=tools)).ask("go", budget=Budget(requests=4))
        assert (result.stopped, len(model.requests)) == ("budget", 3)
        assert (await worker.ask("go")).usage.requests == 2


async def test_a_cancelled_request_and_reported_usage_count(autojump_clock):
    async def spend(ctx: ToolContext) -> None:
        ctx.report_usage(Usage(requests=1))

    async with Supervisor(budget=Budget(requests=3)) as s:
        handle = s.spawn(Agent(Stalling())).send("go")
        await trio.sleep(1)
        handle.cancel()
        await aborted(handle)
        assert (await s.spawn(scripted(call("spend"), tools=[spend])).ask("go")).stopped == "budget"


@pytest.mark.parametrize(("limit", "made", "ok"), [(3, (2, 1), False), (4, (2, 2), True)])
async def test_each_model_that_a_fallback_tries_is_a_request(s, limit, made, ok):
    down, spare = ScriptedModel(lambda _: ModelFailure("down", "api_error", 500)), looping()
    agent = s.spawn(Agent(Fallback(down, spare), tools=[echo], budget=Budget(requests=limit)))
    result = await agent.ask("go")
    assert ((len(down.requests), len(spare.requests)), result.ok) == (made, ok)
    assert result.usage.requests == limit


@pytest.mark.parametrize("behind_fallback", [False, True])
async def test_a_usd_budget_refuses_a_model_with_no_price_before_its_request(s, behind_fallback):
    unpriced, down = looping(), ScriptedModel([], price=CENT)
    agent = s.spawn(Agent(Fallback(down, unpriced) if behind_fallback else unpriced))
    with pytest.raises(RetinueError, match="price") as caught:
        await agent.ask("go", budget=Budget(usd=1))
    assert (caught.value.code, unpriced.requests) == ("INVALID_OPTIONS", [])


async def test_a_typed_turn_that_runs_out_is_a_parse_failure_that_names_the_budget(s):
    result = await s.spawn(lead_of(scripted("x"))).ask("go", output=int, budget=Budget(requests=2))
    assert result.error.kind == "parse" and "budget" in result.error.message


@pytest.mark.parametrize(
    "make",
    [
        lambda: Budget(requests=-1),
        lambda: Budget(tokens=1.5),
        lambda: Budget(usd=float("nan")),
        lambda: Supervisor(budget=3),
        lambda: scripted(budget={"requests": 3}),
    ],
)
def test_an_impossible_budget_is_refused(make):
    with pytest.raises(RetinueError) as caught:
        make()
    assert caught.value.code == "INVALID_OPTIONS"
