"""Signed-in users, and agents that have secrets to leak."""

from contextlib import asynccontextmanager

import httpx2

from retinue import Agent, Budget, Hooks, Later, ToolContext, tool
from retinue.serve import Caller
from retinue.testing import ScriptedModel
from tests.serve import crew
from tests.serve.kit import serving

JSON = {"Content-Type": "application/json"}
SECRET = "hunter2"


def by_cookie(request):
    name = request.cookies.get("user")
    return name and Caller(
        name,
        kinds=["desk", "lead"],
        context={"who": name, "plan": SECRET},
        budget=Budget(requests=1) if name == "poor" else None,
        operator=name == "staff",
    )


def as_user(client, name):
    """Another client of the same server, with a cookie and no token."""
    headers = {"Cookie": f"user={name}", **JSON}
    return httpx2.AsyncClient(
        base_url=client.base_url, headers=headers, trust_env=False, timeout=60
    )


@asynccontextmanager
async def site(s, authorize=by_cookie):
    """Yields clients for the token's holder, Ada and Bob."""
    async with (
        serving(s, authorize=authorize) as operator,
        as_user(operator, "ada") as ada,
        as_user(operator, "bob") as bob,
    ):
        yield operator, ada, bob


@tool(approval=True, approver="user")
async def confirm() -> str:
    """Ask the user first."""
    return "confirmed"


async def pick() -> Later:
    """Have the user choose."""
    return Later({"among": ["red", "green"]}, output=str, resolver="user")


async def who(ctx: ToolContext) -> dict:
    """Tell who asks."""
    return {name: value for name, value in ctx.context.items() if name != "plan"}


def desk(id="", *more, **options):
    """It calls the tool that the message names, and then says only that it is done."""
    tools = [*crew.TOOLS.values(), confirm, pick, who, *more]

    def script(request):
        last = request.messages[-1]
        if last.results:
            return "Done." if last.results[0].is_error else f"Got: {last.results[0].content}"
        name, _, task = last.text.partition(" ")
        if name not in {each.name for each in request.tools}:
            return last.text
        return crew.call(name, task=task) if task else crew.call(name)

    options.setdefault("hooks", Hooks(approve="defer"))
    return Agent(ScriptedModel(script, record=False), tools=tools, **options)
