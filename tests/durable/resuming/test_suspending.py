"""Shutting down hands each turn on, and controls reach a turn that has no worker."""

import pytest
import trio.testing

from retinue import (
    Agent,
    ApprovalRequested,
    Deny,
    Hooks,
    Limits,
    SuspendedError,
    ToolFinished,
    TurnEnded,
    parallelize,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    aborted,
    assert_sound,
    batch,
    counts,
    guarded,
    lead_of,
    outcomes,
    requests,
    results,
    scripted,
    texts,
)
from tests.durable.kit import Gate, raises_code
from tests.durable.resuming.kit import Site, Stall, is_unknown, stored

DEFER = Hooks(approve="defer")


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_running_call_may_finish_but_nothing_new_starts(durable, depth, nursery):
    site, gate, paid = Site(durable), Gate(), []
    model = ScriptedModel([[call("hold"), call("pay")], "done"])
    tools, limits = [gate.hold, guarded(paid, approval=False)], Limits(max_parallel_tools=1)
    agent = Agent(model, name="child", tools=tools, limits=limits)
    agent = lead_of(agent) if depth else agent
    async with site.worker(agent, drain_timeout=None) as s:
        handle, queued = [s.address("agent", "1").send(text) for text in ("go", "next")]
        await gate.reached.wait()
        gate.opened.set()
    assert (paid, len(model.requests)) == ([], 1)
    for each in (handle, queued):
        with pytest.raises(SuspendedError):
            await each.result()
    async with site.worker(agent) as s:
        assert (await (await s.handle(handle.id)).result()).unwrap() == "done"
    assert outcomes(model.requests[1].messages) == [("held", False), ("paid 1", False)]


@pytest.mark.parametrize("reply", ["done", call("pay")], ids=["answer", "call"])
async def test_a_running_request_may_finish_and_is_not_sent_again(durable, reply):
    site, gate, paid = Site(durable), Gate(), []

    async def slowly(request):
        await gate.hold()
        return "done" if request.messages[-1].results else reply

    agent = Agent(ScriptedModel(slowly), tools=[guarded(paid, approval=False)])
    async with site.worker(agent, drain_timeout=None) as s:
        handle = s.address("agent", "1").send("go")
        await gate.reached.wait()
        gate.opened.set()
    assert (handle.state, paid) == ("done" if reply == "done" else "running", [])
    result = await site.finish(agent, handle.id)
    assert counts(result.usage) == requests(1 + len(paid))


async def test_what_outlasts_the_drain_is_unwound_and_leaves_no_record(durable):
    site, gate, seen = Site(durable), Gate(), []
    async with site.worker(gate.agent(), drain_timeout=0.05, on_event=seen.append) as s:
        handle = s.address("agent", "1").send("hold")
        await gate.reached.wait()
    assert gate.left.is_set()
    assert not [event for event in seen if isinstance(event, ToolFinished | TurnEnded)]
    async with site.worker() as s:
        assert (await s.handle(handle.id)).state == "running"
    assert [message.text for message in await site.history()] == ["hold"]


async def test_a_turn_that_waits_for_a_person_does_not_hold_up_a_shutdown(durable):
    agent = lead_of(scripted(call("pay"), name="child", tools=[guarded([])]), hooks=DEFER)
    site = Site(durable)
    async with site.worker(agent, drain_timeout=None) as s:
        event = await stored(ApprovalRequested)(s.address("agent", "1").send("go"))
    async with site.worker() as s:
        assert await s.approvals() == [event.request]


async def test_approvals_outlast_their_workers_and_each_decision_reaches_its_call(site):
    paid = []
    steps = [call("pay", amount=amount) for amount in (1, 2, 3)], "done"
    agent = scripted(*steps, tools=[guarded(paid)], hooks=DEFER)
    handle_id = await site.begin(agent, stored(ApprovalRequested, 3))
    async with site.worker() as s:
        ids = {request.arguments["amount"]: request.id for request in await s.approvals()}
        assert await s.decide(ids[3], True)
    async with site.worker(agent) as s:
        await stored(ToolFinished)(await s.handle(handle_id))
        assert await s.decide(ids[2], Deny("too much"))
        assert not await s.decide(ids[3], False)
    async with site.worker(agent) as s:
        assert [request.id for request in await s.approvals()] == [ids[1]]
        assert await s.decide(ids[1], True)
        result = await (await s.handle(handle_id)).result()
    denied = ("The call was denied: too much", True)
    assert outcomes(result.turn.messages) == [("paid 1", False), denied, ("paid 3", False)]
    assert paid == [3, 1]


