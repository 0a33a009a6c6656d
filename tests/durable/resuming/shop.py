"""One turn with all that can be resumed, and a process that dies in it.

The lead charges in parallel, delegates two levels down, runs a batch, and hands over to billing,
whose refund is approved, whose gift is denied, and whose long message causes a compaction.
"""

import json
import os
import re
import signal

import anyio

from retinue import (
    Agent,
    Hooks,
    PromptCompactor,
    Supervisor,
    ToolContext,
    handoff,
    parallelize,
    tool,
)
from retinue.stores.ops import Write
from retinue.stores.store import Link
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


def contents(write):
    """What a write stores, in words that are the same in every run."""
    for data in filter(None, [write.entry, write.note]):
        yield from json.loads(re.sub(rb'"at":[\d.]+', b'"at":0', data))
    for event in write.events:
        yield json.loads(event) | {"at": 0, "turn_id": None}  # a compactor's id is random


def serve_until_killed(url, log, tried, host_loop):
    """Die just before or after the first write that stores something at which no run has died.

    Counting writes would skip some, since what shares a write depends on timing. The file `tried`
    has a line for each death.
    """
    execute, deaths = Link._execute, tried.read_text().splitlines()
    known = {each for line in deaths for each in json.loads(line)}

    def perhaps_die(when, calls):
        writes = [each.op for each in calls if isinstance(each.op, Write)]
        if new := {f"{when} {each}" for write in writes for each in contents(write)} - known:
            tried.write_text("\n".join([*deaths, json.dumps(list(new))]))
            os.kill(os.getpid(), signal.SIGKILL)

    async def execute_or_die(link, number, calls):
        perhaps_die("before", calls)
        answers = await execute(link, number, calls)
        perhaps_die("after", calls)
        return answers

    async def main():
        with anyio.fail_after(60):
            async with Supervisor(store=url) as s:
                await serve(s, log)

    Link._execute = execute_or_die
    anyio.run(main, backend=host_loop)
