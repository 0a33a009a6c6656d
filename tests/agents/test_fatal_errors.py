"""A child's fatal error reaches its parent rebuilt, with the original as its cause."""

import logging
import pickle

import pytest
import trio

from retinue import Actor, AgentAbortError, ToolContext, ToolFatalError, generate
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    assert_sound,
    counts,
    delegate,
    echo,
    lead_of,
    nap,
    raising,
    requests,
    results,
    roles,
    scripted,
)
from tests.support.hosts import on_both_hosts


def doomed(error, name="child", after=0):
    """An agent that talks of a secret, and then meets `error`."""
    steps = ["SECRET thought", call("echo", text="SECRET data")], call("fail")
    return scripted(*steps, name=name, system="SECRET", tools=[echo, raising(error, after=after)])


async def fatal_of(agent):
    with pytest.raises(ToolFatalError) as caught:
        await agent.ask("start")
    return caught.value


def chain(error):
    return [error, *chain(error.__cause__)] if error else []


async def test_the_caller_gets_the_very_object_filled_in_and_the_agent_lives_on(s):
    original = ToolFatalError()
    agent = s.spawn(doomed(original))
    assert await fatal_of(agent) is original
    assert (original.message, original.tool_name) == ("Fatal tool error", "fail")
    assert (original.messages, original.partial) == (agent.messages, None)
    assert counts(original.usage) == requests(2)
    assert [result.is_error for result in results(agent.messages)] == [False, True]
    assert s.tree().children[0].restarts == 0
    assert_sound(agent.messages)


@pytest.mark.parametrize("levels", [1, 2, 8])
@on_both_hosts
async def test_each_level_adds_one_link_with_its_own_tool_messages_and_usage(s, levels):
    original = ToolFatalError("disk gone", code="DISK", id="e1", details={"disk": 2})
    agent = doomed(original, "level0")
    for level in range(1, levels + 1):
        agent = lead_of(agent, f"level{level}")
    links = chain(await fatal_of(s.spawn(agent)))
    assert len(links) == levels + 1
    assert links[0].messages == agent.messages
    assert links.pop() is original
    for level, link in enumerate(reversed(links)):
        assert (link.message, link.code, link.id) == ("disk gone", "DISK", "e1")
        assert (link.details, link.partial) == ({"disk": 2}, None)
        assert link.tool_name == link.messages[1].calls[0].name == f"level{level}"
        assert roles(link.messages) == ["user", "assistant", "tool"]
        assert counts(link.usage) == requests(level + 3)


class Relay(Actor):
    async def receive(self, agent):
        return await agent.ask("go")


async def by_ask(child: object, ctx):
    await ctx.deps.spawn(child).ask("go")


async def by_spawn(child, ctx):
    await ctx.spawn(child).ask("go")


async def by_send(child, ctx):
    await ctx.spawn(child).send("go").result()


async def by_plain_actor(child, ctx):
    await ctx.deps.spawn(Relay()).ask(ctx.deps.spawn(child))


async def by_nested_nurseries(child, ctx):
    async def inner():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(by_ask, child, ctx)
            nursery.start_soon(trio.sleep_forever)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(inner)


@pytest.mark.parametrize("way", [by_ask, by_spawn, by_send, by_plain_actor, by_nested_nurseries])
async def test_the_rule_holds_for_a_hand_written_tool(s, way):
    original = ToolFatalError("no")

    async def consult(ctx: ToolContext) -> None:
        await way(doomed(original), ctx)

    lead = s.spawn(scripted(call("consult"), tools=[consult], deps=s))
    error = await fatal_of(lead)
    assert chain(error) == [error, original]
    assert (error.tool_name, original.tool_name) == ("consult", "fail")
    assert error.messages == lead.messages
    assert (counts(error.usage), counts(original.usage)) == (requests(3), requests(2))
    assert "SECRET" not in repr(error.messages)


async def test_the_rule_holds_for_generate_inside_a_tool(s):
    original = ToolFatalError()

    async def consult() -> None:
        await generate(ScriptedModel([call("fail")]), "go", tools=[raising(original)])

    error = await fatal_of(s.spawn(scripted(call("consult"), tools=[consult])))
    assert chain(error) == [error, original]
    assert counts(error.usage) == requests(2)


