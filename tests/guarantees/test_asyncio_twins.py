"""The asyncio twins of those tests of the guarantees whose own bodies can only be trio code."""

import asyncio
from contextlib import suppress

import pytest

from retinue import AbortError, Actor, DeadlockError, Supervisor
from tests.actors.puppets import by_ask, by_events, by_result
from tests.support.virtual_loop import now, on_virtual_loop


class Puppet(Actor):
    async def receive(self, message):
        return await message() if callable(message) else message


@on_virtual_loop
async def test_a_cancelled_handle_aborts_once_unwound_even_if_the_work_finishes():
    async def stubborn():
        nap = asyncio.create_task(asyncio.sleep(5, "slept"))
        with suppress(asyncio.CancelledError):
            await asyncio.shield(nap)
        return await nap

    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        running, queued, spared = (actor.send(stubborn) for _ in range(3))
        await asyncio.sleep(1)
        assert [running.cancel(), running.cancel(), queued.cancel()] == [True, False, True]
        with pytest.raises(AbortError):
            await running.result()
        assert now() == 5
        assert await spared.result() == "slept"
        assert (now(), spared.cancel()) == (10, False)


async def by_task_group(actor, message):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(actor.ask(message))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def by_gather(actor, message):
    return await asyncio.gather(asyncio.wait_for(by_result(actor, message), 60), asyncio.sleep(0))


@pytest.mark.parametrize("wait", [by_ask, by_result, by_events, by_task_group, by_gather])
@pytest.mark.parametrize(("names", "cycle"), [("a", "a"), ("ab", "ba"), ("abc", "cab")])
@on_virtual_loop
async def test_the_wait_that_closes_a_cycle_raises_and_names_it(wait, names, cycle):
    async with Supervisor() as s:
        actors = [s.spawn(Puppet(name)) for name in names]

        def relay(first, *rest):
            return lambda: wait(first, relay(*rest) if rest else "end")

        with pytest.raises(DeadlockError) as caught:
            await actors[0].ask(relay(*actors[1:], actors[0]))
        assert caught.value.cycle == list(cycle)
        assert await actors[0].ask("alive") == "alive"
