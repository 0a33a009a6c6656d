"""Code that uses another loop's objects fails its handle with `WRONG_LOOP`, and says what to do."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from retinue import (
    Actor,
    Agent,
    Hooks,
    RestartLimitError,
    RetinueError,
    Supervisor,
    generate,
    parallelize,
    subagent,
    tool,
)
from retinue.bridge import Bridge
from retinue.models import Fallback, Model
from retinue.testing import ScriptedModel, call
from tests.bridge.kit import calling, echoing, on_asyncio


def refused(words):
    return pytest.raises(RetinueError, match=words, check=lambda e: e.code == "WRONG_LOOP")


def as_tool(mistake, **options):
    async def pay() -> str:
        """Pay."""
        await mistake()
        return "paid"

    return tool(pay, **options)


async def nothing():
    pass


def as_actor(mistake):
    class Clerk(Actor):
        async def receive(self, message):
            await mistake()

    return Clerk()


def as_model(mistake):
    class Custom(Model):
        async def respond(self, request, stream):
            await mistake()
            return await ScriptedModel(["Hi"]).respond(request, stream)

    return Custom()


def as_compactor(mistake):
    async def compact(messages):
        await mistake()
        return messages

    compact.threshold_tokens = 1
    return compact


def twice(each):
    return Agent(ScriptedModel([[call(each), call(each)], "Done."]), tools=[each])


def in_a_batch(each):
    batch = parallelize(each)
    return Agent(ScriptedModel([call(batch, items=[{}, {}]), "Done."]), tools=[batch])


def beneath(child):
    helper = subagent(child, name="helper", description="Helps.")
    return Agent(ScriptedModel([call("helper", task="go"), "Done."]), tools=[helper])


PLACES = {
    "tool": lambda m: calling(as_tool(m)),
    "timed tool": lambda m: calling(as_tool(m, timeout=30)),
    "parallel tools": lambda m: twice(as_tool(m)),
    "batch": lambda m: in_a_batch(as_tool(m)),
    "subagent's tool": lambda m: beneath(calling(as_tool(m))),
    "approval rule": lambda m: calling(as_tool(nothing, approval=lambda _: m())),
    "approver": lambda m: calling(
        as_tool(nothing, approval=True), hooks=Hooks(approve=lambda _: m())
    ),
    "before_request": lambda m: echoing(hooks=Hooks(before_request=lambda *_: m())),
    "before_tool": lambda m: calling(as_tool(nothing), hooks=Hooks(before_tool=lambda *_: m())),
    "after_tool": lambda m: calling(as_tool(nothing), hooks=Hooks(after_tool=lambda *_: m())),
    "check_output": lambda m: echoing(hooks=Hooks(check_output=lambda *_: m())),
    "system": lambda m: echoing(system=lambda _: m()),
    "compactor": lambda m: echoing(compactor=as_compactor(m)),
    "model": lambda m: Agent(as_model(m)),
    "fallback": lambda m: Agent(Fallback(as_model(m), ScriptedModel(["Hi"]))),
    "receive": as_actor,
}
every_place = pytest.mark.parametrize("make", PLACES.values(), ids=PLACES)


def a_future():
    """What a pool's connection awaits, since it keeps the loop that it was made on."""
    loop = asyncio.new_event_loop()
    loop.close()
    return loop.create_future()


async def needs_a_loop():
    await asyncio.sleep(1)


async def waits_in_a_queue():
    await asyncio.Queue().get()


async def only_yields():
    await asyncio.sleep(0)


async def catches_the_error():
    with suppress(Exception):
        await a_future()


async def wraps_the_error():
    try:
        await asyncio.sleep(1)
    except RuntimeError as error:
        raise ConnectionError("The database is down.") from error


async def replaces_the_error():
    try:
        await asyncio.sleep(1)
    except Exception:
        raise ConnectionError("The database is down.") from None


async def reports_the_error():
    try:
        await asyncio.sleep(1)
    except Exception as error:
        raise RetinueError("The database is down.") from error


async def fails_again_as_it_cleans_up():
    try:
        await a_future()
    finally:
        raise OSError("The connection could not be given back.")


@every_place
@pytest.mark.parametrize(
    "mistake",
    [
        needs_a_loop,
        waits_in_a_queue,
        only_yields,
        catches_the_error,
        wraps_the_error,
        replaces_the_error,
        reports_the_error,
        fails_again_as_it_cleans_up,
    ],
)
async def test_asyncio_under_trio(make, mistake):
    async with Supervisor() as s:
        with refused("uses asyncio.*Open the Supervisor in your asyncio code"):
            await s.spawn(make(mistake)).ask("go")
        assert (await s.spawn(calling(as_tool(nothing))).ask("go")).response == "paid"


@every_place
@on_asyncio
async def test_asyncio_in_a_bridge(make):
    async with Bridge() as s:
        with refused("uses asyncio"):
            await s.spawn(make(needs_a_loop)).ask("go")


@every_place
@pytest.mark.parametrize(
    "mistake", [lambda: trio.sleep(1), trio.lowlevel.cancel_shielded_checkpoint]
)
@on_asyncio
async def test_trio_under_asyncio(make, mistake):
    async with Supervisor() as s:
        with refused("uses trio"):
            await s.spawn(make(mistake)).ask("go")