async def test_a_system_function_that_asks_leaves_the_childs_error_untouched(s):
    original = ToolFatalError()
    child = s.spawn(doomed(original))
    lead = s.spawn(scripted("never", system=lambda ctx: child.ask("go")))
    error = await fatal_of(lead)
    assert chain(error) == [error, original]
    assert (error.tool_name, error.messages) == (None, lead.messages)
    assert original.messages == child.messages


@on_both_hosts
async def test_nothing_of_the_childs_conversation_is_anywhere_in_the_parent(s, caplog):
    caplog.set_level(logging.DEBUG)
    lead = s.spawn(lead_of(doomed(ToolFatalError("no"))))
    handle = lead.send("start")
    with pytest.raises(ToolFatalError) as caught:
        await handle.result()
    error = caught.value
    own_events = [event async for event in handle.events() if event.path == ("lead",)]
    assert "SECRET" in repr(error.__cause__.messages)
    assert "SECRET" not in repr(
        [lead.messages, error, vars(error), error.to_dict(), own_events, caplog.text]
    )
    assert error.__context__ is None
    assert handle.state == "failed"


async def test_the_chain_survives_pickling(s):
    error = await fatal_of(s.spawn(lead_of(lead_of(doomed(ToolFatalError("no")), "middle"))))
    copy = pickle.loads(pickle.dumps(error))
    assert [vars(link) for link in chain(copy)] == [vars(link) for link in chain(error)]
    assert [link.tool_name for link in chain(copy)] == ["middle", "child", "fail"]


async def test_the_originals_own_cause_and_class_stay_at_the_end_of_the_chain(s):
    class Bankrupt(ToolFatalError):
        pass

    root = OSError("disk")
    error = await fatal_of(s.spawn(lead_of(doomed(Bankrupt(cause=root)))))
    assert [type(link) for link in chain(error)] == [ToolFatalError, Bankrupt, OSError]


async def test_it_is_found_among_ordinary_errors_in_a_group(s):
    original = ToolFatalError()
    group = ExceptionGroup("outer", [ValueError(), ExceptionGroup("inner", [original])])
    assert await fatal_of(s.spawn(doomed(group))) is original


async def test_siblings_are_cancelled_and_finished_ones_keep_their_results(s, autojump_clock):
    calls = [call("nap", seconds=1), call("child", task="go"), call("nap", seconds=60)]
    child = doomed(ToolFatalError("no"), after=2)
    error = await fatal_of(s.spawn(scripted(calls, tools=[nap, delegate(child)])))
    assert [(result.content, result.is_error) for result in results(error.messages)] == [
        ("slept 1", False),
        ("ToolFatalError: no", True),
        ("The turn failed while this call ran.", True),
    ]
    assert trio.current_time() == 2


async def test_of_two_at_once_one_is_raised_and_both_calls_are_answered(s, autojump_clock):
    originals = {name: ToolFatalError(name) for name in "ab"}
    tools = [delegate(doomed(error, name, after=1)) for name, error in originals.items()]
    lead = s.spawn(scripted([call("a", task="go"), call("b", task="go")], tools=tools))
    error = await fatal_of(lead)
    assert chain(error) == [error, originals[error.tool_name]]
    assert [result.is_error for result in results(error.messages)] == [True, True]
    assert counts(error.usage) == requests(5)
    assert_sound(lead.messages)


async def test_an_error_object_raised_again_is_rebuilt_and_the_first_report_stays_true(s):
    shared = ToolFatalError()
    first, second = (s.spawn(doomed(shared, name)) for name in "ab")
    assert await fatal_of(first) is shared
    again = await fatal_of(second)
    assert chain(again) == [again, shared]
    assert (shared.messages, again.messages) == (first.messages, second.messages)


async def test_a_tool_may_catch_its_childs_fatal_error(s):
    async def consult(ctx: ToolContext) -> str:
        with pytest.raises(ToolFatalError):
            await by_spawn(doomed(ToolFatalError()), ctx)
        return "plan B"

    result = await s.spawn(scripted(call("consult"), "done", tools=[consult])).ask("start")
    assert (result.response, results(result.turn.messages)[0].content) == ("done", "plan B")
    assert counts(result.usage) == requests(4)


async def test_an_abort_outranks_a_fatal_error_raised_while_unwinding(s, autojump_clock):
    async def stubborn() -> None:
        try:
            await trio.sleep_forever()
        finally:
            raise ToolFatalError

    handle = s.spawn(scripted(call("stubborn"), tools=[stubborn])).send("start")
    await trio.sleep(1)
    assert handle.cancel()
    with pytest.raises(AgentAbortError):
        await handle.result()
