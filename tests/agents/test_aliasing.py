"""User code gets copies, so an edit in place reaches no history and no waiting call."""

import pytest

from retinue import (
    AbortError,
    Agent,
    ApprovalRequested,
    Hooks,
    StepCompleted,
    Supervisor,
    Text,
    Thinking,
    ToolCall,
    ToolFatalError,
    ToolStarted,
    parallelize,
    tool,
)
from retinue.models import Model
from retinue.testing import ScriptedModel
from tests.agents.kit import assert_sound, batch, outcomes


def step():
    return (
        Thinking("Hm.", {"signature": ["a"]}),
        ToolCall("", "total", {"amounts": [1, 2]}, native={"signature": ["b"]}),
    )


ANSWER = Text("done", {"signature": ["c"]})


async def total(amounts: list[int]) -> int:
    return sum(amounts)


def spoil(*parts):
    for part in parts:
        for data in (getattr(part, "arguments", None), getattr(part, "native", None)):
            for values in (data or {}).values():
                values.append(100)


def spoil_messages(messages):
    for message in messages:
        spoil(*message.parts)


def spoil_event(event):
    match event:
        case StepCompleted():
            spoil(*event.message.parts)
        case ToolStarted():
            spoil(event.call)
        case ApprovalRequested():
            spoil(event.request)


def agent_with(**options):
    return Agent(ScriptedModel([step(), ANSWER]), **{"tools": [total]} | options)


def assert_intact(agent):
    thinking, asked = agent.messages[1].parts
    assert (thinking, asked.arguments, asked.native) == (
        step()[0],
        {"amounts": [1, 2]},
        {"signature": ["b"]},
    )


async def test_through_on_event():
    async with Supervisor(on_event=spoil_event) as s:
        agent = s.spawn(agent_with())
        await agent.ask("go")
    assert outcomes(agent.messages) == [("3", False)]
    assert_intact(agent)


async def test_through_on_event_for_an_item_of_a_batch():
    model = ScriptedModel([batch("total", {"amounts": [1, 2]}), "done"])
    async with Supervisor(on_event=lambda e: type(e) is ToolStarted and spoil(e.call)) as s:
        agent = s.spawn(Agent(model, tools=[parallelize(total)]))
        await agent.ask("go")
    assert agent.messages[1].calls[0].arguments == {"items": [{"amounts": [1, 2]}]}


async def test_through_a_handles_events(s):
    agent = s.spawn(agent_with(tools=[tool(total, approval=True)], hooks=Hooks(approve="defer")))
    shown = []
    async for event in agent.send("go").events():
        spoil_event(event)
        if isinstance(event, ApprovalRequested):
            shown += [request.arguments for request in await s.approvals()]
            await s.decide(event.request.id, True)
    assert shown == [{"amounts": [1, 2]}]
    assert_intact(agent)


async def test_through_the_agents_messages(s):
    agent = s.spawn(agent_with())
    await agent.ask("go")
    spoil_messages(agent.messages)
    assert_intact(agent)
    assert agent.messages[-1].parts == (Text("done", {"signature": ["c"]}),)


@pytest.mark.parametrize("is_fatal", [True, False])
async def test_through_an_error(s, is_fatal):
    @tool(name="total")
    async def end(amounts: list[int]) -> None:
        if is_fatal:
            raise ToolFatalError
        agent.clear()

    agent = s.spawn(agent_with(tools=[end]))
    with pytest.raises(ToolFatalError if is_fatal else AbortError) as caught:
        await agent.ask("go")
    spoil_messages(caught.value.messages)
    assert_intact(agent)


@pytest.mark.parametrize("read", [iter, reversed, lambda m: m[:], lambda m: [m[len(m) // 2]]])
@pytest.mark.parametrize("reader", ["model", "hook"])
async def test_through_a_request_whose_copy_keeps_the_edit(s, read, reader):
    def edit(ctx, request):
        spoil_messages(read(request.messages))
        return request

    class Editor(Model):
        async def respond(self, request, stream):
            return await inner.respond(edit(None, request), stream)

    inner = ScriptedModel([step(), ANSWER])
    hooks = Hooks(before_request=edit if reader == "hook" else None)
    agent = s.spawn(Agent(inner if reader == "hook" else Editor(), tools=[total], hooks=hooks))
    await agent.ask("go")
    assert inner.requests[1].messages[1].calls[0].arguments == {"amounts": [1, 2, 100]}
    assert_intact(agent)


@pytest.mark.parametrize("hook", ["before_tool", "after_tool"])
async def test_through_a_tools_hook(s, hook):
    agent = s.spawn(agent_with(hooks=Hooks(**{hook: lambda ctx, call, *_: spoil(call)})))
    await agent.ask("go")
    assert_intact(agent)


@pytest.mark.parametrize("nothing", ["", [], 0, False])
async def test_a_models_odd_optional_fields_leave_a_history_that_can_be_read_back(s, nothing):
    asked = ToolCall("", "total", {"amounts": [1]}, None, nothing, nothing)
    model = ScriptedModel([[Text("a", nothing), Text("b", ["no dict"]), asked], "done"])
    agent = s.spawn(Agent(model, tools=[total]))
    assert (await agent.ask("go")).response == "done"
    assert_sound(agent.messages)