@every_place
@on_asyncio
async def test_another_asyncio_loop(make):
    async with Supervisor() as s:
        for mistake in (a_future, catches_the_error, fails_again_as_it_cleans_up):
            with refused("another asyncio loop"):
                await s.spawn(make(mistake)).ask("go")


async def test_another_asyncio_loop_in_a_tool_with_the_asyncio_option():
    async with Supervisor() as s:
        with refused("another asyncio loop"):
            await s.spawn(calling(as_tool(catches_the_error, asyncio=True))).ask("go")


@on_asyncio
async def test_the_other_ways_in_which_asyncio_refuses_another_loop():
    other, queue = asyncio.new_event_loop(), asyncio.Queue()
    other.set_debug(True)
    await asyncio.to_thread(other.run_until_complete, asyncio.wait_for(waits_in(queue), 30))
    thread = asyncio.create_task(asyncio.to_thread(other.run_forever))
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(nothing(), other))
    try:
        async with Supervisor() as s:
            for mistake in (
                queue.get,
                lambda: other.call_soon(print),
                lambda: asyncio.gather(asyncio.Future(), other.create_future()),
            ):
                with refused("another asyncio loop"):
                    await s.spawn(calling(as_tool(mistake))).ask("go")
    finally:
        other.call_soon_threadsafe(other.stop)
        await thread
        other.close()


async def waits_in(queue):
    asyncio.get_running_loop().call_soon(queue.put_nowait, 1)
    await queue.get()


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run])
def test_an_ordinary_error_stays_ordinary(run):
    async def quotes():
        raise RuntimeError("The script failed with RuntimeError: no running event loop")

    async def only_looks():
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise LookupError("It failed.") from None
        raise LookupError("It failed.")

    async def main():
        async with Supervisor() as s:
            for each in (quotes, only_looks):
                assert "failed" in (await s.spawn(calling(as_tool(each))).ask("go")).response

    try:
        needs_a_loop().send(None)
    except RuntimeError:  # This is now the context of every error in the program.
        run(main)


@pytest.mark.parametrize("mistake", [needs_a_loop, catches_the_error])
async def test_a_factory_and_a_hosted_tool(mistake, tmp_path):
    async def factory(id):
        await mistake()
        return echoing()

    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db") as s:
        s.host("made", factory)
        s.host("pays", lambda id: calling(as_tool(mistake)))
        with refused(r"factory\(\) uses asyncio"):
            await s.address("made", "1").ask("go")
        with refused(r"pay\(\) uses asyncio"):
            await s.address("pays", "1").ask("go")


async def test_a_tool_that_has_awaited_asyncio_is_logged_and_not_run_again(caplog):
    runs = []

    async def pay() -> str:
        """Pay."""
        runs.append(1)
        await catches_the_error()

    async with Supervisor() as s:
        for _ in range(3):
            with refused(r"pay\(\) uses asyncio"):
                await s.spawn(calling(pay)).ask("go")
    assert len(runs) == caplog.text.count("pay() uses asyncio") == 1


async def test_a_lifespan(autojump_clock):
    class Clerk(Actor):
        @asynccontextmanager
        async def lifespan(self):
            await needs_a_loop()
            yield

    with pytest.raises(RestartLimitError) as raised:
        async with Supervisor() as s:
            s.spawn(Clerk())
            await trio.sleep_forever()
    assert raised.value.__cause__.code == "WRONG_LOOP"


async def test_on_event_is_logged(caplog):
    async with Supervisor(on_event=lambda _: asyncio.get_running_loop()) as s:
        s.spawn(echoing())
    assert "uses asyncio" in caplog.text


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run])
def test_a_sync_tool_has_no_loop_but_may_make_its_own(run):
    def schedules() -> None:
        """Pay."""
        asyncio.get_running_loop().call_soon(print)

    def makes_its_own() -> None:
        """Pay."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            asyncio.run(asyncio.sleep(0))
            raise LookupError("There is no such order.")  # noqa: B904

    async def main():
        async with Supervisor() as s:
            with refused(r"schedules\(\) needs an event loop.*async def"):
                await s.spawn(calling(schedules)).ask("go")
            assert "no such order" in (await s.spawn(calling(makes_its_own)).ask("go")).response

    run(main)


def test_a_second_loop_in_the_thread_is_refused_and_harms_nothing():
    with asyncio.Runner() as first:
        s = first.run(Supervisor().__aenter__())
        agent = s.spawn(echoing())
        for use in (agent.ask("Hi"), agent.send("Hi").result(), generate(ScriptedModel([]), "Hi")):
            with refused("loop_scope"):
                asyncio.run(use)
        assert first.run(agent.ask("Hi")).response == "Hi"
        first.run(s.__aexit__(None, None, None))


@on_asyncio
async def test_another_threads_loop_is_refused():
    async with Supervisor() as s:
        s.host("echo", lambda id: echoing())
        address, agent = s.address("echo", "1"), s.spawn(calling(as_tool(asyncio.Event().wait)))
        local, stored = agent.send("go"), address.send("go")
        waits = [agent.ask("go"), local.result(), stored.accepted(), s.approvals(), s.remove(agent)]
        for use in [*waits, address.ask("go"), address.history(), address.clear()]:
            with refused("another thread"):
                await asyncio.to_thread(asyncio.run, use)
        assert local.cancel()


def test_no_loop_at_all():
    with refused("Bridge"):
        Supervisor().__aenter__().send(None)
