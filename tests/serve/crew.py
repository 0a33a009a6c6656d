"""An agent that does what its input says, for servers here and in other processes."""

import os

import trio

from retinue import Agent, Later, ToolContext, ToolFatalError, tool
from retinue.testing import ScriptedModel, call


@tool(approval=True)
async def pay() -> str:
    """Pay."""
    return "paid"


async def sign() -> Later:
    """Wait for an operator's word."""
    return Later({"envelope": "e-17"}, output={"type": "object", "required": ["signed"]})


async def explode() -> str:
    """Fail."""
    raise ToolFatalError("It broke.", id=7) from KeyError("fuse")


async def hold(ctx: ToolContext) -> str:
    """Wait for ever, or until the file that the context names exists."""
    while not await trio.Path(ctx.context.get("until", "no such file")).exists():
        await trio.sleep(0.02)
    return "held"


async def flood(ctx: ToolContext) -> str:
    """Emit more than a socket's buffers hold."""
    for _ in range(100):
        ctx.emit("x" * 100_000)
    return "flooded"


async def snoop() -> str:
    """Look for the server's token."""
    return os.environ.get("RETINUE_TOKEN", "nothing")


TOOLS = {"snoop": snoop, "pay": pay, "explode": explode, "hold": hold, "flood": flood}
TOOLS["sign"] = sign


def script(request):
    last = request.messages[-1]
    if last.results:
        return f"Got: {last.results[0].content}"
    return call(last.text) if last.text in TOOLS else last.text


def echo(id="", **options):
    return Agent(ScriptedModel(script, record=False), tools=TOOLS.values(), **options)
