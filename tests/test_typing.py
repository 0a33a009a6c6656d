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

# Each line that ends in `# type: ignore` must fail under both checkers.
WORKFLOWS = """
from functools import partial
from typing import Any, Literal, assert_type

import msgspec

from retinue import Action, Agent, Flow, Handle, Result, Supervisor, Workflow, peer, subagent, tool


class Claim(msgspec.Struct):
    order: int


class Pool:
    size = 3

    def count(self, table: str) -> int:
        return 0

    async def fetch(self, order: int) -> Claim:
        return Claim(order)


def total(order: int, note: str = "") -> float:
    return 0.0


async def pay(order: int, dollars: float) -> Claim:
    return Claim(order)


@tool(idempotent=True)
async def look_up(order: int) -> str:
    return ""


@tool
def weigh(order: int) -> float:
    return 0.0


async def page(flow: Flow[Pool], number: int) -> str:
    return ""


async def bare_page(flow: Flow, number: int) -> Claim:
    assert_type(flow.deps, Any)
    return Claim(number)


async def refund(flow: Flow[Pool], claim: Claim) -> float:
    pool = assert_type(flow.deps, Pool)
    flow.deps.sise  # type: ignore

    assert_type(await flow.run("a", total, 1), float)
    assert_type(await flow.run("a", total, 1, "note", timeout=3), float)
    assert_type(await flow.run("a", pay, 1, 2.0, idempotent=True, retries=2), Claim)
    assert_type(await flow.run("a", pool.count, "t"), int)
    assert_type(await flow.run("a", pool.fetch, 1), Claim)
    assert_type(await flow.run("a", lambda: total(1)), float)
    assert_type(await flow.run("a", lambda: pay(1, 2.0)), Claim)
    assert_type(await flow.run("a", partial(total, note=""), 1), float)
    assert_type(await flow.run("a", partial(pay, 1, dollars=2.0)), Claim)
    assert_type(await flow.run("a", look_up, 1), str)
    assert_type(await flow.run("a", weigh, 1), float)
    assert_type(await flow.run("a", Claim, 1), Claim)
    await flow.run("a", total, "1")  # type: ignore
    await flow.run("a", total)  # type: ignore
    await flow.run("a", total, 1, "", 3)  # type: ignore
    await flow.run("a", pay, "1", 2.0)  # type: ignore
    await flow.run("a", pay, 1)  # type: ignore
    await flow.run("a", pay, 1, 2.0, 3)  # type: ignore
    await flow.run("a", pay, 1, dollars=2.0)  # type: ignore
    await flow.run("a", pool.fetch, "1")  # type: ignore
    await flow.run("a", look_up, "1")  # type: ignore
    await flow.run("a", lambda: 1, 2)  # type: ignore
    await flow.run("a", total(1))  # type: ignore

    agent = Agent("chat:m")
    assert_type(await flow.ask("a", agent, claim, output=Claim), Result[Claim])
    assert_type((await flow.ask("a", agent, "?", output=list[Claim])).unwrap(), list[Claim])
    assert_type((await flow.ask("a", agent, "?")).unwrap(), str)
    assert_type(await flow.ask("a", Workflow(bare_page), 1, output=Claim), Result[Claim])
    await flow.ask("a", pool, "?")  # type: ignore
    await flow.ask("a", agent, "?", contxt={})  # type: ignore

    assert_type(await flow.wait("a", bool, timeout=1), bool)
    assert_type(await flow.wait("a", list[Claim]), list[Claim])
    assert_type(await flow.wait("a"), Any)
    assert_type(await flow.wait("a", Claim | None), Claim | None)
    assert_type(await flow.wait("a", Literal["yes", "no"]), Literal["yes", "no"])

    assert_type(await flow.map("a", page, range(3)), list[str])
    assert_type(await flow.map("a", bare_page, [1], concurrency=2), list[Claim])
    assert_type(await flow.map("a", lambda own, n: own.run("a", total, n), [1]), list[float])
    await flow.map("a", page, ["1"])  # type: ignore
    return 0.0


async def nightly(flow: Flow) -> int:
    return 0


async def main(s: Supervisor, outer: Flow) -> None:
    workflow = assert_type(s.spawn(Workflow(refund, deps=Pool())), Workflow[Claim, float])
    handle = assert_type(workflow.send(Claim(1)), Handle[Result[float]])
    assert_type(await handle.actions(), list[Action])
    assert_type(await workflow.ask(Claim(1), context={}), Result[float])
    assert_type(await workflow.ask(Claim(1), output=int), Result[int])
    assert_type(await Workflow(nightly).ask(None), Result[int])
    workflow.send(1)  # type: ignore
    await workflow.ask("1")  # type: ignore
    Workflow(total)  # type: ignore

    s.host("refund", lambda id: Workflow(refund))
    assert_type(await s.address("refund", "1").signal("manager", True), bool)
    assert_type(await outer.ask("a", s.address("a", "1"), 1, output=int, key="k"), Result[int])
    peer(workflow, description="?")
    peer(s.address("refund", "1"), description="?", input=Claim)
    subagent(Workflow(refund), description="?")
    subagent(lambda: Workflow(refund), name="refund", description="?")
"""


def programs_in(folder, workflows=WORKFLOWS):
    programs = {"program.py": PROGRAM, "deps.py": DEPS, "narrowing.py": NARROWING}
    programs["workflows.py"] = workflows
    for name, text in programs.items():
        (folder / name).write_text(text)
    return list(programs)


def test_the_output_type_is_inferred_and_a_wrong_use_is_an_error(tmp_path, mypy_cache):
    command = [sys.executable, "-m", "mypy", "--strict", *programs_in(tmp_path)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_pyright_infers_the_same_types(tmp_path):
    pyright = path_from("RETINUE_PYRIGHT", "pyright")
    rules = "# pyright: strict, reportUnnecessaryTypeIgnoreComment=true"
    programs = programs_in(
        tmp_path, rules + WORKFLOWS.replace("# type: ignore", "# pyright: ignore")
    )
    command = [pyright, "--pythonpath", sys.executable, *programs]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout.split(",")[0]) == (0, "0 errors"), run.stdout + run.stderr
