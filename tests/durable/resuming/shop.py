"""One turn with all that can be resumed.

The lead charges in parallel, delegates two levels down, runs a batch, and hands over to billing,
whose refund is approved, whose gift is denied, and whose long message causes a compaction.
"""

import anyio

from retinue import (
    Agent,
    Hooks,
    PromptCompactor,
    ToolContext,
    handoff,
    parallelize,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import batch, delegate, scripted

EFFECTS = {"book", "lamp", "box", "tape", "stamp", "cup", "pen", "ink", "refund"}


def team(log, is_lax=False):
    """Each tool adds a line to the file `log`: what it did, and its call's id.

    The lax team is a later deploy, in which no call needs approval and each may run again.
    """

    async def act(what, ctx):
        with log.open("a") as file:
            print(what, ctx.call_id, file=file)
        await anyio.sleep(0.002)
        return what

    @tool(idempotent=is_lax)
    async def charge(ctx: ToolContext, item: str) -> str:
        return await act(item, ctx)

    @tool(idempotent=True)
    async def look_up(ctx: ToolContext) -> str:
        return await act("look_up", ctx)

    @tool(approval=lambda: not is_lax, idempotent=is_lax)
    async def refund(ctx: ToolContext) -> str:
        return await act("refund", ctx)

    @tool(approval=lambda: not is_lax, idempotent=is_lax)
    async def gift(ctx: ToolContext) -> str:
        return await act("gift", ctx)

    def bill(request):
        if request.messages[-1].results:
            return ["I am very sorry. " * 1000, call(refund), call(gift)]
        return "Billing is done."

    courier = scripted(call(charge, item="stamp"), "Sent.", name="courier", tools=[charge])
    packer = scripted(
        [call(charge, item="box"), call(charge, item="tape")],
        call("courier", task="Send it."),
        "Packed.",
        name="packer",
        tools=[charge, delegate(courier)],
    )
    billing = Agent(ScriptedModel(bill), name="billing", tools=[refund, gift])
    charges = [call(charge, item="book"), call(charge, item="lamp")]
    return scripted(
        [*charges, call(look_up), call("packer", task="Pack it.")],
        batch("charge", "cup", "pen", "ink"),
        call("transfer_to_billing"),
        tools=[
            charge,
            look_up,
            delegate(packer),
            parallelize(charge, max_concurrency=2),
            handoff(billing, description="Refunds."),
        ],
        hooks=Hooks(approve="defer"),
        compactor=PromptCompactor(ScriptedModel(lambda _: "All is paid."), threshold_tokens=2000),
    )


async def decide_all(s):
    while True:
        for request in await s.approvals():
            await s.decide(request.id, request.tool != "gift")
        await anyio.sleep(0.01)


async def serve(s, log, is_lax=False):
    """Run or resume the turn, and return its handle once it has settled."""
    handle = s.address("shop", "ana").send("Order it all.", key="order")
    await handle.accepted()
    s.host("shop", lambda id: team(log, is_lax))
    async with anyio.create_task_group() as nursery:
        nursery.start_soon(decide_all, s)
        await handle.result()
        nursery.cancel_scope.cancel()
    return handle
