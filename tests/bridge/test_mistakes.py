"""Code that runs on the wrong loop or thread is told so, and harms nothing."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest
import trio

from retinue import Agent, RetinueError, Supervisor, peer, tool
from retinue.bridge import Bridge
from retinue.testing import ScriptedModel, call
from tests.bridge.kit import Stuck, calling, echoing, on_asyncio


def refused(words):
    return pytest.raises(RetinueError, match=words, check=lambda e: e.code == "WRONG_LOOP")


def output_of(program):
    imports = "from retinue.bridge import Bridge\nfrom tests.bridge.kit import echoing\n"
    return subprocess.check_output([sys.executable, "-c", imports + program], text=True, timeout=60)


@pytest.mark.parametrize(
    "use",
    [
        lambda agent: agent.send("Hi"),
        lambda agent: agent.steer("Hi", interrupt=True),
        lambda agent: agent.stop(),
        lambda agent: agent.clear(),
        lambda agent: asyncio.run(agent.ask("Hi")),
        lambda agent: asyncio.run(agent.reset()),
        lambda agent: trio.run(agent.ask, "Hi"),
    ],
)
def test_the_agent_itself_points_to_its_proxy(use):
    stuck = Stuck()
    with Bridge(drain_timeout=0) as s:
        agent = calling(stuck.wait)
        handle = s.spawn(agent).send("go")
        assert stuck.started.wait(30)
        with refused("proxy"):
            use(agent)
        assert (handle.state, s.tree().children[0].queued) == ("running", 0)


async def test_a_thread_cannot_touch_a_plain_supervisors_things():
    async with Supervisor(drain_timeout=0) as s:
        s.host("echo", lambda id: calling(Stuck().wait))
        address = s.address("echo", "1")
        handles = [address.send("go"), s.spawn(calling(Stuck().wait)).send("go")]
        uses = [lambda: s.spawn(echoing()), lambda: address.send("go"), lambda: s.host("b", id)]
        for use in uses + [handle.cancel for handle in handles]:
            with refused("from_thread"):
                await trio.to_thread.run_sync(use)
        assert [handle.cancel() for handle in handles] == [True, True]


@on_asyncio
async def test_two_bridges_meet_only_through_asyncio_tools():
    async with Bridge() as near, Bridge() as far:
        echo = far.spawn(echoing(name="echo"))

        async def relay() -> str:
            """Relay."""
            return (await echo.ask("Hi")).response

        with refused("asyncio=True"):
            await near.spawn(calling(relay)).ask("go")
        model = ScriptedModel([call("echo", task="Hi"), "Done."])
        with refused("another thread"):
            await near.spawn(Agent(model, tools=[peer(echo, description="?")])).ask("go")
        assert echo.messages == ()
        assert (await near.spawn(calling(tool(relay, asyncio=True))).ask("go")).response == "Hi"


async def test_trio_needs_no_bridge():
    with refused("Supervisor"):
        async with Bridge():
            pass


def test_an_asyncio_tool_may_not_block_the_loop_that_other_tools_need():
    with Bridge() as s:
        echo = s.spawn(echoing())

        @tool(asyncio=True)
        async def blocks() -> str:
            """Relay."""
            return echo.ask("Hi").response

        @tool(asyncio=True)
        async def waits() -> str:
            """Relay."""
            return (await asyncio.to_thread(echo.ask, "Hi")).response

        with refused("asyncio.to_thread"):
            s.spawn(calling(blocks)).ask("go")
        assert s.spawn(calling(waits)).ask("go").response == "Hi"


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_host_loop_that_closes_ends_its_tools_calls(is_aborted):
    loop, started, ended = asyncio.new_event_loop(), asyncio.Event(), threading.Event()

    @tool(asyncio=True)
    async def wait() -> str:
        """Wait."""
        started.set()
        await asyncio.Event().wait()

    bridge = Bridge(on_event=lambda event: type(event).__name__ == "TurnEnded" and ended.set())
    agent = loop.run_until_complete(bridge.__aenter__()).spawn(calling(wait))
    handle = agent.send("go")
    loop.run_until_complete(started.wait())
    if is_aborted:
        handle.cancel()
    loop.close()
    try:
        assert ended.wait(10)
        why = "aborted" if is_aborted else "that loop is closed"
        assert why in agent.messages[2].results[0].content
    finally:
        asyncio.run(bridge.__aexit__(None, KeyError(), None))


def test_a_bridge_that_is_never_closed_lets_the_program_end():
    program = (
        "def agents():\n"
        "    with Bridge() as s:\n"
        "        agent = s.spawn(echoing())\n"
        "        try: yield agent\n"
        "        finally: agent.clear()\n"
        "print(next(held := agents()).ask('Hi').response)"
    )
    assert output_of(program) == "Hi\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_open_its_own():
    program = (
        "import os, signal\n"
        "with Bridge() as s:\n"
        "    agent = s.spawn(echoing())\n"
        "    if os.fork():\n"
        "        os.wait()\n"
        "    else:\n"
        "        signal.alarm(10)\n"
        "        try: agent.ask('Hi')\n"
        "        except Exception as error: print(error)\n"
    )
    assert "after the fork" in output_of(program)
