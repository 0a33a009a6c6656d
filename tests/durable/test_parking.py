"""A hosted turn that only waits leaves its worker, and comes back as if it had never left."""

import anyio
import pytest

from retinue import (
    Agent,
    AgentAbortError,
    Allow,
    ApprovalDecided,
    ApprovalRequested,
    Hooks,
    Later,
    Limits,
    ModelFailure,
    Supervisor,
    ToolContext,
    ToolFinished,
    ToolStarted,
    ToolWaiting,
    TurnEnded,
    TurnStarted,
    peer,
    tool,
)
from retinue.durable.writer import Writer
from retinue.testing import ScriptedModel, call
from tests.agents.kit import assert_sound, delegate, scripted
from tests.durable.kit import events_of, first, parked, running_here, until

pytestmark = pytest.mark.usefixtures("quick_parking")

DEFER = Hooks(approve="defer")


@pytest.fixture
async def worker(durable):
    async with Supervisor(store=durable, drain_timeout=0) as s:
        yield s


class Office:
    """The tools of these tests, and what they have done."""

    def __init__(self, timeout=None):
        self.done, self.timeout = [], timeout

    async def sign(self, ctx: ToolContext) -> Later:
        self.done.append("asked")
        return Later({"document": 7}, timeout=self.timeout)

    @tool(approval=True)
    async def pay(self, dollars: int = 5) -> str:
        self.done.append(dollars)
        return "paid"

    def clerk(self, id=None, **options):
        return scripted(call("sign"), "signed", name="clerk", tools=[self.sign], **options)

    def nested(self, id=None):
        middle = scripted(
            call("clerk", task="go"), "up", name="middle", tools=[delegate(self.clerk())]
        )
        return scripted(call("middle", task="go"), "top", tools=[delegate(middle)])


def results(turn):
    return [result.content for message in turn.messages for result in message.results]


def check_pairs(events):
    """Every start has its one end, however often the turn was away."""
    count = lambda kind: sum(isinstance(event, kind) for event in events)  # noqa: E731
    assert count(ToolStarted) == count(ToolFinished)
    assert count(TurnStarted) == count(TurnEnded)


async def test_another_worker_wakes_a_subagent_with_its_result(durable):
    office = Office()
    async with Supervisor(store=durable) as s:
        s.host("desk", office.nested)
        handle = s.address("desk", "1").send("go")
        waiting = (await first(ToolWaiting, handle)).call
        await parked(s)
        assert [each.state async for each in s.conversations()] == ["waiting"]
    async with Supervisor(store=durable) as s:
        s.host("desk", office.nested)
        assert await s.waiting() == [waiting]
        assert (waiting.tool, waiting.info, len(waiting.path)) == ("sign", {"document": 7}, 3)
        assert await s.resolve(waiting.call_id, {"signed": True})
        assert not await s.resolve(waiting.call_id, "again")
        handle = await s.handle(handle.id)
        result, events = await handle.result(), await events_of(handle)
        assert (result.unwrap(), result.usage.requests, office.done) == ("top", 6, ["asked"])
        assert '{"signed":true}' in [e.result.content for e in events if type(e) is ToolFinished]
        assert sum(isinstance(event, ToolWaiting) for event in events) == 1
        check_pairs(events)
        assert not await s.resolve(waiting.call_id, "late")


async def test_each_of_two_waits_wakes_it_and_a_new_send_does_not(worker):
    office, made = Office(), []

    def make(id):
        made.append(id)
        calls = [call("pay"), call("sign")]
        return scripted(calls, "ok", tools=[office.pay, office.sign], hooks=DEFER)

    worker.host("desk", make)
    desk = worker.address("desk", "1")
    handle = desk.send("go")
    await first(ToolWaiting, handle)
    await parked(worker)
    await desk.send("next").accepted()
    [request], [waiting] = await worker.approvals(), await worker.waiting()
    assert (running_here(worker), len(made)) == (0, 1)
    assert await worker.decide(request.id, Allow({"dollars": 3}), by="ana")
    await until(lambda: 3 in office.done)
    await parked(worker)
    assert await worker.resolve(waiting.call_id, error="refused")
    paid, signed = results((await handle.result()).turn)
    assert paid == 'paid\n[The approver changed the arguments: set {"dollars":3}.]'
    assert signed == "refused"
    events = await events_of(handle)
    [decided] = [event for event in events if isinstance(event, ApprovalDecided)]
    assert (decided.by, decided.decision, decided.request) == (
        "ana",
        Allow({"dollars": 3}),
        request,
    )
    assert sum(isinstance(event, ApprovalRequested) for event in events) == 1


