import pytest
import trio

from retinue import (
    Agent,
    AgentAbortError,
    ApprovalRequested,
    Deny,
    Hooks,
    Supervisor,
    SuspendedError,
    TextDelta,
    ToolStarted,
    TurnEnded,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    City,
    Stalling,
    aborted,
    assert_sound,
    counts,
    delegate,
    guarded,
    outcomes,
    requests,
    scripted,
    texts,
)
from tests.durable.kit import Gate, first, host, parrot, raises_code, until


@pytest.fixture
async def gate(s):
    s.host("gate", (gate := Gate()).agent)
    return gate


@pytest.fixture
async def address(client):
    return client.address("gate", "1")


async def holding(address):
    handle = address.send("hold")
    await first(ToolStarted, handle)
    return handle


async def test_a_steer_passes_the_queue_and_is_delivered_once(gate, address):
    running, queued = await holding(address), address.send("queued")
    steered = await address.steer("left")
    assert steered.id == running.id
    gate.opened.set()
    assert (await steered.result()).response == "left"
    await queued.result()
    assert (await (await address.steer("idle")).result()).response == "idle"
    assert texts(await address.history()) == ["hold", "left", "queued", "idle"]


async def test_an_interrupting_steer_cuts_the_step_short(gate, address):
    await holding(address)
    result = await (await address.steer("now", interrupt=True)).result()
    assert (result.response, gate.left.is_set()) == ("now", True)
    assert outcomes(result.turn.messages) == [("The user interrupted while this call ran.", True)]


async def test_a_steer_keeps_the_type_of_the_turn(s):
    gate = Gate()
    s.host("a", lambda id: Agent(ScriptedModel([call("hold"), City("Rome", 3)]), tools=[gate.hold]))
    address = s.address("a", "1")
    await first(ToolStarted, original := address.send("?", output=City))
    steered = await address.steer("Italy", interrupt=True)
    assert await steered.result() == await original.result()


async def test_steers_that_race_with_the_end_of_a_turn_arrive_once(s, client):
    s.host("parrot", parrot)
    address, said = client.address("parrot", "1"), []
    for n in range(10):
        said += [f"send {n}", f"steer {n}"]
        sent = address.send(said[-2])
        await trio.sleep(n * 0.001)
        result = await (await address.steer(said[-1])).result()
        assert said[-1] in texts(result.turn.messages)
        await sent.result()
    assert texts(await address.history()) == said


async def test_stop_ends_the_turn_after_its_tools(gate, address):
    assert not await address.stop()
    handle = await holding(address)
    assert await address.stop()
    await address.steer("controls arrive in order, so the stop has too")
    gate.opened.set()
    result = await handle.result()
    assert (result.stopped, outcomes(result.turn.messages)) == ("stop", [("held", False)])
    assert (await address.ask("next")).stopped is None


async def test_clear_aborts_what_came_before_it(gate, address):
    running, queued = await holding(address), address.send("queued")
    assert await address.clear("enough") == 2
    later = address.send("later")
    error = await aborted(running)
    assert gate.left.is_set()
    assert (error.reason, error.turn.status, running.state) == ("enough", "aborted", "aborted")
    assert counts(error.usage) == requests(1)
    assert (await aborted(queued)).turn is None
    assert (await later.result()).ok
    history = await address.history()
    assert history[:3] == error.messages
    assert_sound(history)
    assert await address.clear() == 0


async def test_any_process_can_cancel_and_the_first_outcome_wins(s, client):
    s.host("a", lambda id: Agent(Stalling("Hel", "lo")))
    handle = s.address("a", "1").send("hi")
    await first(TextDelta, handle)
    found = await client.handle(handle.id)
    assert (found.cancel("first"), found.cancel("again")) == (True, False)
    for each in (found, handle, await client.handle(handle.id)):
        error = await aborted(each)
        assert (error.reason, error.partial.text, error.usage.input_tokens) == ("first", "Hello", 7)
    assert not handle.cancel()


async def test_a_cancel_loses_to_a_result_that_is_stored_first(store):
    def on_event(event):
        if isinstance(event, TurnEnded):
            requested.append(handle.cancel())

    requested = []
    async with Supervisor(store=store, on_event=on_event) as s:
        s.host("parrot", parrot)
        handle = s.address("parrot", "1").send("hi")
        assert ((await handle.result()).response, requested) == ("hi", [True])
        assert (await s.handle(handle.id)).state == "done"


async def test_a_send_that_is_cancelled_at_once_never_runs(s):
    s.host("parrot", parrot)
    address = s.address("parrot", "1")
    await address.ask("warm")
    handle = address.send("never")
    assert handle.cancel()
    await aborted(handle)
    assert texts(await address.history()) == ["warm"]


async def test_cancelling_an_ask_waits_until_the_turn_has_unwound(gate, address):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(address.ask, "hold")
        await gate.reached.wait()
        nursery.cancel_scope.cancel()
    assert gate.left.is_set()
    assert outcomes(await address.history()) == [
        ("The turn was aborted while this call ran.", True)
    ]


