"""`agent.clear()` aborts all of that agent's pending handles."""

import threading

import pytest
import trio

from retinue import Agent, AgentAbortError, Limits, StepCompleted, Supervisor, Usage
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    Stalling,
    assert_sound,
    counts,
    lead_of,
    nap,
    requests,
    results,
    roles,
    scripted,
)


def sleeper(name="sleeper", **options):
    return scripted(call("nap", seconds=60), "awake", name=name, tools=[nap], **options)


async def abort_of(handle):
    with pytest.raises(AgentAbortError) as caught:
        await handle.result()
    assert handle.state == "aborted"
    return caught.value


async def test_it_aborts_the_running_handle_and_every_queued_one(s, autojump_clock):
    agent = s.spawn(sleeper())
    running, *queued = handles = [agent.send(f"task {n}") for n in range(4)]
    await trio.sleep(1)
    assert agent.clear("user left") == 4
    assert [handle.state for handle in handles] == ["running", "aborted", "aborted", "aborted"]
    assert (agent.clear(), running.cancel(), agent.stop()) == (0, False, False)

    error = await abort_of(running)
    assert (error.reason, error.name, error.code) == ("user left", "AbortError", "ABORTED")
    assert (error.turn.id, error.turn.status) == (running.id, "aborted")
    assert error.messages == error.turn.messages == agent.messages
    assert counts(error.usage) == requests(1)
    for handle in queued:
        error = await abort_of(handle)
        assert (error.turn, error.messages, error.partial) == (None, (), None)
        assert (error.reason, error.usage) == ("user left", Usage())


async def test_the_history_stays_and_a_send_straight_after_it_runs(s, autojump_clock):
    model = ScriptedModel(["one", [call("nap", seconds=1), call("nap", seconds=9)], "three"])
    agent = s.spawn(Agent(model, tools=[nap]))
    done = agent.send("first")
    agent.send("second")
    await trio.sleep(2)
    assert agent.clear() == 1
    assert (await agent.send("third").result()).response == "three"
    assert (await done.result()).response == "one"
    assert [m.text for m in agent.messages] == ["first", "one", "second", "", "", "third", "three"]
    assert [result.is_error for result in results(agent.messages)] == [False, True]


async def test_with_nothing_pending_it_does_nothing(s):
    agent = scripted("hi")
    assert agent.clear() == 0
    assert s.spawn(agent).clear() == 0
    assert (await agent.ask("hi")).ok


async def test_keep_running_spares_the_running_turn(s, autojump_clock):
    agent = s.spawn(sleeper())
    running, queued = agent.send("a"), agent.send("b")
    await trio.sleep(1)
    assert agent.clear(keep_running=True) == 1
    await abort_of(queued)
    assert (await running.result()).response == "awake"


async def test_in_mid_stream_the_partial_message_is_reported_and_not_stored(s, autojump_clock):
    agent = s.spawn(Agent(Stalling("Once ", "upon")))
    handle = agent.send("story")
    await trio.sleep(1)
    agent.clear()
    assert (await abort_of(handle)).partial.text == "Once upon"
    assert roles(agent.messages) == ["user"]


async def test_it_reaches_askers_those_that_wait_for_room_and_a_queued_reset(s, autojump_clock):
    agent = s.spawn(sleeper(), capacity=1)

    async def aborted(operation, *arguments):
        with pytest.raises(AgentAbortError):
            await operation(*arguments)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(aborted, agent.ask, "go")
        await trio.sleep(1)
        nursery.start_soon(aborted, agent.reset)
        await trio.sleep(1)
        assert agent.clear() == 4
    assert roles(agent.messages) == ["user", "assistant", "tool"]


async def test_it_ends_the_subagents_counts_their_usage_and_leaves_other_agents_alone(
    s, autojump_clock
):
    lead, other = s.spawn(lead_of(lead_of(sleeper(), "middle"))), s.spawn(sleeper("other"))
    handle, untouched = lead.send("go"), other.send("go")
    await trio.sleep(1)
    assert lead.clear() == 1
    error = await abort_of(handle)
    assert s.tree().children[0].children == ()
    assert counts(error.usage) == requests(3)
    assert "nap" not in repr(vars(error))
    assert (await untouched.result()).ok


async def test_clearing_a_shared_agent_withdraws_only_the_asker_or_fails_only_its_call(
    s, autojump_clock
):
    expert = s.spawn(sleeper())

    async def consult() -> object:
        return await expert.ask("question")

    lead = s.spawn(scripted(call("consult"), "done", tools=[consult]))
    other, withdrawn = expert.send("unrelated"), lead.send("go")
    await trio.sleep(1)
    lead.clear()
    await abort_of(withdrawn)
    assert (other.state, s.tree().children[0].queued) == ("running", 0)

    handle = lead.send("again")
    await trio.sleep(1)
    assert expert.clear("busy") == 2
    (result,) = results((await handle.result()).turn.messages)
    assert (result.content, result.is_error) == ("Aborted: busy", True)


async def test_a_tool_may_clear_its_own_agent_and_keeps_its_result(s, autojump_clock):
    async def give_up() -> int:
        return agent.clear()

    calls = [call("give_up"), call("nap", seconds=1)]
    agent = s.spawn(scripted(calls, tools=[give_up, nap], limits=Limits(max_parallel_tools=1)))
    first, second = agent.send("a"), agent.send("b")
    assert [result.content for result in results((await abort_of(first)).messages)] == [
        "2",
        "The turn was aborted before this call ran.",
    ]
    assert second.state == "aborted"


@pytest.mark.parametrize("step", ["answer", call("nap", seconds=0)])
async def test_on_event_may_clear_and_the_step_is_kept_but_not_acted_on(step):
    def watch(event):
        if isinstance(event, StepCompleted):
            agent.clear()

    async with Supervisor(on_event=watch) as s:
        agent = s.spawn(scripted(step, tools=[nap]))
        error = await abort_of(agent.send("go"))
    assert (error.messages[1].role, error.partial) == ("assistant", None)
    assert "slept" not in repr(error.messages)
    assert_sound(agent.messages)


async def test_it_waits_for_a_sync_tool_and_keeps_its_result():
    started, release = threading.Event(), threading.Event()

    def pay() -> str:
        started.set()
        release.wait()
        return "paid"

    async with Supervisor() as s:
        agent = s.spawn(scripted(call("pay"), "done", tools=[pay]))
        handle = agent.send("go")
        await trio.to_thread.run_sync(started.wait)
        agent.clear()
        await trio.testing.wait_all_tasks_blocked()
        state = handle.state
        release.set()
        (result,) = results((await abort_of(handle)).messages)
    assert (state, result.content, result.is_error) == ("running", "paid", False)


async def test_it_reaches_the_queue_of_an_agent_that_is_restarting(s, autojump_clock):
    agent = s.spawn(scripted(ValueError("bug")))
    crashed, queued = agent.send("a"), agent.send("b")
    with pytest.raises(ValueError, match="bug"):
        await crashed.result()
    assert (s.tree().children[0].state, agent.clear()) == ("restarting", 1)
    assert (await abort_of(queued)).turn is None
