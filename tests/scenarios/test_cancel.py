import gc

import anyio
import pytest
import trio

from retinue import Agent, AgentAbortError, ToolFatalError
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    InOrder,
    Stalling,
    counts,
    delegate,
    echo,
    nap,
    raising,
    results,
    roles,
    scripted,
)
from tests.support.hosts import on_both_hosts


async def cancelled(handle):
    assert handle.cancel()
    with pytest.raises(AgentAbortError) as caught:
        await handle.result()
    return caught.value


@on_both_hosts
async def test_cancel_unanswered_call_gets_a_result_and_the_next_send_works(s, autojump_clock):
    model = ScriptedModel([[call("nap", seconds=n) for n in (9, 0, 9)], "fine"])
    agent = s.spawn(Agent(model, tools=[nap]))
    handle = agent.send("go")
    await anyio.sleep(1)
    assert [r.is_error for r in results((await cancelled(handle)).messages)] == [True, False, True]
    assert (await agent.ask("again")).response == "fine"


async def test_cancel_partial_output_carries_the_deltas_and_completed_messages(s, autojump_clock):
    model = InOrder(ScriptedModel([call("echo")]), Stalling(*"12345"))
    handle = s.spawn(Agent(model, tools=[echo])).send("go")
    await trio.sleep(1)
    error = await cancelled(handle)
    assert (error.partial.text, roles(error.messages)) == ("12345", ["user", "assistant", "tool"])


@on_both_hosts
async def test_cancel_usage_includes_the_steps_the_child_and_the_cut_request(s, autojump_clock):
    child = Agent(Stalling("a", "b"), name="child")
    lead = scripted(call("echo"), call("child", task="go"), tools=[echo, delegate(child)])
    handle = s.spawn(lead).send("go")
    await anyio.sleep(1)
    error = await cancelled(handle)
    assert (counts(error.usage), error.partial) == ((3, 27, 12), None)


async def test_cancel_too_early_makes_no_request(s, autojump_clock):
    model = ScriptedModel(["never"])
    agent = s.spawn(Agent(model))
    error = await cancelled(agent.send("go"))
    await trio.sleep(1)
    assert (error.turn, model.requests, agent.messages) == (None, [], ())


async def test_cancel_scopes_are_not_held_by_dropped_event_streams(s, autojump_clock):
    handle = s.spawn(scripted(call("nap", seconds=2), "done", tools=[nap])).send("go")

    async def peek():
        async for _ in handle.events():
            break

    await trio.sleep(1)
    tasks = trio.lowlevel.current_statistics().tasks_living
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(peek)
    gc.collect()
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    assert (await handle.result()).response == "done"


@on_both_hosts
async def test_leaked_tasks_never_write_after_a_fatal_error(s, autojump_clock):
    writes = []

    async def write() -> None:
        await anyio.sleep(5)
        writes.append("late")

    tools = [write, raising(ToolFatalError(), after=1)]
    with pytest.raises(ToolFatalError):
        await s.spawn(scripted([call("write"), call("fail")], tools=tools)).ask("go")
    await anyio.sleep(3600)
    assert writes == []