async def test_a_burst_of_waits_does_not_fill_the_worker(worker, monkeypatch):
    monkeypatch.setattr("retinue.durable.runner._PARK_SECONDS", 3600)
    worker.host("desk", Office().clerk, max_running=10)
    for handle in [worker.address("desk", str(id)).send("go") for id in range(80)]:
        await first(ToolWaiting, handle)
    await until(lambda: running_here(worker) <= 60)
    assert len(await worker.waiting()) == 80


async def test_with_no_store_a_burst_stays_in_memory_and_ends_with_the_supervisor():
    with anyio.fail_after(30):
        async with Supervisor() as s:
            s.host("desk", Office().clerk)
            for handle in (handles := [s.address("desk", str(id)).send("go") for id in range(60)]):
                await first(ToolWaiting, handle)
            await anyio.wait_all_tasks_blocked()
            assert running_here(s) == 60
    assert {handle.state for handle in handles} == {"aborted"}


async def test_a_steer_withdraws_none_of_the_waits_that_ended_before_parking(worker, monkeypatch):
    withdrawn, write = [], Writer._store
    monkeypatch.setattr(
        Writer, "_store", lambda w, op: withdrawn.extend(op.withdrawn) or write(w, op)
    )
    replies = [call("sign")] * 3
    worker.host("desk", lambda id: Agent(model, tools=[Office().sign]))
    model, desk, ids = ScriptedModel([*replies, "fine"]), worker.address("desk", "1"), []
    async for event in desk.send("go").events():
        if isinstance(event, ToolWaiting):
            ids.append(event.call_id)
            if len(ids) < len(replies):
                await worker.resolve(event.call_id, "signed")
            else:
                await parked(worker)
                await desk.steer("never mind", interrupt=True)
    assert set(withdrawn) == {ids[-1]}


@pytest.mark.parametrize("way", ["reset", "rewind", "delete"])
async def test_what_was_asked_answered_or_kept_for_a_retry_leaves_a_sqlite_file(tmp_path, way):
    async def sign() -> Later:
        return Later("secret info")

    model = ScriptedModel([call("sign"), call("pay"), ModelFailure("Out of credit.")])
    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db") as s:
        s.host("desk", lambda id: Agent(model, tools=[sign, Office().pay], hooks=DEFER))
        desk = s.address("desk", "1")
        reminder = desk.send("secret reminder", delay=3600)
        handle = desk.send("go", context={"for": "secret context"})
        await s.resolve((await first(ToolWaiting, handle)).call_id, "secret result")
        await s.decide((await first(ApprovalRequested, handle)).request.id, False, by="secret name")
        assert not (await handle.result()).ok
        if way != "delete":
            reminder.cancel()
        await getattr(desk, way)(*[handle.id] * (way == "rewind"))
        found = await anyio.run_process(["grep", "-rl", "secret", tmp_path], check=False)
    assert found.returncode == 1


async def test_a_deadline_wakes_it(worker):
    worker.host("desk", Office(timeout=0.8).clerk)
    handle = worker.address("desk", "1").send("go")
    waiting = await first(ToolWaiting, handle)
    await parked(worker)
    assert results((await handle.result()).turn) == [
        "The call ran, but no result came within 0.8 seconds."
    ]
    assert not await worker.resolve(waiting.call_id, "late")


async def test_its_own_timeout_wakes_it(worker):
    worker.host("desk", lambda id: Office().clerk(limits=Limits(timeout=1.2)))
    handle = worker.address("desk", "1").send("go")
    await first(ToolWaiting, handle)
    await parked(worker)
    assert handle.state == "running"
    with pytest.raises(AgentAbortError, match="timeout"):
        await handle.result()
    assert await worker.waiting() == []


