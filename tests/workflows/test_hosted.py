"""A hosted run waits at no cost, and goes on after a deploy or a failure with nothing repeated."""

import asyncio

import anyio
import pytest

from retinue import (
    ActionError,
    Agent,
    AgentAbortError,
    Flow,
    Hooks,
    ModelFailure,
    RetinueError,
    Supervisor,
    Workflow,
    tool,
)
from retinue.durable.controls import Controls
from retinue.durable.writer import Writer
from retinue.testing import ScriptedModel, call
from tests.durable.kit import parked, until
from tests.support.hosts import on_both_hosts
from tests.workflows.kit import DAY, Claim, Receipt, Shop, Verdict, started, states

pytestmark = pytest.mark.usefixtures("quick_parking")


def refund_at(shop):
    reviewer = Agent(ScriptedModel(lambda request: Verdict(150)))

    async def refund(flow: Flow, claim: Claim) -> Receipt | None:
        verdict = (await flow.ask("review", reviewer, claim, output=Verdict)).unwrap()
        if not await flow.wait("manager", bool, timeout=3 * DAY):
            return None
        receipt = await flow.run("pay", shop.pay, claim.order, verdict.dollars)
        await flow.sleep("cool off", 0.1)
        await flow.run("survey", shop.mail)
        return receipt

    return lambda id: Workflow(refund)


