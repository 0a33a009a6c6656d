"""What passes between a turn and an address that it asks: errors, usage, events and budgets."""

import pytest

from retinue import (
    AbortError,
    Actor,
    Agent,
    Budget,
    DeadlockError,
    FailureError,
    Hooks,
    InstructVariableError,
    Limits,
    MailboxFullError,
    ModelFailure,
    NotRunningError,
    ProcessError,
    RestartLimitError,
    ResultError,
    RetinueError,
    Supervisor,
    SuspendedError,
    TaskError,
    TextDelta,
    ToolContext,
    ToolFatalError,
    ToolStarted,
    TurnStarted,
    peer,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    aborted,
    counts,
    delegate,
    echo,
    guarded,
    lead_of,
    outcomes,
    raising,
    requests,
    scripted,
)
from tests.durable.kit import Gate, events_of, first, host, parrot, raises_code, until
from tests.support.hosts import on_both_hosts


def asking(target, name="lead", **options):
    ask = peer(target, name="ask", description="Ask.")
    return scripted(call("ask", task="hold"), "done", name=name, tools=[ask], **options)


def endless(id=None, **options):
    return Agent(ScriptedModel(lambda request: call("echo")), tools=[echo], **options)


def raising_hook(error):
    def before_request(ctx, request):
        raise error

    return Hooks(before_request=before_request)


class QuotaError(RetinueError):
    def __init__(self):
        super().__init__("over", code="QUOTA")
        self.usage = "93%"


async def test_errors_cross_with_their_class_fields_and_causes(s, client):
    process = ProcessError("exited", exit_code=2, stderr="oops")
    errors = [
        TaskError("task", task_type="etl", task_index=3, id="e1", details={"rows": [1]}),
        ResultError("result", data={"subtype": "bad"}, exit_code=2, original_error=process),
        FailureError(failure=ModelFailure("busy", "overloaded", 529)),
        DeadlockError(cycle=["a", "b"]),
        InstructVariableError(missing_variables=["x"]),
        AbortError(reason="why"),
        MailboxFullError("full"),
        NotRunningError("gone"),
        RestartLimitError("again", cause=RetinueError("inner", code="INNER")),
        SuspendedError("later", id="h"),
    ]
    s.host("a", lambda id: scripted("never", hooks=raising_hook(errors[int(id)])))
    for id, sent in enumerate(errors):
        with pytest.raises(type(sent)) as caught:
            await client.address("a", str(id)).ask("go")
        got = caught.value
        assert (got.to_dict(), str(got)) == (sent.to_dict(), str(sent))
        blank = {"original_error": None}
        assert vars(got) | blank == vars(sent) | blank


async def test_other_errors_keep_their_name_or_code_and_the_agent_lives_on(s, client):
    errors = {"crash": ValueError("boom"), "own": QuotaError()}
    s.host("a", lambda id: scripted("never", hooks=raising_hook(errors[id])))
    for _ in range(5):
        with raises_code("REMOTE_ERROR", "ValueError: boom") as caught:
            await client.address("a", "crash").ask("go")
    assert caught.value.details == {"name": "ValueError"}
    with raises_code("QUOTA") as caught:
        await client.address("a", "own").ask("go")
    assert caught.value.usage == "93%"
    result = await client.spawn(asking(client.address("a", "crash"))).ask("go")
    [(text, is_error)] = outcomes(result.turn.messages)
    assert is_error and text.startswith("a/crash crashed with") and "ValueError: boom" in text


async def test_the_fatal_error_rule_holds_through_an_address(s, client):
    fatal = ToolFatalError("no funds", details={"order": 7}, cause=KeyError("account"))
    child = scripted(["secret", call("fail")], name="child", tools=[raising(fatal)])
    s.host("mid", lambda id: lead_of(child))
    lead = client.spawn(asking(client.address("mid", "1")))
    with pytest.raises(ToolFatalError, match="no funds") as caught:
        await lead.ask("go")
    top = caught.value
    mid = top.__cause__
    low = mid.__cause__
    assert [each.tool_name for each in (top, mid, low)] == ["ask", "child", "fail"]
    assert (top.messages, counts(top.usage)) == (lead.messages, requests(3))
    assert (low.messages, low.partial, low.details) == ((), None, {"order": 7})
    assert (low.__cause__.code, low.__cause__.details) == ("REMOTE_ERROR", {"name": "KeyError"})
    assert "secret" not in repr((top.messages, mid.messages, top.to_dict()))


