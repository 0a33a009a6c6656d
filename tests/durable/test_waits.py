"""Waits that involve an address: each cycle raises, and nothing else does (G6)."""

from contextlib import asynccontextmanager, suppress

import pytest
import trio

from retinue import Actor, Agent, DeadlockError, Supervisor, ToolStarted, tool
from retinue.testing import ScriptedModel, call
from tests.agents.kit import outcomes, scripted
from tests.durable.kit import Gate, first


def waiter(cycles, wait, name="agent"):
    """An agent whose tool awaits `wait()`, and notes the cycle if that raises."""

    async def go() -> str:
        try:
            await wait()
        except DeadlockError as error:
            cycles.append(error.cycle)
        return "over"

    def reply(request):
        return call("go") if request.messages[-1].text == "go" else "done"

    return Agent(ScriptedModel(reply), name=name, tools=[go])


@pytest.mark.parametrize("by_handle", [False, True])
async def test_two_addresses_that_wait_for_each_other_raise(s, client, by_handle):
    cycles, a = [], client.address("a", "1")
    back = (lambda: a.send("hi").result()) if by_handle else (lambda: a.ask("hi"))
    s.host("a", lambda id: waiter(cycles, lambda: s.address("b", "1").ask("go")))
    client.host("b", lambda id: waiter(cycles, back))
    assert (await a.ask("go")).ok
    assert cycles == [["b/1", "a/1"]]
    await a.ask("last")
    assert len(await a.history()) == (8 if by_handle else 6)  # an ask is withdrawn


async def test_an_address_that_asks_itself_raises_but_a_diamond_does_not(s):
    cycles, me = [], s.address("a", "1")
    s.host("a", lambda id: waiter(cycles, lambda: me.ask("hi")))
    await me.ask("go")
    async with trio.open_nursery() as nursery:
        for id in "234":
            nursery.start_soon(s.address("a", id).ask, "go")
    assert cycles == [["a/1"]]


async def test_a_cycle_through_a_spawned_agent_raises(s, client):
    cycles = []
    spawned = s.spawn(waiter(cycles, lambda: s.address("b", "1").ask("go"), "spawned"))
    client.host("b", lambda id: waiter(cycles, lambda: client.address("a", "1").ask("go")))
    s.host("a", lambda id: waiter(cycles, lambda: spawned.ask("hi")))
    with trio.fail_after(60):
        assert (await spawned.ask("go")).ok
        assert (await s.address("a", "1").ask("go")).ok
    # In memory the wait that closes it raises, and with a store the spawned agent's does.
    assert cycles in ([["a/1", "spawned", "b/1"]], [["spawned", "b/1", "a/1"]])


async def test_a_cycle_through_a_spawned_agent_in_each_of_two_processes_raises(durable):
    cycles, ready = [], trio.Event()

    def set_up(s, here, there):
        async def ask_there():
            await ready.wait()
            await s.address(there, "1").ask("hi")

        spawned = s.spawn(waiter(cycles, ask_there, f"{here}'s"))
        s.host(here, lambda id: waiter(cycles, lambda: spawned.ask("hi")))
        return [spawned.send("go"), s.address(here, "1").send("go")]

    async with Supervisor(store=durable) as one, Supervisor(store=durable) as two:
        handles = set_up(one, "a", "b") + set_up(two, "b", "a")
        for handle in handles:
            await first(ToolStarted, handle)
        ready.set()
        with trio.fail_after(60):
            assert all([(await handle.result()).ok for handle in handles])
    assert cycles in ([["a's", "b/1", "a/1"]], [["b's", "a/1", "b/1"]])


