from typing import Annotated

import pytest
import trio

from retinue import (
    AbortError,
    Actor,
    Agent,
    NotRunningError,
    Supervisor,
    ToolContext,
    ToolProgress,
    TurnContext,
    Usage,
    generate,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.tools.kit import result_of


class Sleeper(Actor):
    async def receive(self, message):
        await trio.sleep_forever()


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_context_reads_emits_counts_and_spawns(in_thread):
    seen = []

    def work(ctx: ToolContext):
        ctx.emit({"done": 1})
        ctx.report_usage(Usage(input_tokens=100))
        seen.extend([ctx, ctx.spawn(Sleeper())])
        return [ctx.path, ctx.deps, ctx.context["id"], ctx.usage.input_tokens]

    async def work_here(ctx: ToolContext):
        return work(ctx)

    given = tool(work if in_thread else work_here, name="work")
    model = ScriptedModel([call("work"), "done"])
    async with Supervisor() as s:
        agent = s.spawn(Agent(model, name="a", tools=[given], deps="pool"))
        handle = agent.send("go", context={"id": 7})
        progress = [event async for event in handle.events() if isinstance(event, ToolProgress)]
        ctx, child = seen
        assert agent.messages[2].parts[0].content == '[["a"],"pool",7,110]'
        assert progress == [ToolProgress(("a",), None, agent.messages[1].calls[0].id, {"done": 1})]
        assert handle.usage.input_tokens == 120
        with pytest.raises(NotRunningError):
            child.send("late")
        with pytest.raises(NotRunningError, match="has ended"):
            ctx.spawn(Sleeper())


async def test_a_spawned_childs_work_ends_with_the_call():
    handles = []

    async def start(ctx: ToolContext):
        handles.append(ctx.spawn(Sleeper()).send("sleep"))

    await result_of(start)
    with pytest.raises(AbortError, match="tool call that spawned it ended"):
        await handles[0].result()


@pytest.mark.parametrize("usage", [5, Usage(input_tokens=None), Usage(requests=-1), Usage(usd="1")])
async def test_impossible_usage_is_refused(usage):
    async def spend(ctx: ToolContext):
        ctx.report_usage(usage)

    assert "must be" in (await result_of(spend)).content


class Pool:
    size = 3


def plain(ctx: ToolContext[Pool]) -> int:
    return ctx.deps.size


def optional(ctx: ToolContext[Pool] | None = None) -> int:
    return ctx.deps.size


def quoted(ctx: "TurnContext[Pool]") -> int:
    return ctx.deps.size


def annotated(ctx: Annotated[ToolContext[Pool], "the call"]) -> int:
    return ctx.deps.size


@pytest.mark.parametrize("function", [plain, optional, quoted, annotated])
async def test_a_context_with_typed_deps_is_given_and_hidden_like_a_bare_one(function):
    assert tool(function).parameters["properties"] == {}
    model = ScriptedModel([call(function), "done"])
    result = await generate(model, "go", tools=[function], deps=Pool())
    assert result.turn.messages[2].results[0].content == "3"


async def test_the_type_of_deps_may_be_imported_only_for_type_checkers():
    def look(ctx: "ToolContext[Database]", order: int) -> int:  # noqa: F821
        return ctx.deps.size + order

    assert list(tool(look).parameters["properties"]) == ["order"]
    model = ScriptedModel([call(look, order=4), "done"])
    result = await generate(model, "go", tools=[look], deps=Pool())
    assert result.turn.messages[2].results[0].content == "7"