async def test_usage_events_and_context_follow_an_ask(s, client):
    async def look(ctx: ToolContext) -> str:
        return f"{ctx.path} {ctx.context}"

    host(s, "callee", call("look"), "seen", tools=[look])
    callee = client.address("callee", "1")
    client.host("lead", lambda id: asking(callee))
    handle = client.address("lead", "1").send("go", context={"who": 7})
    result = await handle.result()
    assert outcomes(result.turn.messages) == [("seen", False)]
    assert counts(result.usage) == requests(4)
    assert outcomes(await callee.history()) == [("('lead/1', 'callee/1') {'who': 7}", False)]
    events = await events_of(await s.handle(handle.id))
    asked = next(event for event in events if isinstance(event, ToolStarted)).call.id
    starts = [(e.path, e.parent_call_id) for e in events if isinstance(e, TurnStarted)]
    assert starts == [(("lead/1",), None), (("lead/1", "callee/1"), asked)]
    inner = [event for event in events if isinstance(event, TurnStarted)][-1]
    assert (await (await s.handle(inner.turn_id)).result()).response == "seen"


async def test_a_key_that_is_asked_twice_is_counted_once(s):
    s.host("parrot", parrot)

    async def twice() -> str:
        await s.address("parrot", "1").ask("hi", key="k")
        return (await s.address("parrot", "1").ask("hi", key="k")).response

    result = await s.spawn(scripted(call("twice"), "done", tools=[twice])).ask("go")
    assert counts(result.usage) == requests(3)


async def test_an_abort_reaches_the_callee_and_counts_what_it_spent(s, client):
    s.host("gate", (gate := Gate()).agent)
    handle = client.spawn(asking(client.address("gate", "1"))).send("go")
    await gate.reached.wait()
    handle.cancel()
    assert counts((await aborted(handle)).usage) == requests(2)
    assert gate.left.is_set()


async def test_a_resumed_turn_rejoins_its_callee_and_repeats_no_event(durable):
    async with Supervisor(store=durable) as s:
        s.host("gate", (gate := Gate()).agent)
        handle = s.address("lead", "1").send("go")
        async with Supervisor(store=durable) as old:
            old.host("lead", lambda id: asking(old.address("gate", "1")))
            async for event in handle.events():
                if isinstance(event, ToolStarted) and event.call.name == "hold":
                    break
        async with Supervisor(store=durable) as new:
            new.host("lead", lambda id: asking(new.address("gate", "1")))
            gate.opened.set()
            assert counts((await handle.result()).usage) == requests(4)
        stored = [repr(e) for e in await events_of(handle) if not isinstance(e, TextDelta)]
        assert len(stored) == len(set(stored)) == 12


async def test_every_budget_above_bounds_the_callee(s, client):
    three = Budget(requests=3)
    s.host("free", endless)
    s.host("bounded", lambda id: endless(budget=three))
    free = client.address("free", "1")

    class Relay(Actor):
        async def receive(self, message):
            return await free.ask(message)

    results = [
        await free.ask("go", budget=three),
        await client.address("bounded", "1").ask("go"),
        await client.spawn(asking(free, "sent")).ask("go", budget=three),
        await client.spawn(asking(free, "own", budget=three)).ask("go"),
        await client.group("g", budget=three).spawn(asking(free, "grouped")).ask("go"),
        await client.group("h", budget=three).spawn(Relay()).ask("go"),
    ]
    assert [(each.stopped, each.usage.requests) for each in results] == [("budget", 3)] * 6
    tools = [delegate(asking(free, "child"), budget=three)]
    result = await client.spawn(scripted(call("child", task="go"), "done", tools=tools)).ask("go")
    assert (result.response, result.usage.requests) == ("done", 5)
    result = await client.spawn(asking(free, "calls")).ask("go", budget=Budget(tool_calls=1))
    assert result.stopped == "budget" or "stopped early: budget" in repr(result.turn)


async def test_a_supervisor_budget_is_exact_under_a_fan_out_to_its_addresses(store):
    async with Supervisor(store=store, budget=Budget(requests=9)) as s:
        s.host("free", endless)
        tools = [peer(s.address("free", id), name=id, description="Ask.") for id in "abc"]
        s.host("lead", lambda _: scripted([call(id, task="go") for id in "abc"], "", tools=tools))
        assert (await s.address("lead", "1").ask("go")).usage.requests == 9
        assert (await s.address("free", "d").ask("go")).usage.requests == 0


