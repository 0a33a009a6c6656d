"""What the tests of limits share."""

import json
import os

import pytest
import trio
import trio.testing

from retinue import Agent, Supervisor
from retinue.testing import ScriptedModel
from tests.agents.kit import results

KIB, MIB = 2**10, 2**20

RUNS_SLOW = bool(os.environ.get("RETINUE_SLOW_LIMITS"))

slow = pytest.mark.skipif(not RUNS_SLOW, reason="is too slow for CI: set RETINUE_SLOW_LIMITS=1")


def nested(levels):
    """So many lists, each inside the next."""
    return json.loads("[" * levels + "]" * levels)


def measurer(id=None):
    """An agent that answers with the length of what it was told."""
    return Agent(ScriptedModel(lambda request: str(len(request.messages[-1].text)), record=False))


async def answers(calls, *tools, **options):
    """The results of one step's calls, after which the turn must go on to its end."""
    async with Supervisor() as s:
        agent = s.spawn(Agent(ScriptedModel([calls, "done"]), tools=tools, **options))
        result = await agent.ask("Go")
    assert result.response == "done"
    return results(result.turn.messages)


async def let_pass(clock, seconds, cushion=0.0):
    """Move the clock on, and stop at each deadline. One long jump would be a pause of the loop."""
    end = trio.current_time() + seconds
    while (left := end - trio.current_time()) > 0:
        await trio.testing.wait_all_tasks_blocked(cushion)
        wait = trio.lowlevel.current_statistics().seconds_to_next_deadline
        clock.jump(max(1e-6, min(left, wait)))


async def until(condition):
    """Wait for another thread or process. The clock may be stopped, so this does not read it."""
    for _ in range(6000):
        if condition():
            return
        await trio.testing.wait_all_tasks_blocked(0.01)
    raise AssertionError("It never happened.")
