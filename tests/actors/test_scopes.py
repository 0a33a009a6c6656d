"""Messages share a cancel scope, and none of them may notice."""

import pytest
import trio

from retinue import AbortError, Supervisor
from tests.actors.puppets import Puppet, nap, outcome, states

pytestmark = pytest.mark.usefixtures("watchdog")


async def test_a_message_that_cancels_itself_and_returns_spares_the_next(autojump_clock):
    async def cancel_myself():
        return handles[1].cancel()

    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        handles = [actor.send(each) for each in (1, cancel_myself, nap(2), nap(3))]
    assert states(handles) == ["done", "aborted", "done", "done"]
    assert trio.current_time() == 5


async def test_cancelling_a_settled_message_spares_the_running_one(autojump_clock):
    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        first, second = actor.send(1), actor.send(nap(2))
        await trio.sleep(1)
        assert not first.cancel()
    assert await second.result() == 2


async def test_cancelling_a_message_spares_the_tasks_that_earlier_ones_started(autojump_clock):
    woke = trio.Event()

    async def sleeper():
        await trio.sleep(5)
        woke.set()

    async def start():
        actor.nursery.start_soon(sleeper)

    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        await actor.ask(start)
        with trio.move_on_after(1):
            await actor.ask(nap(2))
        await woke.wait()
    assert trio.current_time() == 5


async def test_the_message_that_leaves_a_timeout_open_is_the_one_that_fails(autojump_clock):
    async def careless():
        trio.move_on_after(1).__enter__()

    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        handles = [actor.send(each) for each in (1, careless, nap(2))]
    assert states(handles) == ["done", "failed", "done"]
    assert "Cancel scope stack corrupted" in str(await outcome(handles[1]))


async def test_a_message_that_leaves_a_nursery_open_is_not_done(autojump_clock):
    async def careless():
        await trio.open_nursery().__aenter__()

    # Trio cannot mend the task, and says so when that ends.
    with pytest.RaisesGroup(pytest.RaisesExc(match="Nursery stack"), flatten_subgroups=True):
        async with Supervisor() as s:
            actor = s.spawn(Puppet())
            handles = [actor.send(each) for each in (1, careless, nap(2))]
    assert states(handles) == ["done", "failed", "aborted"]


async def test_a_bare_scope_left_open_does_not_stop_a_cancel(autojump_clock):
    async def leave_a_scope():
        trio.CancelScope().__enter__()

    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        _, slow, last = [actor.send(each) for each in (leave_a_scope, nap(100), nap(2))]
        await trio.sleep(1)
        slow.cancel()
    assert isinstance(await outcome(slow), AbortError)
    assert await last.result() == 2
    assert trio.current_time() < 100
