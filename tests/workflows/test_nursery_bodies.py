"""An action in the body of a nursery counts as work, though all the nursery's tasks only wait."""

import anyio
import pytest

from retinue import Agent, Supervisor, Workflow
from retinue.testing import ScriptedModel, call
from tests.durable.kit import parked
from tests.support.hosts import on_both_hosts
from tests.workflows.kit import started, states


async def slow() -> None:
    await anyio.sleep(0.3)


def unless_cancelled(action):
    async def function(flow):
        async with anyio.create_task_group() as group:
            group.start_soon(flow.wait, "cancel")
            await action(flow)
            group.cancel_scope.cancel()

    return Workflow(function)


ACTIONS = {
    "run": lambda flow: flow.run("work", slow),
    "ask": lambda flow: flow.ask(
        "work", Agent(ScriptedModel([call(slow), "Ok."]), tools=[slow]), "?"
    ),
    "sleep": lambda flow: flow.sleep("work", 0.3),
}


@pytest.mark.parametrize("kind", ACTIONS)
async def test_a_supervisor_waits_for_it(kind, autojump_clock):
    async with Supervisor() as s:
        handle = s.spawn(unless_cancelled(ACTIONS[kind])).send(None)
    assert handle.state == "done"


@on_both_hosts
async def test_a_call_is_not_parked_but_a_second_wait_is(tmp_path, quick_parking):
    async def action(flow):
        await flow.run("work", slow)
        await flow.wait("go")

    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db") as s:
        s.host("a", lambda id: unless_cancelled(action))
        handle = s.address("a", "1").send(None)
        with anyio.fail_after(20):
            await started(handle, "go")
            await parked(s)
        assert await states(handle) == {"cancel": "waiting", "work": "done", "go": "waiting"}
