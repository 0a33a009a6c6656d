"""Ctrl-C lands wherever Python happens to be, so these tests press it at each line in turn."""

import gc
import math
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

import retinue
from retinue import Actor, Agent, Supervisor, ToolContext, Usage, subagent
from retinue.testing import ScriptedModel, call

SOURCE = str(Path(retinue.__file__).parent)


class ImpatientClock(trio.abc.Clock):
    """A virtual clock that ends the run if it spins or sleeps for ever, which no timeout can."""

    now = looks = 0

    def start_clock(self):
        pass

    def current_time(self):
        self.looks += 1
        assert self.looks < 20_000, "The run never ends."
        return self.now

    def deadline_to_sleep_time(self, deadline):
        if deadline < math.inf:
            self.now = max(self.now, deadline)
        return 0


class Finger:
    """Notes the lines of Retinue at which trio would raise at once, and presses at `target`."""

    def __init__(self, target=None):
        self.target, self.lines, self.has_pressed = target, {}, False

    def trace(self, frame, event, argument):
        code = frame.f_code
        if self.target and (self.has_pressed or code.co_qualname != self.target[1]):
            return None
        if not code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and not trio.lowlevel.currently_ki_protected():
            line = (code.co_filename, code.co_qualname, frame.f_lineno)
            self.lines[line] = None
            if line == self.target:
                self.has_pressed = True
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return self.trace

    def run(self, scene, handles):
        async def main():
            async with Supervisor(on_event=lambda event: None) as s:
                await scene(s, handles)

        tracer = sys.gettrace()
        sys.settrace(self.trace)
        try:
            trio.run(main, clock=ImpatientClock())
        finally:
            sys.settrace(tracer)


class Sleeper(Actor):
    @asynccontextmanager
    async def lifespan(self):
        yield

    async def receive(self, seconds):
        await trio.sleep(seconds)


async def delegate(ctx: ToolContext) -> str:
    """Start a child, and wait for it."""
    ctx.emit("starting")
    ctx.report_usage(Usage(requests=1))
    await ctx.spawn(Sleeper()).ask(1)
    return "Done."


def lead(id="lead"):
    def reply(request):
        calls = [call(delegate), call("clerk", task="File it."), call("clerk", task="Copy it.")]
        return "Done." if request.messages[-1].results else calls

    clerk = Agent(ScriptedModel(lambda request: "Filed."), name="clerk")
    tools = [delegate, subagent(clerk, description="Files papers.")]
    return Agent(ScriptedModel(reply), name=id, tools=tools)


async def actors(s, handles):
    group = s.group("sleepers")
    first, second = s.spawn(Sleeper()), group.spawn(Sleeper())
    for seconds in (1, 2, 3):
        handles.append(first.send(seconds))
    handles[1].cancel()
    await second.ask(1)
    await handles[0].result()
    first.clear()
    await group.remove(second)
    await s.remove(group)


async def agents(s, handles):
    agent = s.spawn(lead())
    handles.append(agent.send("Go."))
    async for _ in handles[0].events():
        pass
    assert (await handles[0].result()).usage.requests == 5
    handles.append(agent.send("Again."))
    await trio.sleep(0.5)
    agent.steer("Faster.", interrupt=True)
    agent.stop()
    agent.clear()
    await agent.reset()
    await agent.ask("Once more.")


async def hosted(s, handles):
    s.host("lead", lead)
    address = s.address("lead", "one")
    handles.append(address.send("Go."))
    await handles[0].accepted()
    async for _ in handles[0].events():
        pass
    assert (await handles[0].result()).usage.requests == 5
    handles.append(address.send("Again."))
    await trio.sleep(0.5)
    await address.steer("Faster.")
    handles[1].cancel()
    await address.clear()
    await address.ask("Once more.")
    await address.delete()


def after_pressing_at(line, scene):
    finger, handles = Finger(line), []
    try:
        finger.run(scene, handles)
    except KeyboardInterrupt:
        wrong = [handle for handle in handles if handle.state not in ("done", "aborted")]
        return f"It left {wrong}." if wrong else "interrupted"
    except BaseException as error:
        return repr(error.__cause__ or error)
    return "It was lost." if finger.has_pressed else "not reached"


# Python cannot help this when Ctrl-C comes between a call and its `await`.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited:RuntimeWarning")
@pytest.mark.parametrize("scene", [actors, agents, hosted])
def test_ctrl_c_at_any_line_ends_the_supervisor_and_comes_out_as_itself(scene):
    Finger().run(scene, [])  # This fills the caches, whose lines run only once.
    survey = Finger()
    survey.run(scene, [])
    outcomes = {line: after_pressing_at(line, scene) for line in survey.lines}
    gc.collect()
    faults = {
        line: outcome
        for line, outcome in outcomes.items()
        if outcome not in ("interrupted", "not reached")
    }
    assert faults == {}
    assert list(outcomes.values()).count("interrupted") > 0.9 * len(outcomes) > 0
