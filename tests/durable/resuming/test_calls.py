"""What becomes of the calls that a turn had under way."""

import pytest
import trio

from retinue import (
    Agent,
    Hooks,
    Limits,
    RetinueError,
    ToolCall,
    ToolContext,
    ToolFatalError,
    ToolFinished,
    ToolStarted,
    parallelize,
    peer,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    assert_sound,
    batch,
    counts,
    delegate,
    echo,
    guarded,
    lead_of,
    outcomes,
    requests,
    results,
    scripted,
)
from tests.durable.kit import events_of, until
from tests.durable.resuming.kit import Stall, is_unknown, stored


@pytest.mark.parametrize("idempotent", [False, True])
async def test_only_an_idempotent_call_that_had_started_runs_again(site, idempotent):
    paid, stall = [], Stall(idempotent=idempotent)
    agent = scripted(
        [call("pay", amount=1), call("stall"), call("pay", amount=2)],
        "done",
        tools=[guarded(paid, approval=False), stall.tool],
        limits=Limits(max_parallel_tools=1),
    )
    result = await site.finish(agent, await site.begin(agent, stall.reached))
    finished, started, waiting = results(result.turn.messages)
    assert (finished.content, waiting.content, paid) == ("paid 1", "paid 2", [1, 2])
    assert stall.call_ids == [started.call_id] * (1 + idempotent)
    assert started.content == "finished" if idempotent else is_unknown(started)
    assert await site.history() == result.turn.messages


async def test_a_call_runs_again_as_it_was_rewritten_and_approved(site):
    stall, seen = Stall(idempotent=True, approval=True), []

    def rewrite(ctx, asked):
        seen.append("hook")
        return ToolCall(asked.id, "stall", {"label": "rewritten"})

    hooks = Hooks(
        before_tool=rewrite,
        approve=lambda request: seen.append("approver") or True,
        after_tool=lambda ctx, ran, result: seen.append(ran.arguments),
    )
    agent = scripted(call(echo), "done", tools=[echo, stall.tool], hooks=hooks)
    result = await site.finish(agent, await site.begin(agent, stall.reached))
    assert outcomes(result.turn.messages) == [("finished", False)]
    assert seen == ["hook", "approver", {"label": "rewritten"}]


async def test_subagents_rejoin_their_work_and_keep_it_to_themselves(site):
    paid, stall = [], Stall()
    tools = [guarded(paid, approval=False), stall.tool]
    leaf = scripted(["private", call("pay")], call("stall"), "ok", name="leaf", tools=tools)
    agent = lead_of(lead_of(leaf, name="middle"))
    result = await site.finish(agent, await site.begin(agent, stall.reached))
    assert (paid, len(stall.call_ids)) == ([1], 1)
    assert outcomes(result.turn.messages) == [("done", False)]
    assert counts(result.usage) == requests(7)
    assert "private" not in repr(await site.history())


async def test_a_batch_rejoins_item_by_item(site):
    ran = []

    async def send(to: str) -> str:
        ran.append(to)
        return to if to != "b" else await trio.sleep_forever()

    tools = [parallelize(send, max_concurrency=1)]
    agent = scripted(batch("send", "a", "b", "c"), "done", tools=tools)
    result = await site.finish(agent, await site.begin(agent, lambda _: until(lambda: "b" in ran)))
    a, b, c = results(result.turn.messages)[0].content.split("},{")
    assert ('"result":"a"' in a, "outcome is unknown" in b, '"result":"c"' in c) == (True,) * 3
    assert ran == ["a", "b", "c"]


async def test_a_peer_rejoins_only_if_it_is_an_address(site):
    stall = Stall(times=2)
    callee = scripted(call("stall"), "answer", tools=[stall.tool])

    def host(s):
        spawned = s.spawn(scripted(call("stall"), name="near", tools=[stall.tool]))
        tools = [peer(each, description="Ask.") for each in (spawned, s.address("agent", "far"))]
        steps = [call("near", task="go"), call("agent", task="go")]
        s.host("lead", lambda id: scripted(steps, "done", tools=tools))
        return s.address("lead", "1").send("go", key="k")

    async with site.worker(callee) as s:
        host(s)
        await stall.reached(times=2)
    async with site.worker(callee) as s:
        result = await host(s).result()
        assert len(await s.address("agent", "far").history()) == 4
    near, far = results(result.turn.messages)
    assert (is_unknown(near), far.content, len(stall.call_ids)) == (True, "answer", 2)


