import gc
import math

import msgspec
import pytest
import trio

from retinue import (
    Agent,
    File,
    Instruct,
    InstructVariableError,
    MailboxFullError,
    ModelFailure,
    ModelOptions,
    NotRunningError,
    ParseFailure,
    Supervisor,
    TextDelta,
    ToolContext,
    ToolProgress,
    ToolStarted,
    peer,
)
from retinue.durable.handles import NumberedEvents, RemoteJob
from retinue.stores import ops
from retinue.supervisor import hosted_kinds
from retinue.testing import ScriptedModel, call, override
from tests.agents.kit import City, aborted, counts, outcomes, requests, texts
from tests.durable.kit import Gate, events_of, first, host, parrot, raises_code, until

PARIS = City("Paris", 2)


async def test_sends_run_in_order_and_each_id_is_its_own_conversation(s, client):
    made = []
    s.host("parrot", lambda id: made.append(id) or parrot())
    one, two = client.address("parrot", "one"), client.address("parrot", "two")
    assert (one.kind, one.id, await one.history(), made) == ("parrot", "one", (), [])
    handles = [one.send(str(n)) for n in range(5)]
    assert (await two.ask("other")).response == "other"
    assert [(await handle.result()).response for handle in handles] == list("01234")
    assert texts(await one.history()) == list("01234")
    assert texts(await two.history()) == ["other"]


async def test_a_handle_shows_its_state_and_usage_as_the_turn_goes(s, client):
    s.host("gate", (gate := Gate()).agent)
    address = client.address("gate", "1")
    running, queued = address.send("hold"), address.send("next")
    await queued.accepted()
    await first(ToolStarted, running)
    assert (running.state, queued.state) == ("running", "queued")
    assert counts(running.usage) == requests(1)
    assert (await s.handle(running.id)).state == "running"
    gate.opened.set()
    result = await running.result()
    assert (running.state, result.turn.id) == ("done", running.id)
    assert counts(result.usage) == counts(running.usage) == requests(2)
    assert (await address.history())[:4] == result.turn.messages


async def test_events_are_stored_but_deltas_are_only_live(s, client):
    s.host("gate", (gate := Gate()).agent)
    handle = s.address("gate", "1").send("hold")
    await first(ToolStarted, handle)
    midway = await client.handle(handle.id)
    gate.opened.set()
    live, joined = await events_of(handle), await events_of(midway)
    late = await events_of(await client.handle(handle.id))
    assert [type(event).__name__ for event in late] == [
        "TurnStarted", "StepCompleted", "ToolStarted", "ToolFinished", "StepCompleted", "TurnEnded",
    ]  # fmt: skip
    assert {event.path for event in live} == {("gate/1",)}
    for events, deltas in [(live, ["wait", "done"]), (joined, ["done"])]:
        assert [event for event in events if not isinstance(event, TextDelta)] == late
        assert [event.text for event in events if isinstance(event, TextDelta)] == deltas


async def test_progress_that_is_not_json_still_arrives(s, client):
    async def work(ctx: ToolContext) -> str:
        ctx.emit({"done": 1})
        ctx.emit(object)
        return "ok"

    host(s, "a", call("work"), "done", tools=[work])
    events = await events_of(client.address("a", "1").send("go"))
    progress = [event.progress for event in events if isinstance(event, ToolProgress)]
    assert progress == [{"done": 1}, "<class 'object'>"]


async def test_a_key_runs_once_and_other_input_conflicts(s, client):
    s.host("parrot", parrot)
    here, there = s.address("parrot", "1"), client.address("parrot", "1")
    twins = [here.send("pay", key="k"), there.send("pay", key="k"), here.send("pay", key="k")]
    results = [await handle.result() for handle in twins] + [await there.ask("pay", key="k")]
    assert len({handle.id for handle in twins}) == 1
    assert results == [results[0]] * 4
    conflict = there.send("refund", key="k")
    for wait in (conflict.accepted, conflict.result):
        with raises_code("KEY_CONFLICT"):
            await wait()
    assert conflict.state == "failed"
    assert texts(await here.history()) == ["pay"]
    assert (await s.address("parrot", "2").ask("refund", key="k")).response == "refund"


async def test_cancelling_a_conflicting_send_spares_the_first(s):
    s.host("gate", (gate := Gate()).agent)
    address = s.address("gate", "1")
    original, conflict = address.send("hold", key="k"), address.send("other", key="k")
    conflict.cancel()
    with raises_code("KEY_CONFLICT"):
        await conflict.result()
    gate.opened.set()
    assert (await original.result()).ok


