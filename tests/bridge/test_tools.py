"""`@tool(asyncio=True)`."""

import asyncio
import sys
import threading

import pytest
import trio

from retinue import (
    AgentAbortError,
    Supervisor,
    ToolContext,
    ToolFatalError,
    ToolProgress,
    Usage,
    tool,
)
from retinue.bridge import Bridge
from tests.bridge.kit import Stuck, calling, echoing, on_asyncio


async def answer_of(function, **options):
    async with Supervisor() as s:
        return (await s.spawn(calling(tool(function, asyncio=True, **options))).ask("go")).response


@on_asyncio
async def test_it_runs_on_the_hosts_loop_with_a_working_context():
    queue, host = asyncio.Queue(), asyncio.get_running_loop()

    @tool(asyncio=True)
    async def take(ctx: ToolContext) -> str:
        """Take an item."""
        assert asyncio.get_running_loop() is host
        ctx.report_usage(Usage(input_tokens=100))
        ctx.emit("waiting")
        return await queue.get()

    async with Bridge() as s:
        handle = s.spawn(calling(take)).send("go")
        async for event in handle.events():
            if isinstance(event, ToolProgress):
                queue.put_nowait("an item")
        result = await handle.result()
    assert (result.response, result.usage.input_tokens) == ("an item", 120)


async def test_under_trio_every_supervisor_shares_one_background_loop():
    async def which() -> str:
        """Name the loop."""
        await asyncio.sleep(0)
        return f"{id(asyncio.get_running_loop())}"

    assert int(await answer_of(which)) == int(await answer_of(which))


@pytest.mark.parametrize("finishes", [False, True])
async def test_an_abort_cancels_it_waits_for_it_and_keeps_a_true_result(finishes):
    started, log = threading.Event(), []

    @tool(asyncio=True)
    async def wait() -> str:
        """Wait."""
        try:
            started.set()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0.02)
            log.append("unwound")
            if not finishes:
                raise
        return "paid"

    async with Supervisor() as s:
        agent = s.spawn(calling(wait))
        handle = agent.send("go")
        await trio.to_thread.run_sync(started.wait)
        handle.cancel()
        with pytest.raises(AgentAbortError):
            await handle.result()
        assert log == ["unwound"]
        assert (agent.messages[2].results[0].content == "paid") == finishes


async def test_a_timeout_cancels_it():
    async def wait() -> str:
        """Wait."""
        await asyncio.Event().wait()

    assert "timed out after 0.01 seconds, and was cancelled" in await answer_of(wait, timeout=0.01)


async def test_a_cancel_on_the_loop_ends_the_call():
    async def quit() -> str:
        """Quit."""
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    assert "cancelled on its asyncio loop" in await answer_of(quit)


async def test_its_errors_are_those_of_any_tool():
    async def fail() -> str:
        """Fail."""
        raise KeyError("lamp")

    async def doom() -> str:
        """Fail for good."""
        raise ToolFatalError

    async def leave() -> str:
        """Exit."""
        sys.exit(3)

    assert await answer_of(fail) == "KeyError: 'lamp'"
    assert "sys.exit(3)" in await answer_of(leave)
    with pytest.raises(ToolFatalError):
        await answer_of(doom)


@on_asyncio
async def test_what_it_asks_is_counted_and_aborted_with_it():
    stuck = Stuck()
    async with Bridge() as s:
        echo, slow = s.spawn(echoing()), s.spawn(calling(stuck.wait))

        @tool(asyncio=True)
        async def delegate() -> str:
            """Delegate."""
            try:
                await asyncio.gather(echo.ask("one"), slow.ask("two"))
            finally:
                await echo.ask("clean up")

        handle = s.spawn(calling(delegate)).send("go")
        await stuck.until_started()
        await echo.ask("so that the first is done")
        handle.cancel()
        with pytest.raises(AgentAbortError) as caught:
            await handle.result()
        assert stuck.unwound.is_set()
        assert echo.messages[-1].text == "clean up"
        assert caught.value.usage.requests == 4


@on_asyncio
async def test_asking_its_own_agent_is_a_deadlock_that_is_named():
    @tool(asyncio=True)
    async def recurse() -> str:
        """Ask the caller."""
        return (await agent.ask("again")).response

    async with Bridge() as s:
        agent = s.spawn(calling(recurse))
        assert "DeadlockError" in (await agent.ask("go")).response