class Lingering:
    """A tool, `linger`, which holds up the unwinding of its turn until it is `let_go`."""

    def __init__(self):
        self.started, self.let_go = trio.Event(), trio.Event()

    async def linger(self) -> str:
        self.started.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await self.let_go.wait()


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("source", ["tool", "hook"])
async def test_a_fatal_error_holds_through_a_crash_while_it_unwinds(crashes, source, depth):
    agent = doomed_by(ToolFatalError("stop it", code="MINE"), source, crashes)
    agent = lead_of(agent) if depth else agent
    handle_id = await crashes.begin(agent, stored(ToolFinished))
    with pytest.raises(ToolFatalError, match="stop it") as caught:
        await crashes.finish(agent, handle_id)
    assert caught.value.code == "MINE"
    assert caught.value.tool_name == ("agent" if depth else {"tool": "check"}.get(source))
    assert counts(caught.value.usage) == requests(1 + depth)
    assert caught.value.messages == await crashes.history()
    assert_sound(caught.value.messages)


async def test_so_does_the_crash_of_a_hook(crashes):
    agent = doomed_by(ValueError("broken"), "hook", crashes)
    handle_id = await crashes.begin(agent, stored(ToolFinished))
    with pytest.raises(RetinueError, match="ValueError: broken"):
        await crashes.finish(agent, handle_id)


def doomed_by(error, source, crashes):
    """An agent whose turn `error` ends, and that cannot unwind before the next crash."""
    slow = Lingering()
    crashes.after_crash = slow.let_go.set

    def fail_if(here):
        if source == here:
            raise error

    async def check() -> str:
        await slow.started.wait()
        return fail_if("tool") or "checked"

    hooks = Hooks(after_tool=lambda *_: fail_if("hook"))
    steps = [call(check), call("linger")], "went on"
    return scripted(*steps, tools=[check, slow.linger], hooks=hooks)


async def test_an_interruption_holds_through_a_crash_while_it_unwinds(crashes):
    slow, paid = Lingering(), []
    crashes.after_crash = slow.let_go.set
    agent = Agent(
        ScriptedModel([[call("linger"), call("pay")], "steered"]),
        tools=[slow.linger, guarded(paid, approval=False)],
        limits=Limits(max_parallel_tools=1),
    )
    async with crashes.worker(agent) as s:
        handle = s.address("agent", "1").send("go")
        await slow.started.wait()
        await s.address("agent", "1").steer("no, wait", interrupt=True)
    result = await crashes.finish(agent, handle.id)
    assert [message.text for message in result.turn.messages] == [
        *("go", "", ""),
        *("no, wait", "steered"),
    ]
    assert paid == []


async def test_a_resumed_turn_has_its_context_and_output_type_and_todays_deps(site):
    stall = Stall()

    async def report(ctx: ToolContext) -> str:
        return f"{ctx.context['user']} {ctx.deps}"

    child = scripted(call("stall"), call(report), "ok", name="child", tools=[stall.tool, report])

    def lead(deps):
        steps = call("child", task="go"), call(report), "[1, 2]"
        return scripted(*steps, tools=[delegate(child), report], deps=deps)

    options = {"context": {"user": "ana"}, "output": list[int]}
    handle_id = await site.begin(lead("old"), stall.reached, **options)
    async with site.worker(lead("new")) as s:
        handle = await s.handle(handle_id)
        assert (await handle.result()).unwrap() == [1, 2]
        finished = [e.result for e in await events_of(handle) if isinstance(e, ToolFinished)]
    assert [each.content for each in finished if each.name == "report"] == ["ana new"] * 2


async def test_awkward_values_come_back_as_they_were(site):
    deep = []
    for _ in range(95):
        deep = [deep]
    given = {"deep": deep, "big": 2**70, "text": "\x00\u2028 \U0001f600 '\"", "tiny": 5e-324}
    seen = []

    @tool(idempotent=True)
    async def take(data: dict) -> str:
        seen.append(data)
        return "\ud800" if seen[1:] else await trio.sleep_forever()

    agent = lead_of(scripted(call(take, data=given), "ok", name="child", tools=[take]))
    result = await site.finish(agent, await site.begin(agent, lambda _: until(lambda: seen)))
    assert (result.unwrap(), seen) == ("done", [given, given])


async def test_every_call_that_is_announced_is_finished_once(site):
    stall = Stall(idempotent=True)
    agent = lead_of(scripted(call("stall"), "ok", name="child", tools=[stall.tool]))
    handle_id = await site.begin(agent, stall.reached)
    async with site.worker(agent) as s:
        events = await events_of(await s.handle(handle_id))
    kinds = [type(event) for event in events if isinstance(event, ToolStarted | ToolFinished)]
    assert kinds == [ToolStarted, ToolStarted, ToolFinished, ToolFinished]


async def test_a_subagent_keeps_its_name_and_no_other_takes_it(site):
    stall = Stall()
    child = scripted(call("stall"), "ok", name="child", tools=[stall.tool])
    agent = scripted(*[call("child", task="go")] * 2, "done", tools=[delegate(child)])
    handle_id = await site.begin(agent, stall.reached)
    async with site.worker(agent) as s:
        events = await events_of(await s.handle(handle_id))
    children = {(e.parent_call_id, e.path[-1]) for e in events if e.parent_call_id}
    assert [name for _, name in sorted(children)] == ["child#1", "child#2"]
