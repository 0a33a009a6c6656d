import gc
import subprocess
import sys
import weakref

import pytest
import trio

from retinue import (
    AbortError,
    Actor,
    Agent,
    MailboxFullError,
    NotRunningError,
    RetinueError,
    Supervisor,
)
from retinue.testing import ScriptedModel
from tests.actors.puppets import Puppet, nap, outcome, shielded, states

pytestmark = pytest.mark.usefixtures("watchdog")


async def test_messages_are_handled_one_at_a_time_in_order(autojump_clock):
    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        handles = [actor.send(nap(seconds)) for seconds in (3, 2, 1)]
        assert states(handles) == ["queued"] * 3
        await trio.sleep(4)
        assert states(handles) == ["done", "running", "queued"]
    assert [await handle.result() for handle in handles] == [3, 2, 1]
    assert trio.current_time() == 6


async def test_an_actor_needs_only_receive(autojump_clock):
    class Echo(Actor):
        def __init__(self):
            pass

        async def receive(self, message):
            return message

    async with Supervisor() as s:
        one, two = s.spawn(Echo()), s.spawn(Echo())
        assert await one.ask(1) == 1
        assert one.name != two.name


async def test_a_subclass_may_use_the_private_names_that_come_to_mind(autojump_clock):
    class Clerk(Actor):
        async def receive(self, message):
            return "hello"

    class Greeter(Agent):
        def __init__(self):
            super().__init__(ScriptedModel(["hello"]))

    clerk, greeter = Clerk(), Greeter()
    for actor in (clerk, greeter):
        actor._behaviour = actor._settings = actor._state = actor._config = "mine"
    async with Supervisor() as s:
        assert await s.spawn(clerk).ask("hi") == "hello"
        assert (await s.spawn(greeter).ask("hi")).response == "hello"


async def test_send_refuses_at_capacity_and_ask_waits_for_room(autojump_clock):
    async with Supervisor() as s:
        actor = s.spawn(Puppet(), capacity=2)
        actor.send(nap(1)), actor.send(nap(1))
        with pytest.raises(MailboxFullError, match="capacity"):
            actor.send("refused")
        assert await actor.ask("patient") == "patient"
        assert trio.current_time() == 2


async def test_an_actor_that_is_not_running_refuses_messages(autojump_clock):
    actor = Puppet()
    with pytest.raises(NotRunningError, match="spawn"):
        actor.send(1)
    async with Supervisor() as s:
        assert s.spawn(actor) is actor
    with pytest.raises(NotRunningError, match="shut down"):
        await actor.ask(1)
    assert actor.clear() == Puppet().clear() == 0


@pytest.mark.parametrize(("keep_running", "count", "first"), [(0, 3, "aborted"), (1, 2, "done")])
async def test_clear_aborts_unsettled_handles_and_the_actor_stays(
    autojump_clock, keep_running, count, first
):
    async with Supervisor() as s:
        actor = s.spawn(Puppet("a"))
        handles = [actor.send(nap(5)) for _ in range(3)]
        await trio.sleep(1)
        assert actor.clear("why", keep_running=keep_running) == count
        assert actor.clear(keep_running=keep_running) == 0
        assert states(handles) == ["running", "aborted", "aborted"]
        assert (await outcome(handles[1])).reason == "why"
        assert await actor.ask("next") == "next"
        assert (handles[0].state, actor.log) == (first, ["+a"])


async def test_a_cancelled_handle_aborts_once_unwound_even_if_the_work_finishes(autojump_clock):
    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        running, queued, spared = (actor.send(shielded(nap(5))) for _ in range(3))
        await trio.sleep(1)
        assert [running.cancel(), running.cancel(), queued.cancel()] == [True, False, True]
        assert isinstance(await outcome(running), AbortError)
        assert trio.current_time() == 5
        assert await spared.result() == 5
        assert (trio.current_time(), spared.cancel()) == (10, False)


async def test_cancelling_ask_aborts_the_work_and_waits_until_it_has_unwound(autojump_clock):
    async def work():
        try:
            await trio.sleep_forever()
        finally:
            await shielded(nap(2))()

    async with Supervisor() as s:
        with trio.move_on_after(1):
            await s.spawn(Puppet()).ask(work)
        assert trio.current_time() == 3


async def test_any_number_may_wait_and_cancelling_one_leaves_the_work(autojump_clock):
    async with Supervisor() as s:
        handle, results = s.spawn(Puppet()).send(nap(5)), []

        async def wait():
            results.extend([await handle.result(), await handle.result()])

        with trio.move_on_after(1):
            await handle.result()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait)
            nursery.start_soon(wait)
    assert results == [5] * 4


async def test_a_declared_error_is_raised_as_itself_and_restarts_nothing(autojump_clock):
    async with Supervisor() as s:
        actor, error = s.spawn(Puppet("a")), RetinueError("no")
        handle = actor.send(error)
        assert await outcome(handle) is error
        await actor.ask(nap(1))
        assert (handle.state, actor.log) == ("failed", ["+a"])


async def test_ids_are_unique_across_handles_and_processes(autojump_clock):
    program = """
import trio, retinue
async def main():
    async with retinue.Supervisor() as s:
        handle = s.spawn(retinue.Actor()).send(1)
        handle.cancel()
        print(handle.id)
trio.run(main)
"""
    ids = [subprocess.check_output([sys.executable, "-c", program]) for _ in range(2)]
    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        ids += [actor.send(n).id for n in range(100)]
    assert len(set(ids)) == 102


async def test_events_end_when_the_handle_settles_however_late_they_start(autojump_clock):
    async with Supervisor() as s:
        handle = s.spawn(Puppet()).send(nap(5))
        with trio.move_on_after(1):
            await anext(handle.events())
        for _ in range(2):
            assert [event async for event in handle.events()] == []
            assert (handle.state, trio.current_time()) == ("done", 5)


async def test_what_has_settled_or_been_removed_can_be_collected(autojump_clock):
    class Thing:
        pass

    async with Supervisor() as s:
        stays, goes, things = s.spawn(Puppet()), s.spawn(Puppet()), [Thing(), Thing()]
        await stays.ask(things[0])
        stays.send(things[1]).cancel()
        await outcome(goes.send(RetinueError("no")))
        await s.remove(goes)
        references = [weakref.ref(each) for each in (goes, *things)]
        del goes, things
        gc.collect()
        assert [reference() for reference in references] == [None] * 3
