"""Things that reach a waiting turn at the worst moment, each set up by hand on a virtual clock."""

from contextlib import asynccontextmanager

import pytest
import trio

from retinue import (
    Agent,
    AgentAbortError,
    ApprovalDecided,
    ApprovalRequested,
    Later,
    Limits,
    Supervisor,
    ToolContext,
    ToolFatalError,
    ToolFinished,
    ToolWaiting,
    parallelize,
    peer,
)
from retinue.stores import ops
from retinue.stores.store import unavailable
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel, call
from tests.agents.kit import assert_sound, batch, delegate, scripted
from tests.durable.kit import events_of, first, running_here
from tests.durable.test_parking import DEFER, Office, check_pairs, desk_with, results
from tests.guarantees.waiting.site import VIRTUAL, lose_notices_of_controls, virtual_store

PARKED = 6  # After this many seconds, a turn that only waits has been parked.


@pytest.fixture
async def s():
    """The users' supervisor, which hosts nothing."""
    with virtual_store():
        async with Supervisor(store=VIRTUAL) as supervisor:
            yield supervisor


@asynccontextmanager
async def worker(around=None, **kinds):
    """`around(batch, execute)` stands between it and the store."""
    with trio.fail_after(300):
        async with Supervisor(store=VIRTUAL, drain_timeout=0) as s:
            if around:
                execute = (store := hosting_of(s).link.store).execute
                store.execute = lambda n, batch: around(batch, lambda: execute(n, batch))
            for kind, factory in kinds.items():
                s.host(kind, factory)
            yield s


def writes(batch, part):
    return any(isinstance(op, ops.Write) and getattr(op, part) for op in batch)


def ahead_of(part, act):
    """Has `act()` done just before the first write that has this part."""
    left = [act]

    async def around(batch, execute):
        if left and writes(batch, part):
            await left.pop()()
        return await execute()

    return around


async def finished(handle):
    """The contents of its results at every depth, once it has ended in any way."""
    check_pairs(events := await events_of(handle))
    return [event.result.content for event in events if isinstance(event, ToolFinished)]


# An answer against whatever else ends its call


@pytest.mark.parametrize("cause", ["timeout", "fatal call", "fatal item"])
async def test_answers_that_beat_their_withdrawal_count(s, autojump_clock, cause):
    office = Office()

    async def step(ctx: ToolContext, is_fatal: bool = False) -> Later:
        if is_fatal:
            await trio.sleep(1)
            raise ToolFatalError
        return Later()

    calls = {
        "timeout": [call("step")],
        "fatal call": [call("step"), call("step", is_fatal=True)],
        "fatal item": [batch("step", {}, {"is_fatal": True})],
    }[cause]
    options = {"hooks": DEFER, "limits": Limits(timeout=1.5)}
    tools, won = [step, parallelize(step), office.pay], []

    async def answer():
        won.extend([await s.resolve(each.call_id, "yes") for each in await s.waiting()])
        won.extend([await s.decide(each.id, True, by="ana") for each in await s.approvals()])

    make = lambda id: scripted([*calls, call("pay")], tools=tools, **options)  # noqa: E731
    async with worker(ahead_of("withdrawn", answer), desk=make) as w:
        lose_notices_of_controls(hosting_of(w).link.store)
        handle = s.address("desk", "1").send("go")
        assert "yes" in await finished(handle)
    decided = [event.by for event in await events_of(handle) if type(event) is ApprovalDecided]
    assert (won, decided, office.done) == ([True, True], ["ana"], [])


async def test_a_result_that_comes_as_it_is_parked_wakes_it(s, autojump_clock):
    async def answer():
        [waiting] = await s.waiting()
        assert await s.resolve(waiting.call_id, "yes")

    async with worker(ahead_of("park", answer), desk=Office().clerk):
        assert await finished(s.address("desk", "1").send("go")) == ["yes"]