async def both(*works):
    """As each loop's users would write it."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        await asyncio.gather(*works)
        return

    async def wait_for(work):
        await work

    async with anyio.create_task_group() as group:
        for work in works:
            group.start_soon(wait_for, work)


@on_both_hosts
async def test_a_signal_that_comes_before_the_run_begins_is_kept(store):
    shop = Shop()
    async with Supervisor(store=store) as s:
        s.host("refund", refund_at(shop))
        address = s.address("refund", "7")
        assert not await address.signal("manager", False)
        handle = address.send(Claim(7))
        assert await address.signal("manager", "yes")
        assert await address.signal("manager", True)
        result = await handle.result()
        assert (result.unwrap(), result.usage.requests) == (Receipt(7, 150), 1)
        found = await s.handle(handle.id)
        assert [(a.name, a.result) for a in await found.actions()] == [
            ("review", {"dollars": 150}),
            ("manager", True),
            ("pay", {"order": 7, "dollars": 150}),
            ("cool off", None),
            ("survey", None),
        ]


@on_both_hosts
async def test_a_run_that_waits_is_parked_and_another_worker_goes_on(durable):
    shop = Shop()
    async with Supervisor(store=durable) as s:
        s.host("refund", refund_at(shop))
        await started(handle := s.address("refund", "7").send(Claim(7)), "manager")
        await parked(s)
        assert [c.state async for c in s.conversations()] == ["waiting"]
    async with Supervisor(store=durable) as s:
        s.host("refund", refund_at(shop))
        assert await s.address("refund", "7").signal("manager", True)
        result = await (await s.handle(handle.id)).result()
    assert (result.unwrap(), result.usage.requests) == (Receipt(7, 150), 1)
    assert shop.done == [("pay", 7, 150), "mail"]


@on_both_hosts
async def test_parking_starts_no_action_in_a_finally_block(durable):
    shop = Shop()

    async def book(flow):
        try:
            await both(flow.wait("a"), flow.wait("b"))
        finally:
            with anyio.CancelScope(shield=True):
                await flow.run("release", shop.note, "released")

    async with Supervisor(store=durable) as s:
        s.host("book", lambda id: Workflow(book))
        await started(handle := (address := s.address("book", "1")).send(None), "a")
        await parked(s)
        await address.signal("b")
        assert shop.done == []
        await address.signal("a")
        await handle.result()
    assert shop.done == ["released"]


@on_both_hosts
async def test_a_timeout_of_the_functions_own_keeps_it_from_being_parked(durable):
    async def hurried(flow):
        with anyio.move_on_after(0.5):
            return await flow.wait("never")
        return "late"

    async with Supervisor(store=durable) as s:
        s.host("hurried", lambda id: Workflow(hurried))
        assert (await s.address("hurried", "1").ask(None)).unwrap() == "late"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_plain_asyncio_timers_run_out_before_a_run_is_parked(tmp_path, loop):
    shop = Shop()

    async def remind(flow):
        await asyncio.sleep(0.2)
        await flow.run("remind", shop.note, "reminded")

    async def work(flow):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(flow.wait("never"), 0.2)
        await asyncio.gather(flow.wait("manager"), remind(flow))

    async def main():
        async with Supervisor(store=f"sqlite:///{tmp_path}/s.db") as s:
            s.host("work", lambda id: Workflow(work))
            s.address("work", "1").send(None)
            await until(lambda: shop.done)
            await parked(s)
            assert [c.state async for c in s.conversations()] == ["waiting"]

    pytest.importorskip(loop).run(main())


@on_both_hosts
async def test_a_call_that_a_deploy_cuts_short_is_unknown_even_to_a_retry(durable):
    shop = Shop()

    async def hang(flow):
        await flow.run("hang", shop.hang)

    async with Supervisor(store=durable, drain_timeout=0) as s:
        s.host("hang", lambda id: Workflow(hang))
        handle = s.address("hang", "1").send(None)
        await until(lambda: shop.done)
    async with Supervisor(store=durable) as s:
        s.host("hang", lambda id: Workflow(hang))
        with pytest.raises(ActionError, match="'hang'") as caught:
            await (await s.handle(handle.id)).result()
        with pytest.raises(ActionError) as again:
            await (retried := await s.retry(handle.id)).result()
        assert await states(retried) == {"hang": "unknown"}
    assert (caught.value.code, again.value.code, shop.done) == (*["OUTCOME_UNKNOWN"] * 2, ["hang"])


@pytest.mark.parametrize("is_in_time", [True, False])
async def test_the_store_says_whether_a_signal_was_in_time_while_no_worker_ran(durable, is_in_time):
    seconds = 2.5 if is_in_time else 0.5

    async def ask(flow):
        try:
            return await flow.wait("manager", str, timeout=seconds)
        except TimeoutError:
            return "late"

    async with Supervisor(store=durable) as s:
        s.host("ask", lambda id: Workflow(ask))
        await started(handle := s.address("ask", "1").send(None), "manager")
    async with Supervisor(store=durable) as s:
        await anyio.sleep(0 if is_in_time else seconds + 0.1)
        await s.address("ask", "1").signal("manager", "yes")
        await anyio.sleep(seconds if is_in_time else 0)
        s.host("ask", lambda id: Workflow(ask))
        assert (await (await s.handle(handle.id)).result()).unwrap() == ("late", "yes")[is_in_time]


@on_both_hosts
async def test_a_retry_keeps_what_is_finished_and_the_id(store):
    shop, ids = Shop(), set()

    async def refund(flow: Flow, claim: Claim) -> int:
        ids.add(flow.id)
        await flow.run("pay", shop.pay, claim.order, 5)
        await flow.run("mail", shop.mail)
        return claim.order

    async with Supervisor(store=store) as s:
        s.host("refund", lambda id: Workflow(refund))
        shop.is_down, handle = True, s.address("refund", "7").send(Claim(7))
        with pytest.raises(ActionError) as caught:
            await handle.result()
        shop.is_down, retried = False, await s.retry(handle.id)
        assert (await retried.result()).unwrap() == 7
        assert [(a.name, a.attempts) for a in await retried.actions()] == [("pay", 1), ("mail", 2)]
    error = caught.value
    assert (error.action, error.code, error.error_type) == (
        "mail",
        "ACTION_FAILED",
        "ConnectionError",
    )
    assert (shop.done, len(ids)) == ([("pay", 7, 5), "mail", "mail"], 1)


@pytest.mark.parametrize("child", ["agent", "workflow", "address"])
async def test_a_retry_repeats_nothing_that_a_failed_child_had_done(store, child):
    shop = Shop()

    def reply(request):
        if len(request.messages) == 1:
            return call("pay", order=7, dollars=5)
        return ModelFailure("Down.") if shop.is_down else "Paid."

    async def inner(flow):
        await flow.run("pay", shop.pay, 7, 5)
        await flow.run("mail", shop.mail)

    async def outer(flow):
        (await flow.ask("child", targets[child], "Pay.")).unwrap()

    async with Supervisor(store=store) as s:
        targets = {
            "agent": Agent(ScriptedModel(reply), tools=[shop.pay]),
            "workflow": Workflow(inner),
            "address": s.address("inner", "1"),
        }
        s.host("inner", lambda id: Workflow(inner))
        s.host("outer", lambda id: Workflow(outer))
        shop.is_down, handle = True, s.address("outer", "1").send(None)
        with pytest.raises(RetinueError):
            await handle.result()
        shop.is_down = False
        assert (await (await s.retry(handle.id)).result()).ok
    assert shop.done.count(("pay", 7, 5)) == 1


@on_both_hosts
async def test_a_map_of_agents_is_parked_for_their_approvals_and_aborted_whole(durable):
    shop = Shop()
    script = ScriptedModel(
        lambda request: "Paid." if request.messages[-1].results else call("pay", order=1, dollars=2)
    )
    clerk = Agent(script, tools=[tool(shop.pay, approval=True)])

    async def payroll(flow, names: list[str]):
        await flow.map("each", lambda flow, name: flow.ask("pay", clerk, name), names)

    async with Supervisor(store=durable) as s:
        s.host("payroll", lambda id: Workflow(payroll, hooks=Hooks(approve="defer")))
        await started(handle := s.address("payroll", "1").send(["a", "b"]), "each/1/pay")
        await parked(s)
        await s.decide((await s.approvals())[0].id, True)
        await until(lambda: shop.done)
        await parked(s)
        handle.cancel()
        with pytest.raises(AgentAbortError) as caught:
            await handle.result()
        assert sorted((await states(handle)).values()) == ["cancelled", "cancelled", "done"]
        assert (await s.approvals(), caught.value.usage.requests) == ([], 3)


@on_both_hosts
async def test_the_end_of_a_run_is_stored_only_with_its_outcome(tmp_path, monkeypatch):
    """After a crash between the two, it would start over with no record of its actions."""
    shop, entries, store = Shop(), [], Writer._store

    async def pay(flow):
        await flow.run("pay", shop.pay, 7, 5)
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(Writer, "_store", lambda w, op: entries.append(op.entry) or store(w, op))
    async with Supervisor(store=f"sqlite:///{tmp_path}/s.db") as s:
        s.host("pay", lambda id: Workflow(pay))
        for id in "123":
            await s.address("pay", id).ask(None)
    stored = b"".join(filter(None, entries))
    assert (b'"acted"' in stored, b'"settled"' in stored) == (True, False)


async def test_a_burst_of_signals_is_not_read_once_for_each(tmp_path, monkeypatch):
    read, add = [], Controls.add

    async def count(flow):
        return sum([await flow.wait(f"vote {n}", int, signal="vote") for n in range(200)])

    monkeypatch.setattr(Controls, "add", lambda c, given: read.extend(given) or add(c, given))
    monkeypatch.setattr("retinue.durable.runner._PARK_SECONDS", 60)
    async with Supervisor(store=f"sqlite:///{tmp_path}/s.db") as s:
        s.host("count", lambda id: Workflow(count))
        await started(handle := (address := s.address("count", "1")).send(None), "vote 0")
        await both(*(address.signal("vote", 1) for _ in range(200)))
        assert (await handle.result()).unwrap() == 200
    assert len(read) < 2000
