import pytest
import trio

from retinue import (
    Agent,
    AgentAbortError,
    FailureError,
    Instruct,
    InstructVariableError,
    Limits,
    ModelFailure,
    ModelOptions,
    RefusalFailure,
    Text,
    ToolContext,
)
from retinue.models import ModelResponse
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    City,
    assert_sound,
    counts,
    echo,
    nap,
    requests,
    results,
    roles,
    scripted,
)


@pytest.mark.parametrize(("width", "seconds"), [(256, 3), (1, 6)])
async def test_calls_run_together_and_are_answered_in_call_order(s, autojump_clock, width, seconds):
    calls = [call("nap", seconds=n) for n in (3, 1, 2)]
    agent = s.spawn(scripted(calls, "done", tools=[nap], limits=Limits(max_parallel_tools=width)))
    result = await agent.ask("go")
    assert [r.content for r in results(agent.messages)] == ["slept 3", "slept 1", "slept 2"]
    assert (result.response, result.stopped, trio.current_time()) == ("done", None, seconds)
    assert (result.turn.status, result.turn.messages) == ("done", agent.messages)
    assert counts(result.usage) == counts(result.usage.by_model["scripted"]) == requests(2)


async def test_events_tell_a_turn_in_order(s):
    async def work(ctx: ToolContext) -> None:
        ctx.emit("half")

    handle = s.spawn(scripted(call("work"), "done", tools=[work])).send("go")
    events = [event async for event in handle.events()]
    assert " ".join(type(event).__name__ for event in events) == (
        "TurnStarted StepCompleted ToolStarted ToolProgress ToolFinished "
        "TextDelta StepCompleted TurnEnded"
    )
    assert {(event.path, event.parent_call_id) for event in events} == {(("agent",), None)}
    assert (events[-1].turn_id, events[-1].usage) == (handle.id, handle.usage)


@pytest.mark.parametrize(
    ("step", "limits", "stopped", "steps"),
    [
        (["so far", call("echo")], Limits(max_steps=3), "max-steps", 3),
        (["so far", call("echo")], Limits(max_context_tokens=15), "token-limit", 1),
        (["so far", call("echo")], Limits(max_context_tokens=16), "max-steps", 100),
        (ModelResponse([Text("so far")], "max-output"), Limits(), "max-output", 1),
        (ModelResponse([Text("so far"), call("echo")], "max-output"), Limits(), "max-output", 1),
        ("so far", Limits(max_steps=1), None, 1),
    ],
)
async def test_a_turn_says_why_it_stopped(s, step, limits, stopped, steps):
    agent = s.spawn(Agent(ScriptedModel(lambda _: step), tools=[echo], limits=limits))
    result = await agent.ask("go")
    assert (result.response, result.stopped, result.usage.requests) == ("so far", stopped, steps)
    assert_sound(agent.messages)


async def test_stop_lets_the_batch_finish_and_binds_one_turn(s, autojump_clock):
    agent = s.spawn(scripted(call("nap", seconds=2), "done", tools=[nap]))
    assert not agent.stop()
    first, second = agent.send("a"), agent.send("b")
    await trio.sleep(1)
    assert agent.stop()
    result = await first.result()
    assert (result.stopped, results(result.turn.messages)[0].content) == ("stop", "slept 2")
    assert (await second.result()).stopped is None


async def test_the_timeout_aborts_a_turn_and_does_not_count_the_queue(s, autojump_clock):
    agent = s.spawn(scripted(call("nap", seconds=9), tools=[nap], limits=Limits(timeout=2)))
    for handle, end in [(agent.send("a"), 2), (agent.send("b"), 4)]:
        with pytest.raises(AgentAbortError, match="timeout of 2 seconds") as caught:
            await handle.result()
        assert (trio.current_time(), caught.value.turn.status) == (end, "aborted")
    assert_sound(agent.messages)


async def test_a_system_function_reads_deps_context_and_usage_at_each_step(s):
    def system(ctx):
        return f"{ctx.path[0]} {ctx.deps} {len(ctx.context)} {ctx.usage.requests}"

    model = ScriptedModel([call("echo"), "done", "again"])
    agent = s.spawn(Agent(model, name="a", system=system, deps="db", tools=[echo]))
    await agent.ask("go", context={"customer": "SECRET"})
    await agent.ask("go")
    assert [request.system for request in model.requests] == ["a db 1 0", "a db 1 1", "a db 0 0"]
    assert "SECRET" not in repr(model.requests)


async def test_a_sends_options_overlay_the_agents_and_a_forced_tool_binds_one_step(s):
    model, own = ScriptedModel([call("echo"), "a", "b"]), ModelOptions(temperature=1, reasoning=9)
    agent = s.spawn(Agent(model, tools=[echo], options=own))
    await agent.ask("go", options=ModelOptions(temperature=0, tool_choice="echo"))
    await agent.ask("go")
    assert [request.options for request in model.requests] == [
        ModelOptions(temperature=0, reasoning=9, tool_choice="echo"),
        ModelOptions(temperature=0, reasoning=9),
        own,
    ]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("{{a}}", "{{a}}"),
        (City("Oslo", 7), '{"name":"Oslo","population":7}'),
        (Instruct("{{a}} {{ b }}", inputs={"a": r"{{b}}\1", "b": [1]}), r"{{b}}\1 [1]"),
        (Instruct("{{a}}", vars="optional"), "{{a}}"),
    ],
)
async def test_an_input_is_shown_as_text(s, given, shown):
    assert (await s.spawn(scripted("ok")).ask(given)).turn.messages[0].text == shown


async def test_send_itself_raises_for_missing_variables(s):
    with pytest.raises(InstructVariableError, match="a, b") as caught:
        s.spawn(scripted("ok")).send(Instruct("{{a}} {{b}} {{a}}"))
    assert caught.value.missing_variables == ["a", "b"]


@pytest.mark.parametrize("failure", [ModelFailure("down", "overloaded", 529), RefusalFailure()])
async def test_a_failure_is_a_value_that_is_counted_and_not_stored(s, failure):
    agent = s.spawn(Agent(ScriptedModel([failure, "fine"])))
    result = await agent.ask("go")
    assert (result.ok, result.error.kind, result.turn.status) == (False, failure.kind, "failed")
    assert (roles(agent.messages), counts(result.usage)) == (["user"], requests(1))
    with pytest.raises(FailureError) as caught:
        result.unwrap()
    assert caught.value.failure is result.error
    assert (await agent.ask("again")).unwrap() == "fine"


async def test_reset_waits_its_place_in_the_mailbox(s, autojump_clock):
    agent = s.spawn(scripted(call("nap", seconds=1), "done", tools=[nap]))
    handle = agent.send("a")
    await agent.reset()
    assert (handle.state, agent.messages) == ("done", ())
    saved = (await handle.result()).turn.messages
    await agent.reset(saved)
    result = await agent.ask("b")
    assert agent.messages == saved + result.turn.messages


async def test_an_agent_keeps_its_history_and_queue_across_a_crash(s, autojump_clock):
    model = ScriptedModel([call("echo"), None, "back"])
    agent = s.spawn(Agent(model, tools=[echo]))
    crashed, queued = agent.send("a"), agent.send("b")
    with pytest.raises(TypeError, match="None"):
        await crashed.result()
    assert (await queued.result()).response == "back"
    assert roles(model.requests[-1].messages) == ["user", "assistant", "tool", "user"]
    assert (counts(crashed.usage), s.tree().children[0].restarts) == (requests(2), 1)
