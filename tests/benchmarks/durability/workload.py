"""The turn that every durability benchmark runs: a request, a tool call, and a second request."""

import trio

from retinue import Agent
from retinue.testing import ScriptedModel, call

KIND = "support"
STEPS = 2
MESSAGES = 4


async def look_up(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} has shipped."


def host(s, *, latency=0.0, **options):
    async def reply(request):
        if latency:
            await trio.sleep(latency)
        last = request.messages[-1]
        return last.results[0].content if last.results else call(look_up, order=int(last.text))

    model = ScriptedModel(reply, record=False)
    s.host(KIND, lambda id: Agent(model, tools=[look_up]), **options)


async def check(handle, order):
    assert (await handle.result()).unwrap() == f"Order {order} has shipped."


async def converse(address, turns):
    for order in range(turns):
        await check(address.send(str(order)), order)
