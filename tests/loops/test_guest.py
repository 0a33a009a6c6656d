"""Opening and leaving a supervisor under asyncio, which leaves the loop and thread as they were."""

import asyncio
import gc
import signal
import subprocess
import sys
import weakref
from contextlib import asynccontextmanager
from inspect import getmembers, iscoroutinefunction

import pytest
import trio

import retinue.claude_code
import retinue.models
from retinue import (
    Actor,
    Agent,
    AgentAbortError,
    NotRunningError,
    Restart,
    RestartLimitError,
    RetinueError,
    Supervisor,
    TextDelta,
    generate,
    stream,
)
from retinue.actors.loops import takes_either_loop
from retinue.testing import ScriptedModel, call
from tests.bridge.kit import calling, echoing
from tests.loops.kit import Slow, on_every_loop
from tests.support.needs import posix_only

MODULES = retinue, retinue.models, retinue.claude_code


class Crashing(Actor):
    async def receive(self, message):
        raise message


@on_every_loop
async def test_leaving_waits_for_the_work_and_settled_handles_stay_readable():
    async def slowly() -> str:
        await asyncio.sleep(0.02)
        return "done"

    async with Supervisor() as s:
        agent = s.spawn(calling(slowly))
        handle = agent.send("go")
    assert not trio.lowlevel.in_trio_run()
    assert (await handle.result()).response == "done"
    assert [each.text async for each in handle.events() if type(each) is TextDelta] == ["done"]
    with pytest.raises(NotRunningError):
        await agent.ask("again")
    async with s:
        assert (await s.spawn(agent).ask("again")).response == "done"


@on_every_loop
async def test_an_error_in_the_block_aborts_the_work_and_comes_out_as_itself():
    slow = Slow()
    with pytest.raises(KeyError):
        async with Supervisor() as s:
            handle = s.spawn(slow.agent()).send("go")
            await slow.started.wait()
            raise KeyError
    assert (handle.state, slow.unwound) == ("aborted", True)


@on_every_loop
async def test_a_supervisor_that_fails_cancels_its_block_and_raises_why():
    for error, raised in [(OSError(), RestartLimitError), (SystemExit(3), SystemExit)]:
        with pytest.raises(raised):
            async with Supervisor(restart=Restart(max_restarts=0)) as s:
                s.spawn(Crashing()).send(error)
                await asyncio.Event().wait()
        assert asyncio.current_task().cancelling() == 0


@on_every_loop
async def test_a_block_may_end_at_any_pass_of_its_supervisors_failure():
    for passes in range(40):
        with pytest.raises(RestartLimitError):
            async with Supervisor(restart=Restart(max_restarts=0)) as s:
                s.spawn(Crashing()).send(OSError())
                for _ in range(passes):
                    await asyncio.sleep(0)
        assert (trio.lowlevel.in_trio_run(), asyncio.current_task().cancelling()) == (False, 0)


@on_every_loop
async def test_a_store_that_cannot_be_opened_raises_from_the_block():
    with pytest.raises(RetinueError, match="folder"):
        async with Supervisor(store="sqlite:////no/such/folder/agents.db"):
            pytest.fail("It opened.")


@on_every_loop
async def test_a_cancel_at_any_pass_of_opening_and_leaving_leaves_nothing():
    async def use():
        async with Supervisor() as s:
            await s.spawn(echoing()).ask("Hi")

    for passes in range(1000):
        task = asyncio.create_task(use())
        for _ in range(passes):
            await asyncio.sleep(0)
        if not task.cancel():
            break
        await asyncio.wait([task])
        assert task.cancelled()
        assert not trio.lowlevel.in_trio_run()
    assert passes > 10


@on_every_loop
async def test_supervisors_may_overlap_in_any_order():
    async def one(number):
        for _ in range(number):
            await asyncio.sleep(0)
        return (await generate(ScriptedModel([str(number)]), "go")).response

    for gap in range(60):
        assert await asyncio.gather(one(0), one(gap)) == ["0", str(gap)]


@on_every_loop
async def test_one_task_may_open_it_and_another_leave_it():
    s = await asyncio.create_task(Supervisor().__aenter__())
    assert (await s.spawn(echoing()).ask("Hi")).response == "Hi"
    await asyncio.create_task(s.__aexit__(None, None, None))


@on_every_loop
async def test_a_finished_turn_is_freed_without_the_garbage_collector():
    class Deps:
        pass

    async def relay() -> str:
        return (await echo.ask("Hi")).response

    async with Supervisor() as s:
        echo, agent = s.spawn(echoing()), s.spawn(calling(relay, deps=(deps := Deps())))
        freed = weakref.ref(deps)
        gc.disable()
        try:
            await agent.ask("go")
            await s.remove(agent)
            del agent, deps
            await asyncio.sleep(0.01)
            assert freed() is None
        finally:
            gc.enable()


