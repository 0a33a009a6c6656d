"""The demo's team: a shop's lead, who delegates to clerks, who have the tools."""

from typing import Literal

import trio

from retinue import Agent, Limits, ModelOptions, ToolFatalError, subagent
from retinue.models import Model

City = Literal["Oslo", "Lima", "Pune"]

_LAMPS = {"Oslo": 12, "Lima": 30, "Pune": 7}
_SECONDS_TO_COUNT = {"Oslo": 0.3, "Lima": 0.6, "Pune": 0.15}

# So that a real model that rambles or loops cannot run up a bill.
_OPTIONS = ModelOptions(max_output_tokens=1024)
_LIMITS = Limits(max_steps=5, timeout=180)


async def count_lamps(city: City) -> int:
    """Count the lamps in one city's warehouse."""
    await trio.sleep(_SECONDS_TO_COUNT[city])
    return _LAMPS[city]


async def pay_invoice(number: int) -> str:
    """Pay an invoice with the shop's card."""
    raise ToolFatalError(f"The bank has frozen the card, so invoice {number} is unpaid.")


def make_lead(model: Model | str) -> Agent:
    clerk = Agent(
        model,
        name="clerk",
        system="Do the task with your tools, and report in one short sentence.",
        tools=[count_lamps, pay_invoice],
        options=_OPTIONS,
        limits=_LIMITS,
    )
    return Agent(
        model,
        name="lead",
        system="You run a lamp shop. Give each job to a clerk, all at once. Answer briefly.",
        tools=[subagent(clerk, description="Count one city's lamps, or pay one invoice.")],
        options=_OPTIONS,
        limits=_LIMITS,
    )