async def test_a_cycle_through_a_restart_and_another_process_raises(durable):
    """`a` waits for `held`, which restarts only after `leaver`, whose clean-up waits for `b`."""
    cycles, leaving, asked_back = [], trio.Event(), trio.Event()

    class Held(Actor):
        async def receive(self, message):
            return 1 / message

    class Leaver(Held):
        @asynccontextmanager
        async def lifespan(self):
            yield
            if not leaving.is_set():
                leaving.set()
                await asked_back.wait()
                try:
                    await s.address("b", "1").ask("hi")
                except DeadlockError as error:
                    cycles.append(error.cycle)

    async def ask_back():
        handle = other.address("a", "1").send("hi")
        asked_back.set()
        await handle.result()

    async with Supervisor(store=durable) as s, Supervisor(store=durable) as other:
        group = s.group("pair", strategy="one_for_all")
        held = group.spawn(Held("held"))
        group.spawn(Leaver("leaver"))
        s.host("a", lambda id: waiter(cycles, lambda: held.ask(1)))
        other.host("b", lambda id: waiter(cycles, ask_back))
        with suppress(ZeroDivisionError):
            await held.ask(0)
        await leaving.wait()
        await first(ToolStarted, a := s.address("a", "1").send("go"))
        b = other.address("b", "1").send("go")
        with trio.fail_after(30):  # After a minute, the limit on a lifespan would end the cycle.
            assert (await a.result()).ok and (await b.result()).ok
    assert cycles == [["leaver", "b/1", "a/1", "held"]]


async def test_a_wait_for_a_spawned_agent_counts_only_while_it_lasts(durable):
    cycles, impatient, over = [], trio.CancelScope(), trio.Event()

    async def give_up_and_hold():
        with impatient:
            await spawned.ask("hi")
        await s.approvals()  # or `over`, which no real process could see, may outrun the store
        over.set()
        await gate.hold()

    async def ask_a():
        await over.wait()
        handle = other.address("a", "1").send("hi")
        try:
            with trio.move_on_after(0.1):  # time for a false alarm
                await handle.result()
        finally:
            gate.opened.set()

    async with Supervisor(store=durable) as s, Supervisor(store=durable) as other:
        gate = Gate()
        spawned = s.spawn(waiter(cycles, lambda: s.address("b", "1").ask("go")))
        other.host("b", lambda id: waiter(cycles, ask_a))
        s.host("a", lambda id: waiter(cycles, give_up_and_hold))
        spawned.send("go")
        await first(ToolStarted, handle := s.address("a", "1").send("go"))
        await trio.sleep(0.6)  # time for the wait to be stored
        impatient.cancel()
        with trio.fail_after(60):
            assert ((await handle.result()).ok, cycles) == (True, [])


async def test_a_turn_that_waits_for_its_own_address_in_any_way_raises(s):
    async def own_handle():
        await (await s.handle(handle.id)).result()

    cycles, me = [], s.address("a", "1")
    waits = iter([me.reset, own_handle])
    s.host("a", lambda id: waiter(cycles, lambda: next(waits)()))
    for _ in range(2):
        await (handle := me.send("go")).result()
    assert (cycles, len(await me.history())) == ([["a/1"]] * 2, 8)


@pytest.mark.parametrize("by_handle", [False, True])
async def test_the_key_of_a_send_that_has_ended_is_no_wait(s, by_handle):
    def again():
        return me.send("hi", key="k").result() if by_handle else me.ask("hi", key="k")

    cycles, me = [], s.address("a", "1")
    s.host("a", lambda id: waiter(cycles, again))
    await me.ask("hi", key="k")
    await me.ask("go")
    assert cycles == []
    await me.delete()
    await me.ask("go")
    assert cycles == [["a/1"]]


async def test_rejoining_a_callee_that_has_answered_and_now_asks_back_is_no_cycle(durable):
    cycles, gate, asked_back = [], Gate(), trio.Event()

    async def slowly() -> str:
        if gate.reached.is_set():
            await asked_back.wait()
        return (await s.address("b", "1").ask("hi")).response + await gate.hold()

    async def ask_back():
        handle = s.address("a", "1").send("hi")
        await handle.accepted()
        asked_back.set()
        await handle.result()

    def host_both():
        s.host("a", lambda id: scripted(call("slowly"), "", tools=[tool(idempotent=True)(slowly)]))
        s.host("b", lambda id: waiter(cycles, ask_back))

    async with Supervisor(store=durable, drain_timeout=0) as s:
        host_both()
        id = s.address("a", "1").send("go").id
        await gate.reached.wait()
    gate.opened.set()
    async with Supervisor(store=durable) as s:
        host_both()
        await s.address("b", "1").ask("go")
        result = await (await s.handle(id)).result()
    assert (outcomes(result.turn.messages), cycles) == ([("doneheld", False)], [])
