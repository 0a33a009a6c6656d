"""What the scripted model says. It stands in for the model alone: all else in the demo is real."""

import re
from typing import get_args

import trio

from retinue import ToolResult
from retinue.cli.demo.team import City, count_lamps, pay_invoice
from retinue.models import ModelRequest
from retinue.testing import call

_SECONDS_TO_THINK = 0.2  # slow enough to watch


async def reply(request: ModelRequest) -> object:
    await trio.sleep(_SECONDS_TO_THINK)
    last = request.messages[-1]
    results = [part.content for part in last.parts if isinstance(part, ToolResult)]
    is_lead = any(tool.name == "clerk" for tool in request.tools)
    if not results:
        return _delegate(last.text) if is_lead else _use_tool(last.text)
    if is_lead:
        return f"We have {sum(map(_number_in, results))} lamps in all."
    return f"{_cities_in(request.messages[0].text)[0]} has {results[0]} lamps."


def _delegate(prompt: str) -> object:
    if "invoice" in prompt:
        return call("clerk", task=prompt)
    counts = [call("clerk", task=f"Count the lamps in {city}.") for city in _cities_in(prompt)]
    return counts or "Yes, and ready for more."


def _use_tool(task: str) -> object:
    if "invoice" in task:
        return call(pay_invoice, number=_number_in(task))
    return call(count_lamps, city=_cities_in(task)[0])


def _cities_in(text: str) -> list[str]:
    return [city for city in get_args(City) if city in text]


def _number_in(text: str) -> int:
    return int(re.findall(r"\d+", text)[0])
