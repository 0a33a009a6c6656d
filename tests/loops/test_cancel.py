"""A cancel passes both ways between asyncio and an agent, and waits for the unwinding (G2)."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from retinue import Actor, AgentAbortError, Limits, Supervisor, generate, tool
from retinue.bridge import Bridge
from retinue.testing import ScriptedModel, call
from tests.bridge.kit import calling, echoing, on_asyncio
from tests.loops.kit import Slow, on_every_loop


async def by_timeout(work, started):
    async def expire():
        await started.wait()
        limit.reschedule(0)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit:
            expiring = asyncio.create_task(expire())
            await work
    await expiring


async def by_task_group(work, started):
    with pytest.RaisesGroup(KeyError):
        async with asyncio.TaskGroup() as group:
            group.create_task(work)
            await started.wait()
            raise KeyError


async def by_anyio(work, started):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: work)
        await started.wait()
        group.cancel_scope.cancel()


async def by_cancelling_again_and_again(work, started):
    task = asyncio.create_task(work)
    await started.wait()
    while task.cancel():
        await asyncio.sleep(0.001)
    assert task.cancelled()


@on_every_loop
async def test_a_cancelled_caller_waits_until_its_turn_has_unwound():
    async def in_a_block(slow):
        async with Supervisor() as own:
            await own.spawn(slow.agent()).send("go").result()

    async def through_a_tool(slow):
        async def relay() -> None:
            await asyncio.gather(child.ask("go"))

        child = s.spawn(slow.agent())
        await s.spawn(calling(relay)).ask("go")

    async def at_an_address(slow):
        s.host(kind := f"slow-{id(slow)}", lambda id: slow.agent())
        await s.address(kind, "1").ask("go")

    ways = [
        lambda slow: s.spawn(slow.agent()).ask("go"),
        lambda slow: generate(ScriptedModel([call(slow.wait)]), "go", tools=[slow.wait]),
        in_a_block,
        through_a_tool,
        at_an_address,
    ]
    async with Supervisor() as s:
        for cancel in (by_timeout, by_task_group, by_anyio, by_cancelling_again_and_again):
            for way in ways:
                slow = Slow()
                await cancel(way(slow), slow.started)
                assert slow.unwound, (cancel, way)


@on_every_loop
async def test_cancelling_a_watcher_leaves_the_turn_running():
    async def read(handle):
        [_ async for _ in handle.events()]

    async with Supervisor() as s:
        slow = Slow()
        handle = s.spawn(slow.agent()).send("go")
        await by_timeout(handle.result(), slow.started)
        await by_anyio(read(handle), slow.started)
        assert (handle.state, handle.cancel()) == ("running", True)


@on_every_loop
async def test_an_abort_reaches_a_child_before_anything_else_runs():
    slow = Slow()

    async def relay() -> None:
        await child.ask("go")

    async with Supervisor() as s:
        child = s.spawn(slow.agent())
        handle = s.spawn(calling(relay)).send("go")
        await slow.started.wait()
        handle.cancel()
        assert child.clear() == 0
        with pytest.raises(AgentAbortError):
            await handle.result()
        assert slow.unwound


@on_every_loop
async def test_an_abort_passes_down_a_chain_deeper_than_the_stack():
    slow = Slow()

    class Link(Actor):
        async def receive(self, message):
            return await (links[message].ask(message - 1) if message else slow.wait())

    async with Supervisor() as s:
        *links, top = [s.spawn(Link()) for _ in range(1502)]
        await by_timeout(top.ask(1500), slow.started)
        assert slow.unwound


@on_every_loop
async def test_an_aborted_tool_can_ask_as_it_cleans_up_and_keeps_a_late_result():
    started = asyncio.Event()

    async def pay() -> str:
        with suppress(asyncio.CancelledError):
            started.set()
            await asyncio.Event().wait()
        return (await echo.ask("refunded")).response

    async with Supervisor() as s:
        echo, agent = s.spawn(echoing()), s.spawn(calling(pay))
        handle = agent.send("go")
        await started.wait()
        handle.cancel()
        with pytest.raises(AgentAbortError) as aborted:
            await handle.result()
    assert aborted.value.usage.requests == 2
    assert agent.messages[2].results[0].content == "refunded"


@on_every_loop
async def test_a_tools_timeout_and_a_turns_cancel_asyncio_code():
    first, second = Slow(), Slow()
    async with Supervisor() as s:
        result = await s.spawn(calling(tool(first.wait, timeout=0.2))).ask("go")
        assert ("timed out" in result.response, first.unwound) == (True, True)
        with pytest.raises(AgentAbortError, match="timeout"):
            await s.spawn(second.agent(limits=Limits(timeout=0.2))).ask("go")
        assert second.unwound


@on_every_loop
async def test_a_tool_that_something_else_cancels_gives_an_error_result():
    async def gives_up() -> None:
        asyncio.current_task().cancel()
        await asyncio.sleep(30)

    async with Supervisor() as s:
        assert "CancelledError" in (await s.spawn(calling(gives_up)).ask("go")).response


@pytest.mark.parametrize("block", [Supervisor, Bridge])
@on_asyncio
async def test_a_cancelled_anyio_scope_does_not_spin(block):
    started, cancels = asyncio.Event(), []

    @tool(asyncio=True)
    async def linger() -> None:
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)

    async def ask():
        try:
            await s.spawn(calling(linger)).ask("go")
        finally:
            cancels.append(asyncio.current_task().cancelling())

    async with block() as s:
        await by_anyio(ask(), started)
    assert cancels == [1]
