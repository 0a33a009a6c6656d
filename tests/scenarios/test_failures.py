from contextlib import suppress

import anyio
import pytest

from retinue import (
    Agent,
    AgentAbortError,
    Limits,
    ModelFailure,
    NotRunningError,
    RefusalFailure,
    Restart,
    Supervisor,
    ToolContext,
    ToolFatalError,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    City,
    Stalling,
    counts,
    delegate,
    lead_of,
    raising,
    requests,
    results,
    scripted,
)
from tests.support.hosts import on_both_hosts


async def test_sibling_results_are_not_lost(s):
    children = [scripted(r, name=n) for n, r in zip("abc", ["A", OSError("x"), "C"], strict=True)]
    calls = [call(child.name, task="go") for child in children]
    lead = s.spawn(scripted(calls, "done", tools=map(delegate, children)))
    assert [(r.content, r.is_error) for r in results((await lead.ask("go")).turn.messages)] == [
        ("A", False),
        ("b crashed with OSError: x", True),
        ("C", False),
    ]
    assert s.tree().children[0].restarts == 0


async def test_a_tool_error_does_not_end_everything(s):
    agent = s.spawn(scripted(call("fail"), "recovered", tools=[raising(OSError("no disk"))]))
    assert (await agent.ask("go")).response == "recovered"
    assert [(r.content, r.is_error) for r in results(agent.messages)] == [
        ("OSError: no disk", True)
    ]


@pytest.mark.parametrize("tool", ["child", "by_hand"])
@pytest.mark.parametrize(
    ("make", "which"),
    [
        (lambda: scripted(ModelFailure("down", "api_error", 500)), "HTTP 500"),
        (lambda: scripted(RefusalFailure("No.")), "refusal"),
        (lambda: scripted("not JSON"), "parse failure"),
        (lambda: Agent(Stalling(), limits=Limits(timeout=1)), "borted: the turn passed its"),
    ],
)
async def test_child_failure_is_not_hidden(s, autojump_clock, tool, make, which):
    async def by_hand(task: str, ctx: ToolContext) -> City:
        return (await ctx.spawn(make()).ask(task, output=City)).unwrap()

    tools = [by_hand, delegate(make, name="child", output=City)]
    lead = s.spawn(scripted(call(tool, task="go"), "done", tools=tools))
    (result,) = results((await lead.ask("go")).turn.messages)
    assert result.is_error and which in result.content


async def test_child_failure_that_is_fatal_arrives_without_the_childs_messages(s):
    original = ToolFatalError()
    lead = s.spawn(lead_of(scripted(["SECRET", call("fail")], tools=[raising(original)])))
    with pytest.raises(ToolFatalError) as caught:
        await lead.ask("go")
    assert (caught.value.__cause__, counts(caught.value.usage)) == (original, requests(2))
    assert "SECRET" not in repr(caught.value.messages)


async def test_structured_output_refusal_costs_one_request_and_bad_json_two(s):
    agent = s.spawn(Agent(ScriptedModel([RefusalFailure(), "{", "{oops"])))
    refused, bad = await agent.ask("a", output=City), await agent.ask("b", output=City)
    assert (refused.error.kind, counts(refused.usage)) == ("refusal", requests(1))
    assert (bad.error.text, counts(bad.usage)) == ("{oops", requests(2))
    assert "malformed" in bad.error.cause


@pytest.mark.parametrize("end", ["shutdown", "exception", "crash"])
@on_both_hosts
async def test_stranded_callers_all_settle_and_a_dead_agent_refuses(autojump_clock, end):
    async def reply(request):
        await anyio.sleep(2)
        raise OSError("crash")

    async def wait(handle):
        try:
            await handle.result()
        except (AgentAbortError, OSError) as error:
            raised.append(type(error))

    raised = []
    async with anyio.create_task_group() as callers:
        with suppress(KeyError):
            async with Supervisor(drain_timeout=0) as s:
                agent = s.spawn(Agent(ScriptedModel(reply)), restart=Restart(0, then="stop"))
                handles = [agent.send(text) for text in "abcd"]
                for handle in handles:
                    callers.start_soon(wait, handle)
                await anyio.sleep(3 if end == "crash" else 1)
                if end == "exception":
                    raise KeyError
                if end == "crash":
                    assert len(raised) == 4
    assert (raised.count(OSError), len(raised)) == (end == "crash", 4)
    assert [handle.state for handle in handles[1:]] == ["aborted"] * 3
    assert not any(handle.cancel() for handle in handles)
    with pytest.raises(NotRunningError):
        agent.send("e")