@pytest.mark.parametrize("how", ["cancel", "steer"])
async def test_an_abort_or_steer_reaches_all_that_it_waits_for(worker, how):
    office = Office()
    worker.host("far", office.nested)
    far = peer(worker.address("far", "1"), description="Ask.")
    calls = [call("far", task="go"), call("clerk", task="go")]
    worker.host("desk", lambda id: desk_with(calls, [far, delegate(office.clerk())]))
    desk = worker.address("desk", "1")
    handle = desk.send("go")
    await until(lambda: len(office.done) == 2)
    await parked(worker)
    ids = [each.call_id for each in await worker.waiting()]
    if how == "cancel":
        handle.cancel()
        with pytest.raises(AgentAbortError):
            await handle.result()
    else:
        assert (await desk.steer("never mind", interrupt=True)).id == handle.id
        assert (await handle.result()).unwrap() == "never mind"
    assert [turn.status for turn in await worker.address("far", "1").turns()] == ["aborted"]
    assert [await worker.resolve(id, "late") for id in ids] == [False, False]
    assert handle.usage.requests == 5 + (how == "steer")
    assert_sound(await desk.history())
    check_pairs(await events_of(handle))


def desk_with(calls, tools):
    def reply(request):
        last = request.messages[-1]
        return calls if last.text == "go" else last.text or "done"

    return Agent(ScriptedModel(reply), tools=tools)


async def test_a_peers_news_reaches_the_parked_turn_that_asked_it(worker):
    office, go_on = Office(), anyio.Event()

    async def work() -> str:
        await go_on.wait()
        return "worked"

    replies = call("work"), call("pay"), "far"
    worker.host("far", lambda id: scripted(*replies, tools=[work, office.pay], hooks=DEFER))
    far = peer(worker.address("far", "1"), description="Ask.")
    worker.host("desk", lambda id: desk_with(call("far", task="go"), [far]), max_running=1)
    handle = worker.address("desk", "1").send("go")
    await until(lambda: running_here(worker) == 2)
    await until(lambda: running_here(worker) == 1)
    go_on.set()
    asked = await first(ApprovalRequested, handle)
    await parked(worker)
    assert await worker.decide(asked.request.id, True)
    result = await handle.result()
    assert (results(result.turn), result.usage.requests, office.done) == (["far"], 5, [5])
    check_pairs(await events_of(handle))


async def test_a_deadlock_through_a_parked_turn_is_named(worker):
    office = Office()
    a, b = worker.address("a", "1"), worker.address("b", "1")
    to_a, to_b = (peer(each, description="Ask.") for each in (a, b))
    worker.host("a", lambda id: scripted(call("b", task="go"), "a", tools=[to_b]))
    replies = call("sign"), call("a", task="go"), "b"
    worker.host("b", lambda id: scripted(*replies, tools=[office.sign, to_a]))
    waiting_first = b.send("go")
    waiting = await first(ToolWaiting, waiting_first)
    queued_behind = a.send("go")
    await first(ToolStarted, queued_behind)
    await parked(worker)
    await worker.resolve(waiting.call_id, "yes")
    _, refusal = results((await waiting_first.result()).turn)
    assert "DeadlockError" in refusal and "b/1" in refusal and "a/1" in refusal
    queued_behind.cancel()


async def test_a_call_that_runs_keeps_its_turn_here(worker):
    office = Office()

    @tool(idempotent=True)
    async def relay() -> str:
        office.done.append("relaying")
        return (await worker.address("far", "1").ask("go")).unwrap()

    worker.host("far", office.clerk)
    worker.host("desk", lambda id: scripted(call("relay"), "ok", tools=[relay]))
    handle = worker.address("desk", "1").send("go")
    waiting = await first(ToolWaiting, handle)
    await until(lambda: running_here(worker) == 1)
    await anyio.sleep(0.3)
    assert running_here(worker) == 1
    await worker.resolve(waiting.call_id, "yes")
    assert results((await handle.result()).turn) == ["signed"]
    assert office.done == ["relaying", "asked"]


async def test_a_result_outlasts_a_deploy_whose_factory_fails(durable):
    office = Office()
    async with Supervisor(store=durable) as s:
        s.host("desk", office.clerk)
        handle = s.address("desk", "1").send("go")
        waiting = await first(ToolWaiting, handle)
    async with Supervisor(store=durable) as s:
        s.host("desk", lambda id: 1 / 0)
        await s.resolve(waiting.call_id, "yes")
        with pytest.raises(Exception, match="division"):
            await (await s.handle(handle.id)).result()
    async with Supervisor(store=durable) as s:
        s.host("desk", office.clerk)
        assert (await (await s.retry(handle.id)).result()).unwrap() == "signed"
        history = await s.address("desk", "1").history()
        assert [result.content for m in history for result in m.results] == ["yes"]
        assert office.done == ["asked"]
