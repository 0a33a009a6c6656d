"""Agents for the chat protocols' tests."""

import trio

from retinue import Agent, Hooks, parallelize, peer, subagent, tool
from retinue.models import Model
from retinue.serve.chat import GATHER_TIME
from retinue.testing import ScriptedModel, call

DEFER = Hooks(approve="defer")


def host(s, script, kind="lead", **options):
    model = script if isinstance(script, Model) else ScriptedModel(script)
    s.host(kind, lambda id: Agent(model, **options))
    return model


def host_two_levels_above(s, clerk, how):
    """A lead that reaches the clerk through an office, which is a subagent, a batch or a peer."""
    options = {"tools": [subagent(clerk, description="Pays.")], "hooks": DEFER}
    model = ScriptedModel([call("clerk", task="Pay."), "It is paid."])
    if how == "peer":
        host(s, model, "office", **options)
        office = peer(s.address("office", "t"), description="Works.")
    else:
        office = subagent(Agent(model, name="office", **options), description="Works.")
    first = call("office_batch", items=["Do."]) if how == "batch" else call("office", task="Do.")
    host(s, [first, "Done."], tools=[parallelize(office) if how == "batch" else office])


def refunding(paid, approver="user"):
    @tool(approval=True, approver=approver)
    async def refund(order: int) -> str:
        paid.append(order)
        return f"Refunded {order}."

    return refund


async def decided_meanwhile(s, run, decision):
    """What a run saw, if an operator decides once the front end has had time to ask its user."""

    async def operate():
        while not (waiting := await s.approvals()):
            await trio.sleep(0.01)
        await trio.sleep(3 * GATHER_TIME)
        assert await s.decide(waiting[0].id, decision)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(operate)
        return await run()


class Streaming(Model):
    """Answers by `speak(request, stream)`."""

    name = "streaming"

    def __init__(self, speak):
        self.speak = speak

    async def respond(self, request, stream):
        return await self.speak(request, stream)