async def test_output_is_checked_by_the_worker_and_decoded_by_the_sender(s, client):
    s.host("a", lambda id: Agent(ScriptedModel(['{"name": 1}', PARIS, PARIS, '{"value": [1]}'])))
    address = client.address("a", "1")
    handle = address.send("?", output=City)
    result = await handle.result()
    assert (result.response, result.usage.requests) == (PARIS, 2)
    assert (await (await s.handle(handle.id, output=City)).result()).response == PARIS
    plain = {"name": "Paris", "population": 2}
    assert (await (await s.handle(handle.id)).result()).response == plain
    misread = await (await s.handle(handle.id, output=list[int])).result()
    assert isinstance(misread.error, ParseFailure)
    assert (await address.ask("?", output={"type": "object"})).response == plain
    assert (await address.ask("?", output=list[int])).response == [1]


async def test_an_answer_that_looks_like_the_wrapper_of_its_type_arrives_whole(s):
    host(s, "a", '{"value": {"value": 1}}')
    for output in (dict[str, int] | None, {"minProperties": 1}):
        assert (await s.address("a", "1").ask("?", output=output)).response == {"value": 1}


async def test_a_send_to_a_spawned_agent_is_not_stored(s):
    result = await s.spawn(parrot()).ask("hi")
    with raises_code("NOT_FOUND"):
        await s.handle(result.turn.id)


async def test_a_failure_is_a_value(s, client):
    host(s, "a", failure := ModelFailure("busy", "overloaded", 529, raw={"a": [1]}))
    result = await client.address("a", "1").ask("?")
    assert result.error == msgspec.structs.replace(failure, usage=result.error.usage)


async def test_input_context_and_options_reach_the_worker_which_has_its_own_deps(s, client):
    async def look(ctx: ToolContext) -> str:
        return f"{ctx.deps} {ctx.context}"

    model = ScriptedModel([call("look"), "done", "done"])
    s.host("a", lambda id: Agent(model, tools=[look], deps="pool"))
    address, file = client.address("a", "1"), File(data=b"\x89\x00\xff", media_type="image/png")
    options = ModelOptions(temperature=0.5, extra={"seed": 7})
    instruct = Instruct("See {{x}}", inputs={"x": "{{y}}"}, files=[file])
    result = await address.ask(instruct, context={"who": 7}, options=options)
    await address.ask(PARIS)
    assert outcomes(result.turn.messages) == [("pool {'who': 7}", False)]
    assert model.requests[0].messages[0].parts[1] == file
    assert model.requests[0].options == options
    assert texts(await address.history()) == ["See {{y}}", '{"name":"Paris","population":2}']
    with pytest.raises(InstructVariableError):
        address.send(Instruct("{{missing}}"))


async def test_kinds_ids_and_keys_are_any_text(s, client):
    odd = ["", "a/b", "a%2Fb", "*", "{x}:y z", "é😀\n\0", "\ud800", "'; --", "A", "a", "x" * 4096]
    for text in odd:
        s.host(text, lambda id: Agent(ScriptedModel([ascii(id), "again"])))
    handles = [client.address(text, text).send("hi", key=text) for text in odd]
    assert [(await handle.result()).response for handle in handles] == list(map(ascii, odd))
    assert all(peer(client.address(text, text), description="Ask.").name for text in odd if text)
    for text in odd:
        with raises_code("NOT_FOUND"):
            await client.handle(text)
        assert not await client.decide(text, True)


async def test_bad_arguments_are_refused_at_once():
    with pytest.raises(NotRunningError):
        Supervisor().address("a", "1")
    async with Supervisor() as s:
        s.host("a", parrot)
        for wrong in [
            lambda: s.host("a", parrot),
            lambda: s.host("b", parrot()),
            lambda: s.host("b", parrot, max_running=0),
            lambda: s.address("a", 42),
            lambda: s.address("a", "x" * 4097),
            lambda: s.address("a", "1").send("hi", key=7),
            lambda: s.address("a", "1").send("hi", context={"pool": object()}),
            lambda: Supervisor(retention=0),
        ]:
            with raises_code("INVALID_OPTIONS"):
                wrong()
        with pytest.raises(NotRunningError, match="does not host 'b c'"):
            s.address("b c", "1").send("hi")