def test_a_supervisor_that_nobody_leaves_ends_with_its_loop(caplog):
    left = []

    class Clerk(Actor):
        @asynccontextmanager
        async def lifespan(self):
            try:
                yield
            finally:
                left.append(self)

    async def main():
        s, slow = await Supervisor().__aenter__(), Slow()
        s.spawn(Clerk())
        handle = s.spawn(slow.agent()).send("go")
        await slow.started.wait()
        return handle, slow

    for count in range(1, 11):
        handle, slow = asyncio.run(main())
        assert (slow.unwound, len(left)) == (True, count)
        with pytest.raises(AgentAbortError):
            trio.run(handle.result)
    assert caplog.text == ""


def test_a_closing_loop_hands_a_stored_turn_on(tmp_path):
    store = f"sqlite:///{tmp_path}/agents.db"

    class Hanging(ScriptedModel):
        async def respond(self, request, stream):
            await self.slow.wait()

    async def first(id):
        s, model = await Supervisor(store=store).__aenter__(), Hanging([])
        model.slow = Slow()
        s.host("chat", lambda id: Agent(model))
        handle = s.address("chat", id).send("Hi")
        await model.slow.started.wait()
        return handle.id

    async def second(handle_id):
        async with Supervisor(store=store) as s:
            s.host("chat", lambda id: echoing())
            return await (await s.handle(handle_id)).result()

    for id in "abcde":
        assert asyncio.run(second(asyncio.run(first(id)))).response == "Hi"


def test_work_goes_on_whenever_the_loop_runs():
    loop = asyncio.new_event_loop()
    handler = signal.getsignal(signal.SIGINT)
    s = loop.run_until_complete(Supervisor().__aenter__())
    handle = s.spawn(echoing()).send("Hi")
    assert loop.run_until_complete(handle.result()).response == "Hi"
    loop.run_until_complete(s.__aexit__(None, None, None))
    loop.close()
    assert signal.getsignal(signal.SIGINT) is handler


@posix_only("signals")
@on_every_loop
async def test_asyncios_signal_handlers_still_run():
    loop, heard = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGUSR1, heard.set)
    async with Supervisor():
        signal.raise_signal(signal.SIGUSR1)
        await heard.wait()
    loop.remove_signal_handler(signal.SIGUSR1)


CTRL_C = """
import asyncio, signal, sys
from retinue import Supervisor, ToolStarted
from tests.loops.kit import Slow

place, runner = sys.argv[1:]

def on_event(event):
    if place == "in trio" and isinstance(event, ToolStarted):
        signal.raise_signal(signal.SIGINT)

async def main():
    global handle
    slow = Slow()
    async with Supervisor(on_event=on_event) as s:
        handle = s.spawn(slow.agent()).send("go")
        await slow.started.wait()
        if place == "in asyncio":
            signal.raise_signal(signal.SIGINT)
        await handle.result()

try:
    with asyncio.Runner() as loop:
        (loop.run if runner == "run" else loop.get_loop().run_until_complete)(main())
except KeyboardInterrupt:
    print(handle.state, signal.getsignal(signal.SIGINT).__name__)
"""


@posix_only("signals")
@pytest.mark.parametrize("runner", ["run", "run_until_complete"])
@pytest.mark.parametrize("place", ["in trio", "in asyncio"])
def test_ctrl_c_aborts_the_work_and_reaches_the_program(place, runner):
    command = [sys.executable, "-c", CTRL_C, place, runner]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ran.stdout == "aborted default_int_handler\n", ran.stderr


def test_a_trio_program_does_not_import_asyncio():
    program = (
        "import sys, trio, retinue, retinue.testing\n"
        "trio.run(retinue.generate, retinue.testing.ScriptedModel(['Hi']), 'go')\n"
        "print('asyncio' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_every_public_coroutine_takes_either_loop():
    """Those listed here cross by other means, which the tests beside this one use."""
    others = {"ask", "compact", "reset", "result", "receive", "respond"}
    public = [getattr(module, name) for module in MODULES for name in module.__all__]
    methods = [each for kind in public if isinstance(kind, type) for each in getmembers(kind)]
    found = [each for name, each in methods if not name.startswith("_")] + public
    plain = [each for each in found if iscoroutinefunction(each) and not takes_either_loop(each)]
    assert {each.__name__ for each in plain} == others
    assert not [each for each in plain if each.__qualname__.startswith(("Address", "HTTPModel"))]


async def relay(slow):
    """What a streaming response is given."""
    async with stream(ScriptedModel([call(slow.wait)]), "go", tools=[slow.wait]) as handle:
        await slow.started.wait()
        async for event in handle.events():
            yield event


def test_a_generator_that_still_holds_a_stream_ends_quietly_with_its_loop(caplog):
    slows = [Slow() for _ in range(8)]  # The loop closes its generators in no fixed order.
    kept = [relay(slow) for slow in slows]

    async def main():
        for events in kept:
            await anext(events)

    asyncio.run(main())
    gc.collect()
    assert (all(slow.unwound for slow in slows), caplog.text) == (True, "")


@on_every_loop
async def test_a_tool_may_drop_a_generator_that_holds_a_stream():
    slow, kept = Slow(), []

    async def peek() -> str:
        kept.append(relay(slow))
        await anext(kept[0])
        return "seen"

    async with Supervisor() as s:
        assert ((await s.spawn(calling(peek)).ask("go")).response, slow.unwound) == ("seen", True)
        await kept[0].aclose()
