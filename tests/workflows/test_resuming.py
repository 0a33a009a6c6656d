"""What a function has seen it sees again, and nothing in it keeps a run from being parked."""

import asyncio
import time
from contextlib import suppress

import pytest
import trio

from retinue import (
    ActionError,
    Agent,
    AgentAbortError,
    Hooks,
    RetinueError,
    Supervisor,
    Workflow,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.guarantees import scheduler
from tests.guarantees.waiting.site import virtual_store
from tests.workflows.kit import Shop, states


def play(function, then=None, seed=0):
    """The result of a hosted run, on a virtual clock. `then(s, handle)` may give another handle."""
    results = []

    async def main():
        async with Supervisor(store=url) as s:
            s.host("flow", lambda id: Workflow(function))
            handle = s.address("flow", "1").send(None)
            with trio.fail_after(1000):
                handle = (then and await then(s, handle)) or handle
                results.append((await handle.result()).unwrap())

    with virtual_store() as url:
        assert not scheduler.run(main, bool, seed)
    return results[0]


async def race(**works):
    """The name of the first to end."""
    ended = []

    async def enter(name):
        await works[name]()
        ended.append(name)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for name in works:
            nursery.start_soon(enter, name)
    return ended[0]


async def take(seconds, to_unwind=0):
    try:
        await trio.sleep(seconds)
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(to_unwind)


def winners_of(contest, seed=0):
    """What `contest(flow)` gives in each pass of a run that is parked twice after it."""
    winners = []

    async def main(flow):
        winners.append(await contest(flow))
        await flow.sleep("rest", 6)
        await flow.sleep("rest more", 6)

    play(main, seed=seed)
    return winners


@pytest.mark.parametrize("seed", range(4))
def test_of_two_calls_that_end_together_the_same_one_wins_again(seed):
    def contest(flow):
        return race(a=lambda: flow.run("a", take, 1), b=lambda: flow.run("b", take, 1))

    assert winners_of(contest, seed) in (["a"] * 3, ["b"] * 3)


def test_outcomes_come_again_in_the_order_in_which_they_came():
    async def contest(flow):
        order = []

        async def steps(name, *lengths):
            for n, seconds in enumerate(lengths):
                await flow.run(f"{name}{n}", take, seconds)
            order.append(name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(steps, "slow", 9)
            nursery.start_soon(steps, "quick", *[0.1] * 40)
        return order

    assert winners_of(contest) == [["quick", "slow"]] * 3


def test_a_loser_that_was_slow_to_unwind_is_so_again():
    def contest(flow):
        def inner():
            return race(a=lambda: flow.run("a", take, 1), b=lambda: flow.run("b", take, 9, 5))

        return race(inner=inner, outer=lambda: flow.run("c", take, 3))

    assert winners_of(contest) == ["outer"] * 3


def test_a_timeout_around_several_actions_passes_again():
    async def contest(flow):
        with trio.move_on_after(10) as scope:
            await flow.run("first", take, 8)
            await flow.run("second", take, 8)
        return scope.cancelled_caught

    assert winners_of(contest) == [True] * 3


def test_a_retry_does_not_spend_a_timeout_on_waiting_to_be_cancelled():
    shop = Shop()

    async def mail():
        await trio.sleep(8 * shop.is_down)
        await shop.mail()

    async def main(flow):
        with trio.fail_after(10):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(flow.run, "mail", mail)
                await flow.run("read", take, 20 if shop.is_down else 5, idempotent=True)
        return "sent"

    async def retry(s, handle):
        with pytest.raises(ActionError):
            await handle.result()
        shop.is_down = False
        return await s.retry(handle.id)

    shop.is_down = True
    assert play(main, retry) == "sent"


def test_a_run_is_parked_and_aborted_while_it_waits_behind_a_shield():
    passes = []

    async def main(flow):
        passes.append(trio.current_time())
        with trio.CancelScope(shield=True):
            await flow.sleep("rest", 6)
            with trio.move_on_after(500):
                await flow.wait("never")

    async def abort(s, handle):
        await trio.sleep(15)
        handle.cancel()
        with trio.fail_after(5), pytest.raises(AgentAbortError):
            await handle.result()
        assert await states(handle) == {"rest": "done", "never": "cancelled"}

    with pytest.raises(AgentAbortError):
        play(main, abort)
    assert len(passes) == 2


def test_parking_is_no_error_that_a_function_could_catch():
    shop, caught = Shop(), []

    async def main(flow):
        try:
            try:
                await flow.sleep("rest", 6)
            finally:
                with trio.CancelScope(shield=True):
                    await flow.run("release", shop.note, "released")
        except Exception as error:
            caught.append(error)

    play(main)
    assert (shop.done, caught) == (["released"], [])


async def test_a_loop_of_quick_calls_lets_a_signal_in(autojump_clock):
    async def main(flow):
        async def poll():
            for n in range(200):
                await flow.run(f"poll {n}", take, 0)

        return await race(poll=poll, signal=lambda: flow.wait("stop"))

    async with Supervisor() as s:
        handle = (workflow := s.spawn(Workflow(main))).send(None)
        await workflow.signal("stop")
        assert (await handle.result()).unwrap() == "signal"


@pytest.mark.usefixtures("quick_parking")
def test_a_timeout_that_is_due_but_has_not_fired_keeps_a_run_from_being_parked(tmp_path):
    async def hurried(flow):
        loop = asyncio.get_running_loop()
        loop.call_later(0.3, time.sleep, 0.2)  # The worker's next look then comes just before it.
        with suppress(TimeoutError):
            async with asyncio.timeout(0.4):
                await flow.wait("never")
        return "late"

    async def main():
        async with Supervisor(store=f"sqlite:///{tmp_path}/runs.db") as s, asyncio.timeout(10):
            s.host("hurried", lambda id: Workflow(hurried))
            return await s.address("hurried", "1").ask(None)

    assert asyncio.run(main()).unwrap() == "late"


def desk(child, s, shop):
    """Something to ask, which pays and then waits for an approval."""

    def reply(request):
        return (call("pay", order=1, dollars=2), call("mail"), "Done.")[
            sum(bool(message.results) for message in request.messages)
        ]

    async def inner(flow):
        await flow.run("pay", shop.pay, 1, 2)
        await flow.sleep("rest", 30)

    s.host("inner", lambda id: Workflow(inner))
    agent = Agent(
        ScriptedModel(reply), tools=[shop.pay, tool(shop.mail, approval=True)],
        hooks=Hooks(approve="defer"),
    )  # fmt: skip
    return {"agent": agent, "workflow": Workflow(inner), "address": s.address("inner", "1")}[child]


@pytest.mark.parametrize("child", ["agent", "workflow", "address"])
def test_a_retry_repeats_nothing_of_a_child_that_a_resume_never_rejoined(child):
    shop, targets = Shop(), []

    async def main(flow):
        if shop.is_down and shop.done:
            raise LookupError
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.sleep, "wake", 5)
            await flow.ask("child", targets[0], "Pay.")

    async def retry(s, handle):
        targets.append(desk(child, s, shop))
        with pytest.raises(RetinueError):
            await handle.result()
        shop.is_down = False
        return await s.retry(handle.id)

    shop.is_down = True
    play(main, retry)
    assert shop.done.count(("pay", 1, 2)) == 1


@pytest.mark.parametrize("child", ["agent", "workflow", "address"])
def test_a_child_that_loses_a_race_as_the_run_wakes_is_ended_there_and_then(child):
    shop, targets = Shop(), []

    async def main(flow):
        def each():
            return flow.map("each", lambda flow, _: flow.ask("child", targets[0], "Pay."), [1])

        async def rival():
            if not shop.done:
                await flow.sleep("wake", 5)
            for _ in range(5):
                await trio.sleep(0)

        await race(child=each, rival=rival)
        await flow.wait("end")

    async def look(s, handle):
        targets.append(desk(child, s, shop))
        await trio.sleep(9)
        assert await s.approvals() == []
        assert (await states(handle))["each/0/child"] == "cancelled"
        await s.address("flow", "1").signal("end")

    play(main, look)
