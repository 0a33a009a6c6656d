"""An agent that has ended leaves memory, whatever cycles its turns were part of."""

import gc
import logging
import weakref
from contextlib import suppress

import pytest
import trio

from retinue import Agent, RetinueError, Supervisor, ToolContext
from retinue.models import Model
from retinue.testing import ScriptedModel, call


class Crashing(Model):
    async def respond(self, request, stream):
        raise ValueError


class Shop:
    """Gives the tool, and keeps the handle."""

    async def refund(self) -> str:
        return "done"

    def agent(self, id=None):
        return Agent(Crashing(), tools=[self.refund])


def spawned(s, shop):
    return s.spawn(shop.agent())


def hosted(s, shop):
    s.host("shop", shop.agent)
    return s.address("shop", "1")


@pytest.mark.parametrize("reach", [spawned, hosted])
async def test_an_agent_that_crashed_is_freed(reach, caplog):
    """A crash's traceback holds the turn's frames."""
    caplog.set_level(logging.CRITICAL, "retinue")  # or pytest would keep the traceback
    shop = Shop()
    async with Supervisor() as s:
        shop.handle = reach(s, shop).send("hi")
        with suppress(ValueError, RetinueError):
            await shop.handle.result()
    assert shop.handle.state == "failed"
    left = weakref.ref(shop)
    del shop, s
    await trio.lowlevel.checkpoint()  # the scheduler still holds the tasks of its last step
    gc.collect()
    assert left() is None


async def test_what_is_left_of_a_hosted_turn_does_not_keep_its_agent():
    made, contexts = [], []

    async def keep(ctx: ToolContext) -> str:
        contexts.append(ctx)
        return "kept"

    def make(id):
        agent = Agent(ScriptedModel([call(keep), "done"]), tools=[keep])
        made.append(weakref.ref(agent))
        return agent

    async with Supervisor() as s:
        s.host("shop", make)
        await s.address("shop", "1").ask("hi")
        await s.address("shop", "1").delete()
        gc.collect()
        assert (len(contexts), made[0]()) == (1, None)
