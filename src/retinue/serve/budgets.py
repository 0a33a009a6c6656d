"""The route that reads a named budget. Its docstrings are published in the OpenAPI document."""

import msgspec

from retinue.agents.budgets import Period
from retinue.durable.budgets import read_spending
from retinue.messages.usage import Usage
from retinue.serve.operations import Access, Operation, Parameter, Request

_PERIOD = Parameter("period", "query", Period, "By default, the one that the name was last given.")


class Spent(msgspec.Struct, frozen=True):
    """What is spent in this `period`. With none, the budget never starts afresh, or is unused."""

    name: str
    period: Period | None
    usage: Usage
    tool_calls: int


async def read_budget(request: Request) -> Spent:
    """Read what all processes have spent under a budget's name."""
    name, period = request.segment("name"), request.parameter(_PERIOD)
    return Spent(name, *await read_spending(request.hosting.link, name, period))


OPERATIONS = [
    Operation(
        "GET", "/budgets/{name}", read_budget, response=Spent, parameters=(_PERIOD,),
        access=Access.OPERATOR,
    )
]  # fmt: skip