async def test_a_timeout_that_passes_with_no_worker_keeps_the_result_and_ends_all_beneath(
    s, autojump_clock
):
    office = Office()

    def desk(id):
        tools = [delegate(office.clerk()), peer(w.address("far", "1"), description="Ask.")]
        calls = [call("clerk", task="go"), call("far", task="go")]
        return scripted(calls, tools=tools, limits=Limits(timeout=60))

    async with worker(desk=desk, far=office.clerk) as w:
        handle = s.address("desk", "1").send("go")
        await trio.sleep(PARKED)
    [near] = await s.waiting("desk")
    assert await s.resolve(near.call_id, "yes")
    await trio.sleep(60)
    async with worker(desk=desk, far=office.clerk) as w:
        with pytest.raises(AgentAbortError, match="timeout"):
            await handle.result()
    assert "yes" in await finished(handle)
    assert (handle.usage.requests, await s.waiting()) == (3, [])


@pytest.mark.parametrize(
    ("how", "deploy"), [("cancel", "hangs"), ("steer", "is slow"), ("result", "lacks the tools")]
)
async def test_what_it_never_takes_up_again_is_ended_from_the_records(
    s, autojump_clock, how, deploy
):
    office, desk = Office(), s.address("desk", "1")

    def old(id):
        to_far = peer(w.address("far", "1"), description="Ask.")
        middle = scripted(
            [call("far", task="go"), call("sign")], name="middle", tools=[to_far, office.sign]
        )
        return desk_with(call("middle", task="go"), [delegate(middle)])

    async def new(id):
        await trio.sleep({"hangs": 1e6, "is slow": 20}.get(deploy, 0))
        return desk_with([], []) if deploy == "lacks the tools" else old(id)

    async with worker(desk=old, far=office.nested) as w:
        handle = desk.send("go")
        await trio.sleep(PARKED)
    [near] = await s.waiting("desk")
    async with worker(desk=new, far=office.nested) as w:
        assert await s.resolve(near.call_id, "yes")
        if how == "cancel":
            handle.cancel()
        elif how == "steer":
            await desk.steer("never mind", interrupt=True)
        assert "yes" in await finished(handle)
    assert [turn.status for turn in await s.address("far", "1").turns()] == ["aborted"]
    assert handle.usage.requests == 5 + (how != "cancel")
    assert_sound(await desk.history())


# Crashes and shutdowns


def cut_off_after(part):
    """The first write with this part is stored, and is the last that the store hears."""
    is_cut = False

    async def around(batch, execute):
        nonlocal is_cut
        if not is_cut:
            answers = await execute()
            if not (is_cut := writes(batch, part)):
                return answers
        raise unavailable("of this test", "it is out of reach")

    return around


async def test_a_request_that_was_withdrawn_for_a_timeout_since_lifted_is_opened_again(
    s, autojump_clock
):
    office = Office()
    hasty = lambda id: office.clerk(limits=Limits(timeout=1))  # noqa: E731
    async with worker(cut_off_after("withdrawn"), desk=hasty):
        handle = s.address("desk", "1").send("go")
        await trio.sleep(2)
        assert await s.waiting() == []
    async with worker(desk=office.clerk):
        await trio.sleep(15)
        [waiting] = await s.waiting()
        assert await s.resolve(waiting.call_id, "yes")
        assert (await finished(handle), office.done) == (["yes"], ["asked"])


@pytest.mark.parametrize("part", ["asked", "park"])
async def test_a_write_whose_reply_is_lost_is_neither_lost_nor_repeated(s, autojump_clock, part):
    office = Office()
    make = lambda id: scripted(call("pay"), "ok", tools=[office.pay], hooks=DEFER)  # noqa: E731
    async with worker(cut_off_after(part), desk=make):
        handle = s.address("desk", "1").send("go")
        await trio.sleep(40)
    [request] = await s.approvals()
    assert await s.decide(request.id, True)
    async with worker(desk=make):
        assert (await finished(handle), office.done) == (["paid"], [5])
    kinds = [type(event) for event in await events_of(handle)]
    assert kinds.count(ApprovalRequested) == kinds.count(ApprovalDecided) == 1


