"""The turn that every durability benchmark runs: a request, a tool call, and a second request."""

import trio

from retinue import Agent, tool
from retinue.testing import ScriptedModel, call

KIND = "support"
STEPS = 2
MESSAGES = 4


async def look_up(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} has shipped."


def reply(request):
    last = request.messages[-1]
    return last.results[0].content if last.results else call(look_up, order=int(last.text))


def host(s, *, kind=KIND, latency=0.0, **options):
    async def reply_late(request):
        await trio.sleep(latency)
        return reply(request)

    model, tools = ScriptedModel(reply_late if latency else reply, record=False), [tool(look_up)]
    s.host(kind, lambda id: Agent(model, tools=tools), **options)


async def check(handle, order):
    assert (await handle.result()).unwrap() == f"Order {order} has shipped."


async def converse(address, turns):
    for order in range(turns):
        await check(address.send(str(order)), order)
