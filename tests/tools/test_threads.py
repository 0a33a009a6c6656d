import threading

import anyio
import pytest
import trio
import trio.testing

from retinue import Agent, AgentAbortError, Supervisor, ToolContext, Usage, tool
from retinue.testing import ScriptedModel, call
from tests.support.hosts import on_both_hosts


@pytest.mark.parametrize("timeout", [None, 60])
@on_both_hosts
async def test_cancelling_waits_for_the_thread_and_keeps_its_result(timeout):
    started, release = threading.Event(), threading.Event()

    @tool(timeout=timeout)
    def pay():
        started.set()
        release.wait(30)
        return "paid"

    async with Supervisor() as s:
        handle = s.spawn(Agent(ScriptedModel([call(pay)]), tools=[pay])).send("go")
        await anyio.to_thread.run_sync(started.wait, 30)
        handle.cancel()
        await anyio.sleep(0.05)
        assert handle.state == "running"
        release.set()
        with pytest.raises(AgentAbortError) as caught:
            await handle.result()
    result = caught.value.messages[-1].parts[0]
    assert (result.content, result.is_error) == ("paid", False)


async def test_a_timeout_abandons_the_thread_which_then_changes_nothing(mock_clock):
    release, finished = threading.Event(), threading.Event()

    @tool(timeout=5)
    def pay(ctx: ToolContext):
        trio.from_thread.run_sync(mock_clock.jump, 6)
        release.wait(30)
        ctx.report_usage(Usage(input_tokens=1000))
        finished.set()

    async with Supervisor() as s:
        handle = s.spawn(Agent(ScriptedModel([call(pay), "done"]), tools=[pay])).send("go")
        result = (await handle.result()).turn.messages[2].parts[0]
        release.set()
        assert await trio.to_thread.run_sync(finished.wait, 30)
    assert result.is_error
    assert "outcome is unknown" in result.content
    assert handle.usage.input_tokens == 20
