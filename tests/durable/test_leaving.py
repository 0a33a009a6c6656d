"""What becomes of a sender's handles when its supervisor ends."""

import gc
import signal

import attrs
import pytest
import trio

from retinue import (
    ApprovalRequested,
    Hooks,
    NotRunningError,
    Supervisor,
    SuspendedError,
    ToolStarted,
    peer,
)
from retinue.testing import call
from tests.agents.kit import aborted, guarded, nap, scripted, texts
from tests.durable.kit import Gate, first, host, parrot, until


async def test_with_no_store_leaving_waits_for_the_work(autojump_clock):
    async with Supervisor() as s:
        host(s, "a", call("nap", seconds=60), "done", tools=[nap])
        address = s.address("a", "1")
        address.send("nobody keeps this handle")
        last = address.send("go")
    assert ((await last.result()).response, trio.current_time()) == ("done", 120)
    with pytest.raises(NotRunningError, match="has ended"):
        address.send("late")


async def test_with_no_store_what_outlasts_the_drain_is_aborted(autojump_clock):
    async with Supervisor(drain_timeout=5) as s:
        s.host("gate", (gate := Gate()).agent)
        running, queued = [s.address("gate", "1").send("hold") for _ in range(2)]
    assert gate.left.is_set()
    assert (await aborted(running)).usage.requests == 1
    assert (await aborted(queued)).turn is None


async def test_with_no_store_a_wait_for_approval_is_aborted(autojump_clock):
    async with Supervisor() as s:
        host(s, "a", call("pay"), "done", tools=[guarded([])], hooks=Hooks(approve="defer"))
        handles = [s.address("a", "1").send("go") for _ in range(2)]
        await first(ApprovalRequested, handles[0])
    for handle in handles:
        assert "approval" in (await aborted(handle)).reason


async def test_a_sender_that_leaves_stores_its_sends_first(durable):
    async with Supervisor(store=durable) as s:
        address = s.address("parrot", "1")
        handles = [address.send(text) for text in "abc"]
    await handles[-1].accepted()
    with pytest.raises(SuspendedError, match=handles[0].id):
        await handles[0].result()
    for late in (address.history, s.approvals, Supervisor(store=durable).approvals):
        with pytest.raises(NotRunningError):
            await late()
    async with Supervisor(store=durable) as s:
        s.host("parrot", parrot)
        assert (await (await s.handle(handles[-1].id)).result()).response == "c"
        assert texts(await s.address("parrot", "1").history()) == ["a", "b", "c"]


@pytest.mark.parametrize("how", ["error", "cancel"])
async def test_leaving_abruptly_suspends_a_stored_turn_and_aborts_any_other(store, how):
    with pytest.raises(KeyError if how == "error" else trio.TooSlowError):
        with trio.fail_after(60) as scope:
            async with Supervisor(store=store) as s:
                s.host("gate", (gate := Gate()).agent)
                await first(ToolStarted, handle := s.address("gate", "1").send("hold"))
                await gate.reached.wait()
                if how == "error":
                    raise KeyError
                scope.cancel()
                await trio.sleep_forever()
    assert gate.left.is_set()
    if store is None:
        await aborted(handle)
        return
    with pytest.raises(SuspendedError):
        await handle.result()
    async with Supervisor(store=store) as s:
        s.host("gate", gate.agent)
        assert (await (await s.handle(handle.id)).result()).response == "done"


def test_ctrl_c_while_a_notice_is_read_comes_out_as_itself(store):
    @attrs.define
    class Answer:
        def __attrs_post_init__(self):
            signal.raise_signal(signal.SIGINT)

    async def main():
        async with Supervisor(store=store) as s:
            host(s, "a", "{}")
            await s.address("a", "1").send("go", output=Answer).result()
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)


async def test_no_task_or_memory_is_left_behind(store):
    def tasks():
        return trio.lowlevel.current_statistics().tasks_living

    async def use(s, rounds):
        for n in rounds:
            address = s.address("lead", str(n))
            await address.ask("go", key="k")
            await (await address.steer("go")).result()
            address.send("go").cancel()
            await address.delete()
            await s.address("parrot", str(n)).delete()
        gc.collect()
        return sum(str(type(each).__module__).startswith("retinue.") for each in gc.get_objects())

    def lead(id):
        ask = peer(s.address("parrot", id), name="ask", description="Ask.")
        return scripted(call("ask", task="hi"), "done", tools=[ask])

    before = tasks()
    async with Supervisor(store=store) as s:
        s.host("parrot", parrot)
        s.host("lead", lead)
        warm, working = await use(s, range(2)), tasks()
        assert await use(s, range(2, 32)) < warm + 30
        await until(lambda: tasks() <= working)
    assert tasks() == before
