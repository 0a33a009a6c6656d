"""What `mypy --strict` and pyright make of a user's program."""

import subprocess
import sys

from tests.support.needs import path_from

# Under --strict an ignore that hides nothing is an error, so each one marks a use that must fail.
PROGRAM = """
from typing import assert_type

import msgspec

from retinue import Address, Agent, Message, Supervisor, generate, peer, stream


class City(msgspec.Struct):
    name: str


async def main(agent: Agent) -> None:
    result = await agent.ask("?", output=City)
    result.response  # type: ignore[union-attr]
    if result.ok:
        assert_type(result.response, City)
        result.response.mayor  # type: ignore[attr-defined]
    else:
        assert_type(result.error.message, str)
        result.response  # type: ignore[attr-defined]

    if (sent := await agent.send("?", output=City).result()).ok:
        assert_type(sent.response, City)
    if (generated := await generate("chat:m", "?", output=City)).ok:
        assert_type(generated.response, City)
    async with stream("chat:m", "?", output=City) as handle:
        if (streamed := await handle.result()).ok:
            assert_type(streamed.response, City)

    assert_type((await agent.ask("?", output=City)).unwrap(), City)
    assert_type((await agent.ask("?", output=list[City])).unwrap(), list[City])
    assert_type((await agent.ask("?")).unwrap(), str)
    agent.send("?", contxt={})  # type: ignore[call-overload]


async def hosted(s: Supervisor) -> None:
    async def make(id: str) -> Agent:
        return Agent("chat:m")

    s.host("a", make)
    s.host("b", lambda id: Agent("chat:m", tools=[peer(s.address("a", id), description="?")]))
    s.host("c", Agent("chat:m"))  # type: ignore[arg-type]
    address: Address = s.address("a", "1")
    handle = address.send("?", output=City, key="k", context={"who": 7})
    assert_type((await handle.result()).unwrap(), City)
    assert_type((await (await s.handle(handle.id, output=City)).result()).unwrap(), City)
    assert_type((await address.ask("?", output=list[City])).unwrap(), list[City])
    assert_type((await address.ask("?", key="k")).unwrap(), str)
    assert_type(await address.history(), tuple[Message, ...])
    address.send("?", key=7)  # type: ignore[call-overload]
"""

DEPS = """
from typing import Any, assert_type

from retinue import Agent, Deny, Hooks, ToolCall, ToolContext, TurnContext, tool


class Pool:
    size = 3


@tool(idempotent=True)
async def typed(ctx: ToolContext[Pool]) -> int:
    assert_type(ctx.deps, Pool)
    ctx.deps.sise  # type: ignore[attr-defined]
    return ctx.deps.size


def bare(ctx: ToolContext) -> None:
    assert_type(ctx.deps, Any)


def system(ctx: TurnContext[Pool]) -> str:
    return str(assert_type(ctx.deps, Pool).size)


def before_tool(ctx: TurnContext[Pool], call: ToolCall) -> Deny | None:
    return None if ctx.deps.size else Deny()


Agent("chat:m", system=system, tools=[typed, bare], hooks=Hooks(before_tool=before_tool))
"""

NARROWING = """
from typing import assert_type

from retinue import Agent, Err, Ok


async def main(agent: Agent) -> None:
    result = await agent.ask("?", output=int)
    if not result.ok:
        assert_type(result.error.message, str)
        return
    assert_type(result.response, int)
    assert_type(result.stopped is None, bool)

    result = await agent.ask("?", output=int)
    if isinstance(result, Err):
        return
    assert_type(result, Ok[int])
"""


def programs_in(folder):
    programs = {"program.py": PROGRAM, "deps.py": DEPS, "narrowing.py": NARROWING}
    for name, text in programs.items():
        (folder / name).write_text(text)
    return list(programs)


def test_the_output_type_is_inferred_and_a_wrong_use_is_an_error(tmp_path):
    command = [sys.executable, "-m", "mypy", "--strict", *programs_in(tmp_path)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_pyright_infers_the_same_types(tmp_path):
    pyright = path_from("RETINUE_PYRIGHT", "pyright")
    command = [pyright, "--pythonpath", sys.executable, *programs_in(tmp_path)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout.split(",")[0]) == (0, "0 errors"), run.stdout + run.stderr