@pytest.mark.parametrize("how", ["cancel", "clear"])
async def test_an_abort_with_no_worker_runs_nothing_more(site, how):
    stall, paid = Stall(idempotent=True), []
    child = scripted([call("stall"), call("pay")], name="child", tools=[stall.tool, guarded(paid)])
    agent = lead_of(child, hooks=DEFER)

    async def both_wait(handle):
        await stall.reached()
        await stored(ApprovalRequested)(handle)

    handle_id = await site.begin(agent, both_wait)
    async with site.worker() as s:
        if how == "cancel":
            (await s.handle(handle_id)).cancel("enough")
        else:
            assert await s.address("agent", "1").clear("enough") == 1
        assert await s.approvals() == []
    async with site.worker(agent) as s:
        error = await aborted(await s.handle(handle_id))
    assert (error.reason, counts(error.usage)) == ("enough", requests(2))
    assert (paid, len(stall.call_ids)) == ([], 1)
    assert error.messages == await site.history()
    assert_sound(error.messages)


async def test_a_turn_that_is_closed_without_its_agent_tells_of_each_item_that_began(site):
    stall = Stall(times=2)
    agent = scripted(batch("stall", {}, {}, {}), tools=[parallelize(stall.tool, max_concurrency=2)])
    handle_id = await site.begin(agent, lambda handle: stall.reached(times=2))

    def broken(id):
        raise ValueError("The factory is broken.")

    async with site.worker() as s:
        s.host("agent", broken)
        with raises_code("REMOTE_ERROR", "The factory is broken"):
            await (await s.handle(handle_id)).result()
    (result,) = results(history := await site.history())
    unknown = "The turn ended, and its outcome is unknown."
    first, *items = result.content.splitlines()
    assert (first, sorted(items)) == (unknown, [f"Item 1: {unknown}", f"Item 2: {unknown}"])
    assert_sound(history)


async def test_a_factory_that_hangs_holds_up_neither_a_shutdown_nor_an_abort(durable):
    site, stall, making = Site(durable), Stall(), trio.Semaphore(0)
    agent = scripted(batch("stall", {}, {}), tools=[parallelize(stall.tool)])
    handle_id = await site.begin(agent, stored(ToolFinished))

    async def hang(id):
        making.release()
        await trio.sleep_forever()

    async with site.worker(drain_timeout=None) as s:
        s.host("agent", hang)
        await making.acquire()
    async with site.worker() as s:
        s.host("agent", hang)
        await making.acquire()
        (handle := await s.handle(handle_id)).cancel("enough")
        error = await aborted(handle)
    assert (error.reason, counts(error.usage)) == ("enough", requests(1))
    assert error.messages == error.turn.messages == await site.history()
    (answer,) = results(error.messages)
    assert is_unknown(answer) and answer.content.count(": finished") == 1


@pytest.mark.parametrize("has_worker", [True, False])
async def test_a_stop_outlasts_a_worker(site, has_worker):
    stall = Stall(idempotent=True)
    agent = scripted(call("stall"), "never", tools=[stall.tool])
    async with site.worker(agent) as s:
        handle = s.address("agent", "1").send("go")
        await stall.reached()
        assert not has_worker or await s.address("agent", "1").stop()
    async with site.worker() as s:
        assert has_worker or await s.address("agent", "1").stop()
    result = await site.finish(agent, handle.id)
    assert (result.stopped, outcomes(result.turn.messages)) == ("stop", [("finished", False)])


async def test_steers_before_and_after_a_workers_end_arrive_once_and_in_order(site):
    stall = Stall()
    agent = Agent(ScriptedModel([call("stall"), "done", "next"]), tools=[stall.tool])
    async with site.worker(agent) as s:
        handle = s.address("agent", "1").send("go")
        await stall.reached()
        await s.address("agent", "1").steer("before")
    async with site.worker() as s, trio.open_nursery() as nursery:
        nursery.start_soon(s.address("agent", "1").steer, "after")
        await trio.testing.wait_all_tasks_blocked()
        await s.approvals()
        s.host("agent", lambda id: agent)
        result = await (await s.handle(handle.id)).result()
        await s.address("agent", "1").ask("last")
    assert texts(result.turn.messages) == ["go", "before", "after"]
    assert texts(await site.history()) == ["go", "before", "after", "last"]


async def test_the_inbox_waits_behind_a_resumed_turn(site):
    stall = Stall()
    agent = scripted(call("stall"), "done", tools=[stall.tool])
    async with site.worker(agent) as s:
        handles = [s.address("agent", "1").send(text) for text in "abc"]
        await stall.reached()
    await site.finish(agent, handles[-1].id)
    assert texts(await site.history()) == ["a", "b", "c"]