async def test_a_claim_that_another_worker_overtakes_is_no_damage(s, autojump_clock, caplog):
    office, claimed = Office(), trio.Event()

    async def answered_late(batch, execute):
        answers = await execute()
        if any(type(op) is ops.Claim and found for op, found in zip(batch, answers, strict=False)):
            claimed.set()
            await trio.sleep(15)
        return answers

    async with worker(desk=office.clerk):
        waiting = await first(ToolWaiting, handle := s.address("desk", "1").send("go"))
    assert await s.resolve(waiting.call.call_id, "yes")
    async with worker(answered_late, desk=office.clerk):
        await claimed.wait()
        async with worker(desk=office.clerk):
            assert await finished(handle) == ["yes"]
        await trio.sleep(15)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


async def test_a_tool_that_returns_later_as_it_is_suspended_has_ended(s, autojump_clock):
    ids = []

    async def sign(ctx: ToolContext) -> Later:
        ids.append(ctx.call_id)
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
        return Later()

    make = lambda id: scripted(call("sign"), "ok", tools=[sign])  # noqa: E731
    async with worker(desk=make):
        handle = s.address("desk", "1").send("go")
        await trio.sleep(1)
    assert await s.resolve(ids[0], "yes")  # The store has no request for it yet.
    assert not await s.resolve(ids[0], "again")
    async with worker(desk=make):
        assert (await finished(handle), len(ids)) == (["yes"], 1)


async def test_waking_and_crashing_by_turns_never_reaches_the_limit_on_resumes(s, autojump_clock):
    office = Office()
    make = lambda id: scripted(*[call("sign")] * 6, "ok", tools=[office.sign])  # noqa: E731
    handle = s.address("desk", "1").send("go")
    for _ in range(6):
        async with worker(cut_off_after("asked"), desk=make):
            await trio.sleep(1)
        async with worker(desk=make):
            await trio.sleep(10 + PARKED)
        [waiting] = await s.waiting()
        assert await s.resolve(waiting.call_id, error="no")  # An error is no progress.
    async with worker(desk=make):
        assert (await handle.result()).unwrap() == "ok"


@pytest.mark.parametrize("is_hosted", [False, True])
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_an_early_result_of_the_wrong_shape_is_dropped(
    s, autojump_clock, is_hosted, is_cancelled
):
    async def sign(ctx: ToolContext) -> Later:
        assert await w.resolve(ctx.call_id, "yes")
        if is_cancelled:
            handle.cancel()
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
        return Later(output=int)

    make = lambda id: scripted(call("sign"), "ok", tools=[sign])  # noqa: E731
    async with worker(desk=make) as w:
        handle = (w.address("desk", "1") if is_hosted else w.spawn(make("1"))).send("go")
        if not is_cancelled:
            await trio.sleep(PARKED)
            [waiting] = await w.waiting()
            assert await w.resolve(waiting.call_id, 7)
        [content] = await finished(handle)
        assert content.endswith("had not come." if is_cancelled else "7")
        assert sum(type(event) is ToolWaiting for event in await events_of(handle)) <= 1


# Other things that reach a parked turn


@pytest.mark.parametrize("edit", ["rewind", "delete", "reset", "stop"])
async def test_its_conversation_is_edited_or_stopped(s, autojump_clock, edit):
    office, desk = Office(), s.address("desk", "1")
    async with worker(desk=office.nested):
        await first(ToolWaiting, handle := desk.send("go"))
        await trio.sleep(PARKED)
    [waiting] = await s.waiting()
    async with worker(desk=office.nested) as w, trio.open_nursery() as nursery:
        nursery.start_soon(getattr(desk, edit), *[handle.id][: edit == "rewind"])
        await trio.sleep(PARKED)
        assert not running_here(w)
        assert await s.resolve(waiting.call_id, "yes") == (edit in ("reset", "stop"))
        assert ("yes" in await finished(handle)) == (edit in ("reset", "stop"))
    assert len(await desk.history()) == (3 if edit == "stop" else 0)
    assert await s.waiting() == []


