"""A front desk hands a customer to billing, whose refund waits for a manager's approval.

Run it as it is for a scripted model, or add `--model anthropic:claude-haiku-4-5` for a real one.
"""

import argparse

import trio

from retinue import (
    Agent,
    ApprovalRequest,
    ApprovalRequested,
    Deny,
    HandedOff,
    Hooks,
    Supervisor,
    ToolContext,
    handoff,
    tool,
)
from retinue.models import Model
from retinue.testing import ScriptedModel, call

PAYMENTS = {"c-1": {7: 40}, "c-2": {8: 900}}  # dollars, by customer and order


@tool(approval=True)
async def refund(order: int, dollars: int, ctx: ToolContext) -> str:
    """Refund all or part of one of this customer's orders."""
    paid = ctx.deps[ctx.context["customer"]]  # the model cannot choose whose orders these are
    if not 0 < dollars <= paid.get(order, 0):
        raise ValueError(f"Order {order} has ${paid.get(order, 0)} left to refund.")
    paid[order] -= dollars
    print(f"The bank pays back ${dollars} on order {order}.")
    return "Refunded."


def manager_decides(request: ApprovalRequest) -> bool | Deny:
    """Stands in for a person, who could take hours."""
    print(f"The manager reviews {request.tool} {request.arguments} for {request.context}.")
    return float(request.arguments["dollars"]) <= 100 or Deny("Over $100 needs a written claim.")


async def main(model: Model | str) -> None:
    billing = Agent(model, name="billing", system="You refund damaged orders.", tools=[refund])
    desk = Agent(
        model,
        name="desk",
        system="You greet customers. Transfer anything about money to billing at once.",
        tools=[handoff(billing, description="Refunds and invoices.")],
        deps=PAYMENTS,
        hooks=Hooks(approve="defer"),  # still applies after the handoff
    )
    async with Supervisor() as s:
        s.spawn(desk)
        for text in ("Order 7 came broken. Please refund my $40.", "When will I have it?"):
            print(f"Customer: {text}")
            handle = desk.send(text, context={"customer": "c-1"})
            async for event in handle.events():
                if isinstance(event, HandedOff):
                    print(f"The desk hands over to {event.to}.")
                elif isinstance(event, ApprovalRequested):
                    await s.decide(event.request.id, manager_decides(event.request))
            result = await handle.result()
            print(f"Support: {result.response}" if result.ok else f"Failed: {result.error.message}")


SCRIPT = [
    call("transfer_to_billing"),
    call(refund, order=7, dollars=40),
    "I have refunded your $40.",
    "Within three working days.",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ScriptedModel(SCRIPT))
    trio.run(main, parser.parse_args().model)
