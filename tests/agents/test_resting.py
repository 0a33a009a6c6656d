"""An agent has a task only while it has mail, and is an actor in every other way."""

from contextlib import asynccontextmanager

import trio
from trio.testing import wait_all_tasks_blocked

from retinue import ActorStarted, Agent, Supervisor
from retinue.testing import ScriptedModel


def tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return 1 + sum(map(tasks, children))


async def test_an_idle_agent_has_no_task(s):
    before = tasks()
    agent = s.spawn(Agent(ScriptedModel(["one", "two", "three"])))
    assert (tasks(), s.tree().children[0].state) == (before, "idle")
    handles = [agent.send("a"), agent.send("b")]
    assert tasks() == before + 1
    assert [(await handle.result()).response for handle in handles] == ["one", "two"]
    assert (tasks(), s.tree().children[0].state) == (before, "idle")
    assert (await agent.ask("c")).response == "three"


async def test_it_starts_once_however_many_turns_it_takes():
    events = []
    async with Supervisor(on_event=events.append) as s:
        agent = s.spawn(Agent(ScriptedModel(lambda _: "hello")))
        for _ in range(3):
            await wait_all_tasks_blocked()
            await agent.ask("hi")
    assert [type(event) for event in events].count(ActorStarted) == 1


async def test_an_agent_with_a_lifespan_stays_inside_it_between_turns():
    log = []

    class Connected(Agent):
        @asynccontextmanager
        async def lifespan(self):
            log.append("enter")
            yield
            log.append("leave")

    async with Supervisor() as s:
        agent = s.spawn(Connected(ScriptedModel(lambda _: "hello")))
        for _ in range(2):
            await agent.ask("hi")
            await wait_all_tasks_blocked()
        assert log == ["enter"]
    assert log == ["enter", "leave"]