# Deadlocks (G6)


def by_input(go, tools):
    """On the input "go" it takes these steps. On any other it is done at once."""

    def reply(request):
        messages = request.messages
        start = max(n for n, message in enumerate(messages) if message.role == "user")
        taken = sum(message.role == "assistant" for message in messages[start:])
        return go[taken] if messages[start].text == "go" and taken < len(go) else "done"

    return Agent(ScriptedModel(reply), tools=tools)


@pytest.mark.parametrize("kinds", ["ab", "abc"])
@pytest.mark.parametrize("moment", ["parked", "being parked", "being woken"])
async def test_a_cycle_is_named_once_whatever_its_members_are_doing(
    s, autojump_clock, kinds, moment
):
    """The last kind asks the first, and so on down. The first then closes the cycle."""
    office, closed, workers = Office(), trio.Event(), {}

    def make(kind):
        target = kinds[kinds.index(kind) - 1]
        tools = [office.sign, peer(workers[kind].address(target, "1"), description="Ask.")]
        steps = [call("sign")] * (kind == "a") + [call(target, task="hello")]
        return by_input(go=steps, tools=tools)

    async def close():
        [waiting] = await s.waiting()
        assert await s.resolve(waiting.call_id, "yes")
        closed.set()
        await trio.sleep(0.5)

    async def around(batch, execute):
        if moment == "being parked" and writes(batch, "park") and not closed.is_set():
            await close()
        answers = await execute()
        claims = [a for op, a in zip(batch, answers, strict=False) if type(op) is ops.Claim]
        if any(each.length for found in claims for each in found) and not closed.is_set():
            await close()
        return answers

    async with (
        worker(a=lambda id: make("a")) as workers["a"],
        worker(around, **{kind: lambda id, kind=kind: make(kind) for kind in kinds[1:]}) as other,
    ):
        workers |= dict.fromkeys(kinds[1:], other)
        handles = [s.address(kind, "1").send("go") for kind in kinds]
        await trio.sleep(PARKED)
        if moment == "parked":
            await close()
        elif moment == "being woken":
            await s.address("b", "1").steer("Any news?")
        told = [text for handle in handles for text in results((await handle.result()).turn)]
        [refusal] = [text for text in told if "DeadlockError" in text]
        assert all(f"{kind}/1" in refusal for kind in kinds)
        for kind in kinds[1:]:  # No wait is left behind to raise a false alarm.
            assert results((await s.address(kind, "1").ask("go")).turn) == ["done"]


async def test_a_turn_is_not_parked_before_the_store_has_taken_its_wait(s, autojump_clock):
    """It is woken and so loses its wait, the cycle closes, and it is suspended as it asks again."""
    office, leave, workers = Office(), trio.Event(), {}

    def maker(kind, target, *steps):
        def make(id):
            tools = [office.sign, peer(workers[kind].address(target, "1"), description="Ask.")]
            return by_input(go=[*steps, call(target, task="hello")], tools=tools)

        return {kind: make}

    async def around(batch, execute):
        if any(isinstance(op, ops.Post) for op in batch):
            [waiting] = await s.waiting()
            assert await s.resolve(waiting.call_id, "yes")
            await trio.sleep(0.5)
            leave.set()
            await trio.sleep(0.5)
        return await execute()

    async with worker(**maker("a", "b", call("sign"))) as workers["a"]:
        async with worker(**maker("b", "a")) as workers["b"]:
            handles = [s.address(kind, "1").send("go") for kind in "ab"]
            await trio.sleep(PARKED)
        async with worker(around, **maker("b", "a")) as workers["b"]:
            await s.address("b", "1").stop()
            await leave.wait()
        async with worker(**maker("b", "a")) as workers["b"]:
            assert "DeadlockError" in (await finished(handles[1]))[0]
            assert await finished(handles[0]) == ["yes", "done"]