async def test_any_process_lists_and_decides_approvals(s, client):
    paid = []
    child = scripted(call("pay", amount=5), "paid", name="child", tools=[guarded(paid)])
    steps = call("child", task="go"), "done"
    host(s, "a", *steps, tools=[delegate(child)], hooks=Hooks(approve="defer"))
    for decision in (Deny("too much"), True):
        handle = client.address("a", "1").send("go", context={"user": 1})
        request = (await first(ApprovalRequested, handle)).request
        assert (request.arguments, request.context) == ({"amount": 5}, {"user": 1})
        assert await client.approvals() == await s.approvals() == [request]
        assert await client.decide(request.id, decision)
        assert not await s.decide(request.id, True)
        await handle.result()
    assert paid == [5]

    handle = client.address("a", "1").send("go")
    request = (await first(ApprovalRequested, handle)).request
    handle.cancel()
    assert (await client.approvals(), await client.decide(request.id, True)) == ([], False)


async def test_reset_replaces_the_history_in_mailbox_order(s, client):
    s.host("parrot", parrot)
    address = client.address("parrot", "1")
    kept = (await address.ask("kept")).turn.messages
    dropped = address.send("dropped")
    await address.reset(kept)
    assert (dropped.state, await address.history()) == ("done", kept)
    await address.ask("next")
    assert texts(await address.history()) == ["kept", "next"]
    await address.reset()
    assert await address.history() == ()
    with raises_code("INVALID_OPTIONS"):
        await address.reset(["not a message"])


@pytest.mark.parametrize("cancelled", [False, True])
async def test_delete_aborts_and_removes_everything(s, gate, address, cancelled):
    await (old := address.send("old", key="k")).result()
    running, queued = await holding(address), address.send("queued")
    if cancelled:
        running.cancel()
    await address.delete()
    assert gate.left.is_set()
    for handle in (running, queued):
        with pytest.raises(AgentAbortError):
            await handle.result()
    with raises_code("NOT_FOUND"):
        await s.handle(old.id)
    assert await address.history() == ()
    await address.ask("new", key="k")
    assert texts(await address.history()) == ["new"]


async def test_a_tool_can_delete_its_own_conversation(s):
    async def forget() -> str:
        await address.delete()
        return "unreachable"

    host(s, "a", call("forget"), "done", tools=[forget])
    address = s.address("a", "1")
    assert "deleted" in (await aborted(address.send("forget me"))).reason
    with trio.fail_after(60):
        while await address.history():
            await trio.sleep(0.005)


async def test_history_is_valid_while_a_call_runs(gate, address):
    await holding(address)
    assert_sound(await address.history())
    assert texts(await address.history()) == ["hold"]


async def test_any_object_can_be_the_reason_for_an_abort(gate, address):
    circle = []
    circle.append(circle)
    for reason in ({"by": 7}, "\ud800", circle, KeyError("why"), 2**70):
        running, queued = await holding(address), address.send("queued")
        assert await address.clear(reason) == 2
        got = [(await aborted(handle)).reason for handle in (running, queued)]
        assert got[0] == got[1] is not None
        assert got[0] == reason or not isinstance(reason, dict)


async def test_a_keyed_send_can_be_cancelled_before_it_is_accepted(gate, address):
    await holding(address)
    handle = address.send("never", key="k")
    assert handle.cancel("no")
    assert (await aborted(handle)).reason == "no"
    assert (await aborted(address.send("never", key="k"))).reason == "no"


async def test_a_steer_to_a_turn_that_is_being_aborted_runs_by_itself(gate, address):
    (running := await holding(address)).cancel()
    steered = await address.steer("then this")
    assert steered.id != running.id
    assert (await steered.result()).response == "then this"


async def test_a_steer_that_no_worker_has_read_leads_to_its_turn_after_a_shutdown(durable, nursery):
    async def steer():
        steered.append(await address.steer("left"))

    steered = []
    async with Supervisor(store=durable, drain_timeout=0) as s:
        s.host("gate", (gate := Gate()).agent)
        await holding(s.address("gate", "1"))
        await gate.reached.wait()
    async with Supervisor(store=durable) as s:
        address = s.address("gate", "1")
        nursery.start_soon(steer)
        for _ in range(4):  # each is a round trip to the store, of which the steer needs two
            await address.history()
    await until(lambda: steered)
    with pytest.raises(SuspendedError):
        await steered[0].result()
    async with Supervisor(store=durable) as s:
        s.host("gate", gate.agent)
        assert (await (await s.handle(steered[0].id)).result()).response == "left"


async def test_a_cancel_that_is_stored_together_with_the_claim_reaches_the_turn(store):
    """The lease is long, or its next renewal would bring the cancel too."""
    async with Supervisor(store=store and f"{store}&lease=3600", drain_timeout=0) as s:
        s.host("gate", Gate().agent)
        for steps in [0, 1, 2, 3] * 8:
            handle = s.address("gate", "1").send("hold")
            await handle.accepted()
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            handle.cancel()
            with trio.fail_after(60):
                await aborted(handle)
