import pytest
import trio

from retinue import DeadlockError, Restart, RestartLimitError, Supervisor
from tests.actors.puppets import Puppet, by_ask, by_events, by_result, nap, outcome, shielded

pytestmark = pytest.mark.usefixtures("watchdog")


async def by_child_task(actor, message):
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(actor.ask, message)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


@pytest.mark.parametrize("wait", [by_ask, by_result, by_events, by_child_task])
@pytest.mark.parametrize(("names", "cycle"), [("a", "a"), ("ab", "ba"), ("abc", "cab")])
async def test_the_wait_that_closes_a_cycle_raises_and_names_it(autojump_clock, wait, names, cycle):
    async with Supervisor() as s:
        actors = [s.spawn(Puppet(name)) for name in names]

        def relay(first, *rest):
            return lambda: wait(first, relay(*rest) if rest else "end")

        with pytest.raises(DeadlockError) as caught:
            await actors[0].ask(relay(*actors[1:], actors[0]))
        assert caught.value.cycle == list(cycle)
        assert await actors[0].ask("alive") == "alive"


@pytest.mark.parametrize(("wait", "took"), [(by_ask, 0), (by_result, 9)])
async def test_only_ask_withdraws_its_message(autojump_clock, wait, took):
    async with Supervisor() as s:
        actor = s.spawn(Puppet())
        handle = actor.send(lambda: wait(actor, nap(9)))
    assert isinstance(await outcome(handle), DeadlockError)
    assert trio.current_time() == took


async def test_a_diamond_is_no_cycle(autojump_clock):
    async with Supervisor() as s:
        top, left, right, bottom = (s.spawn(Puppet()) for _ in range(4))

        async def fan_out():
            async with trio.open_nursery() as nursery:
                for side in (left, right):
                    nursery.start_soon(side.ask, lambda: bottom.ask(nap(1)))

        await top.ask(fan_out)
        assert trio.current_time() == 2


@pytest.mark.parametrize("wait", [by_ask, by_result])
async def test_a_wait_that_was_just_cancelled_closes_no_cycle(autojump_clock, wait):
    async with Supervisor() as s:
        a, b = s.spawn(Puppet()), s.spawn(Puppet())

        async def clear_and_ask():
            a.clear()
            return await a.ask("fine")

        handle = b.send(nap(1, clear_and_ask))
        a.send(lambda: wait(b, "queued"))
        assert await handle.result() == "fine"


async def test_a_cancelled_ask_still_waits_for_work_that_is_unwinding(autojump_clock):
    async with Supervisor() as s:
        a, b = s.spawn(Puppet()), s.spawn(Puppet())

        async def clear_and_ask():
            a.clear()
            b.log.append(await outcome(a.send("never")))

        a.send(lambda: b.ask(shielded(clear_and_ask)))
    assert isinstance(b.log[1], DeadlockError)


async def test_a_background_task_may_ask_its_own_actor(autojump_clock):
    async with Supervisor() as s:
        actor = s.spawn(Puppet(background=lambda: actor.ask(nap(1))))

        async def start_another():
            actor.nursery.start_soon(actor.ask, nap(1))
            await trio.sleep(1)

        await actor.ask(start_another)
    assert trio.current_time() == 3


@pytest.mark.parametrize("asks", [{"a": "a"}, {"a": "b", "b": "a"}])
async def test_lifespans_that_wait_for_themselves_crash(autojump_clock, asks):
    with pytest.raises(RestartLimitError) as caught:
        async with Supervisor(restart=Restart(0)) as s:
            actors = {
                name: s.spawn(Puppet(name, enter=lambda other=other: actors[other].ask(1)))
                for name, other in asks.items()
            }
            await trio.sleep_forever()
    assert sorted(caught.value.cause.cycle) == list(asks)


@pytest.mark.parametrize(("asked", "cycle"), [(0, "b -> a -> b"), (1, "b -> b")])
async def test_a_lifespan_cannot_wait_for_an_actor_that_restarts_with_it(
    autojump_clock, asked, cycle, caplog
):
    async with Supervisor(strategy="one_for_all") as s:
        actors = s.spawn(Puppet("a")), s.spawn(Puppet("b", leave=lambda: actors[asked].ask(1)))
        await actors[1].ask("started")
        actors[0].send(ValueError())
        assert await actors[0].ask("back") == "back"
        assert trio.current_time() == 0.1
        assert cycle in caplog.text


async def test_a_restarting_lifespan_may_wait_for_a_sibling_that_starts_later(autojump_clock):
    async with Supervisor(strategy="one_for_all") as s:
        a, b = s.spawn(Puppet("a", enter=lambda: b.ask(1))), s.spawn(Puppet("b"))
        a.send(ValueError())
        await a.ask("back")
        assert [child.restarts for child in s.tree().children] == [1, 1]


async def test_draining_an_inner_supervisor_is_a_wait(autojump_clock):
    async with Supervisor() as s:
        outer = s.spawn(Puppet("outer"))

        async def work():
            async with Supervisor() as inner:
                handle = inner.spawn(Puppet("inner")).send(nap(1, lambda: outer.ask(1)))
            return await outcome(handle)

        assert (await outer.ask(work)).cycle == ["inner", "outer"]
