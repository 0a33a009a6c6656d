import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from trio.lowlevel import TrioToken

from retinue import Agent, AgentAbortError, NotRunningError, RetinueError, TextDelta, ToolStarted
from retinue.bridge import Bridge
from retinue.testing import ScriptedModel, call
from tests.bridge.kit import Stuck, calling, echoing


def test_calls_block():
    with Bridge() as s:
        agent = s.spawn(echoing())
        assert agent.ask("one").response == "one"
        handle = agent.steer("two")
        assert [e.text for e in handle.events() if isinstance(e, TextDelta)] == ["two"]
        s.host("echo", lambda id: echoing())
        address = s.address("echo", "1")
        assert s.handle(address.ask("three").turn.id).result().response == "three"
        assert len(address.history()) == 2
    assert handle.result().response == "two"
    with pytest.raises(NotRunningError):
        agent.ask("late")


def test_threads_share_one_bridge():
    with Bridge() as s, ThreadPoolExecutor(8) as pool:
        agent = s.spawn(echoing())
        answers = list(pool.map(lambda n: agent.ask(str(n)).response, range(200)))
    assert answers == [str(n) for n in range(200)]


def test_a_thread_that_still_waits_is_told_of_the_abort():
    stuck = Stuck()
    with ThreadPoolExecutor() as pool:
        with Bridge(drain_timeout=0) as s:
            asked = pool.submit(s.spawn(calling(stuck.wait)).ask, "go")
            assert stuck.started.wait(30)
        assert isinstance(asked.exception(), AgentAbortError)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_aborts_the_turn_and_the_agent_carries_on():
    stuck = Stuck()

    def interrupt():
        stuck.started.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with Bridge() as s:
        agent = s.spawn(calling(stuck.wait))
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            agent.ask("go")
        assert stuck.unwound.is_set()
        assert agent.messages[-1].results[0].is_error


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_ctrl_c_while_an_ask_is_handed_over_leaves_no_turn_running(monkeypatch, is_handed_over):
    stuck = Stuck()

    def interrupted(token, *arguments):
        monkeypatch.undo()
        if is_handed_over:
            token.run_sync_soon(*arguments)
            assert stuck.started.wait(30)
        raise KeyboardInterrupt

    with Bridge() as s:
        agent = s.spawn(calling(stuck.wait))
        monkeypatch.setattr(TrioToken, "run_sync_soon", interrupted)
        with pytest.raises(KeyboardInterrupt):
            agent.ask("go")
        assert stuck.unwound.is_set() == is_handed_over
        assert agent.clear() == 0


def test_a_sync_tool_owns_what_it_asks():
    stuck = Stuck()
    with Bridge() as s:
        child = s.spawn(calling(stuck.wait))

        def delegate() -> str:
            """Delegate."""
            return child.ask("go").response

        handle = s.spawn(calling(delegate)).send("go")
        assert stuck.started.wait(30)
        handle.cancel()
        with pytest.raises(AgentAbortError) as caught:
            handle.result()
        assert stuck.unwound.is_set()
        assert caught.value.usage.requests == 2


def test_blocking_the_bridges_own_thread_is_refused():
    with Bridge() as s:
        echo = s.spawn(echoing())

        async def relay() -> str:
            """Relay."""
            return echo.ask("hi").response

        with pytest.raises(RetinueError, match="would stop the bridge's own thread"):
            s.spawn(calling(relay)).ask("go")


def test_bad_options_are_refused_before_a_thread_starts():
    with pytest.raises(RetinueError, match="drain_timeout"):
        Bridge(drain_timeout=-1)


def test_editing_an_event_leaves_the_history_as_it_was():
    async def count(items: list[str]) -> int:
        return len(items)

    with Bridge() as s:
        agent = s.spawn(Agent(ScriptedModel([call(count, items=["a"]), "done"]), tools=[count]))
        [started] = [e for e in agent.send("go").events() if isinstance(e, ToolStarted)]
        started.call.arguments["items"].append("b")
        assert agent.messages[1].calls[0].arguments == {"items": ["a"]}