async def test_a_send_to_an_unhosted_kind_waits_and_can_be_cancelled(durable):
    async with Supervisor(store=durable) as s:
        address = s.address("late", "1")
        dropped, kept = address.send("dropped"), address.send("kept")
        await kept.accepted()
        assert dropped.cancel("no longer")
        error = await aborted(dropped)
        assert (error.reason, error.turn, kept.state) == ("no longer", None, "queued")
        async with Supervisor(store=durable) as worker:
            worker.host("late", parrot)
            assert (await kept.result()).response == "kept"
        assert texts(await address.history()) == ["kept"]


async def test_a_full_inbox_refuses_a_send_but_not_a_steer_or_an_ask(store, monkeypatch):
    monkeypatch.setattr(ops, "INBOX_CAPACITY", 2)
    async with Supervisor(store=store) as s:
        s.host("gate", (gate := Gate()).agent)
        address = s.address("gate", "1")
        await first(ToolStarted, address.send("hold"))
        _, last = address.send("1"), address.send("2")
        with pytest.raises(MailboxFullError):
            address.send("not yet stored, so it is known at once")
        await last.accepted()
        with pytest.raises(MailboxFullError):
            await address.send("only the store knows").accepted()
        await address.steer("left")
        gate.opened.set()
        await address.ask("3")
        assert texts(await address.history()) == ["hold", "left", "1", "2", "3"]


async def test_a_settled_handle_and_its_key_expire_but_history_stays(store):
    async with Supervisor(store=store, retention=0.2) as s:
        s.host("parrot", parrot)
        address = s.address("parrot", "1")
        handle = address.send("one", key="k")
        await handle.result()
        with raises_code("NOT_FOUND"), trio.fail_after(60):
            while await s.handle(handle.id):
                await trio.sleep(0.05)
        await address.ask("two", key="k")
        assert texts(await address.history()) == ["one", "two"]


async def test_override_replaces_a_hosted_model_under_the_virtual_clock(autojump_clock):
    with override(model={"support": ScriptedModel(["scripted"])}):
        async with Supervisor() as s:
            s.host("a", lambda id: Agent("anthropic:unused", name="support"))
            handle = s.address("a", "1").send("hi")
            assert (await handle.result()).response == "scripted"
            await trio.sleep(7 * 24 * 3600 - 1)
            await s.handle(handle.id)
            await trio.sleep(2)
            with raises_code("NOT_FOUND"):
                await s.handle(handle.id)


async def test_nothing_is_kept_of_a_handle_that_was_dropped(durable):
    def jobs():
        return sum(type(each) is RemoteJob for each in gc.get_objects())

    async with Supervisor(store=durable) as s:
        s.host("parrot", parrot)
        gc.collect()
        before = jobs()
        waiting = s.address("nobody", "1").send("hi")
        for _ in range(10):
            await s.address("parrot", "1").ask("hi")
            await s.handle(waiting.id)  # as a client that polls does
            await s.address("nobody", "1").send("hi").accepted()
        await s.approvals()
        await until(lambda: jobs() <= before + 1)


@pytest.mark.parametrize("retention", [math.inf, 1e30, 1e-9])
async def test_any_retention_works(store, retention):
    async with Supervisor(store=store, retention=retention) as s:
        s.host("parrot", parrot)
        result = await s.address("parrot", "1").ask("hi")
        if retention > 1:
            assert await (await s.handle(result.turn.id)).result() == result
        assert result.response == "hi"


async def test_any_text_crosses_whole(s, client):
    s.host("parrot", parrot)
    address = client.address("parrot", "1")
    odd = ["é😀\n\0", '{"a": 1}', "x" * 2**20]
    assert [(await address.ask(text)).response for text in odd] == odd
    local = await s.spawn(parrot()).ask("half \ud800")
    assert (await address.ask("half \ud800")).ok == local.ok


async def test_a_reader_can_go_on_from_an_events_number(s, client):
    s.host("gate", (gate := Gate()).agent)
    s.host("a/é", parrot)
    assert hosted_kinds(s) == ["gate", "a/é"]
    handle = s.address("gate", "1").send("hold")
    gate.opened.set()
    live = [pair async for pair in NumberedEvents(handle)]
    assert [number for number, _ in live] == [1, None, 2, 3, 4, None, 5, 6]
    assert [pair async for pair in NumberedEvents(handle, after=4)] == live[5:]
    found = await client.handle(handle.id)
    assert found.state == "done"
    assert [pair async for pair in NumberedEvents(found, after=4)] == live[6:]
    assert [pair async for pair in NumberedEvents(found, after=99)] == []