async def test_max_depth_holds_across_addresses(s):
    s.host("a", lambda id: asking(s.address("a", f"{id}+"), limits=Limits(max_depth=2)))
    assert counts((await s.address("a", "").ask("go")).usage) == requests(6)
    [(text, is_error)] = outcomes(await s.address("a", "++").history())
    assert is_error and "max_depth" in text


async def test_a_callee_that_is_cleared_is_an_ordinary_error_for_its_caller(s, client):
    s.host("gate", Gate().agent)
    callee = client.address("gate", "1")
    handle = client.spawn(asking(callee)).send("go")
    await first(TextDelta, handle)
    await callee.clear("not now")
    assert outcomes((await handle.result()).turn.messages) == [("Aborted: not now", True)]


async def test_the_callee_does_not_inherit_deps_or_an_approver(s, client):
    async def look(ctx: ToolContext) -> str:
        return repr(ctx.deps)

    paid = []
    host(s, "a", [call("pay"), call("look")], "done", tools=[guarded(paid), look])
    callee = client.address("a", "1")
    await client.spawn(asking(callee, deps="pool", hooks=Hooks(approve=lambda _: True))).ask("go")
    (_, was_denied), (deps, _) = outcomes(await callee.history())
    assert (paid, was_denied, deps) == ([], True, "None")


@on_both_hosts
async def test_a_callees_conversation_stays_out_of_its_callers_history_and_logs(store, caplog):
    async with Supervisor(store=store) as s, Supervisor(store=store) as client:
        await check_that_callees_keep_their_secrets(s, client if store else s, caplog)


async def check_that_callees_keep_their_secrets(s, client, caplog):
    def crash(ctx, call, result):
        raise ValueError("boom")

    secret = ["secret", call("echo")]
    host(s, "ok", secret, "fine", tools=[echo])
    host(s, "err", secret, ModelFailure("busy", "overloaded"), tools=[echo])
    host(s, "crash", secret, tools=[echo], hooks=Hooks(after_tool=crash))
    for kind in ("ok", "err", "crash"):
        callee = client.address(kind, "1")
        result = await client.spawn(asking(callee, kind)).ask("go")
        assert [is_error for _, is_error in outcomes(result.turn.messages)] == [kind != "ok"]
        assert "secret" in repr(await callee.history())
        assert "secret" not in repr(result) + caplog.text


@on_both_hosts
async def test_a_resumed_turn_counts_a_callee_that_had_answered_once(durable):
    gate = Gate()

    async def slowly() -> str:
        answer = await s.address("a", "1").ask("hi")
        return answer.response + await gate.hold()

    def lead(id):
        return scripted(call("slowly"), "done", tools=[tool(idempotent=True)(slowly)])

    async with Supervisor(store=durable, drain_timeout=0) as s:
        s.host("a", parrot)
        s.host("lead", lead)
        id = s.address("lead", "1").send("go").id
        await gate.reached.wait()
    gate.opened.set()
    async with Supervisor(store=durable) as s:
        s.host("lead", lead)
        result = await (await s.handle(id)).result()
    assert outcomes(result.turn.messages) == [("hiheld", False)]
    assert counts(result.usage) == requests(3)


async def test_a_keyed_ask_outlasts_its_callers_workers_and_is_counted_once(durable):
    async def keyed() -> str:
        asks.append(1)
        return (await s.address("gate", "1").ask("hold", key="k")).response

    def lead(id):
        return scripted(call("keyed"), "done", tools=[tool(idempotent=True)(keyed)])

    asks = []
    async with Supervisor(store=durable) as callee:
        callee.host("gate", (gate := Gate()).agent)
        handle = callee.address("lead", "1").send("go")
        for count in (1, 2, 3):
            async with Supervisor(store=durable) as s:
                s.host("lead", lead)
                await until(lambda: len(asks) == count)  # noqa: B023
                await gate.reached.wait()
                for _ in range(3):  # each is a round trip to the store, and the ask needs two
                    await s.approvals()
                if count == 3:
                    gate.opened.set()
                    result = await handle.result()
    assert outcomes(result.turn.messages) == [("done", False)]
    assert counts(result.usage) == requests(4)
