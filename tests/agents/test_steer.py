import pytest
import trio

from retinue import Agent, Hooks, Limits, ModelFailure
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    InOrder,
    Stalling,
    aborted,
    delegate,
    nap,
    outcomes,
    roles,
    scripted,
    texts,
)


def slowly(*replies):
    remaining = iter(replies)

    async def reply(_):
        await trio.sleep(2)
        return next(remaining)

    return ScriptedModel(reply)


async def test_with_no_turn_running_a_steer_is_a_send(s):
    agent = s.spawn(scripted("hello"))
    assert (await agent.steer("hi", interrupt=True).result()).response == "hello"


@pytest.mark.parametrize("during", ["request", "check_output"])
async def test_a_steer_during_the_answer_gets_another_answer(s, autojump_clock, during):
    hooks = Hooks(check_output=lambda *_: trio.sleep(2))
    agent = s.spawn(Agent(slowly("first", "second"), hooks=hooks))
    handle = agent.send("go")
    await trio.sleep(1 if during == "request" else 3)
    assert {agent.steer(text).id for text in "ab"} == {handle.id}
    assert (await handle.result()).response == "second"
    assert [m.text for m in agent.messages] == ["go", "first", "a", "b", "second"]


@pytest.mark.parametrize("during", ["request", "check_output"])
async def test_a_steer_with_no_step_left_is_reported_as_a_stop(s, autojump_clock, during):
    hooks = Hooks(check_output=lambda *_: trio.sleep(2))
    agent = s.spawn(Agent(slowly("first"), hooks=hooks, limits=Limits(max_steps=1)))
    agent.send("go")
    await trio.sleep(1 if during == "request" else 3)
    result = await agent.steer("more").result()
    assert (result.response, result.stopped) == ("first", "max-steps")


async def test_an_interrupt_cuts_the_request_and_counts_its_usage(s, autojump_clock):
    agent = s.spawn(Agent(InOrder(Stalling("wrong"), ScriptedModel(["right"]))))
    agent.send("go")
    await trio.sleep(1)
    result = await agent.steer("no", interrupt=True).result()
    assert [m.text for m in agent.messages] == ["go", "no", "right"]
    assert (result.usage.requests, result.usage.input_tokens) == (2, 17)


async def test_an_interrupt_ends_the_children_and_keeps_finished_results(s, autojump_clock):
    model = ScriptedModel([[call("nap", seconds=1), call("child", task="go")], "done"])
    agent = s.spawn(Agent(model, tools=[nap, delegate(Agent(Stalling(), name="child"))]))
    agent.send("go")
    await trio.sleep(2)
    assert (await agent.steer("enough", interrupt=True).result()).response == "done"
    assert outcomes(agent.messages) == [
        ("slept 1", False),
        ("The user interrupted while this call ran.", True),
    ]
    assert s.tree().children[0].children == ()


@pytest.mark.parametrize("end", ["max-steps", "stop", "failure", "cancel"])
async def test_a_steer_that_the_turn_cannot_act_on_joins_the_history(s, autojump_clock, end):
    model = slowly(ModelFailure("down", "api_error") if end == "failure" else "first")
    agent = s.spawn(Agent(model, limits=Limits(max_steps=1 if end == "max-steps" else 9)))
    agent.send("go")
    await trio.sleep(1)
    handle = agent.steer("late")
    if end == "cancel":
        handle.cancel()
        await aborted(handle)
    else:
        assert end != "stop" or agent.stop()
        result = await handle.result()
        assert (result.stopped if result.ok else "failure") == end
    assert (texts(agent.messages), roles(agent.messages)[-1]) == (["go", "late"], "user")
    assert len(model.requests) == 1


async def test_a_steer_after_a_cancel_is_a_turn_of_its_own(s, autojump_clock):
    agent = s.spawn(Agent(InOrder(Stalling(), ScriptedModel(["new"]))))
    handle = agent.send("go")
    await trio.sleep(1)
    handle.cancel()
    assert (await agent.steer("instead").result()).response == "new"
