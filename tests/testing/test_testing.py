import itertools

import msgspec
import pytest
import trio

from retinue import (
    Agent,
    Message,
    ModelFailure,
    NotRunningError,
    RefusalFailure,
    RetinueError,
    ToolContext,
    Usage,
    generate,
    subagent,
)
from retinue.testing import ScriptedModel, call, override, tool_context


class City(msgspec.Struct):
    name: str


async def echo(tool: str):
    return tool


async def test_a_script_is_used_in_order_counted_and_recorded():
    model = ScriptedModel(
        [["Looking.", call(echo, tool="a"), call("echo", tool="b")], City("Oslo")]
    )
    result = await generate(model, "go", system="Be brief.", tools=[echo], output=City)
    assert result.response == City("Oslo")
    assert (result.usage.requests, result.usage.input_tokens, result.usage.output_tokens) == (
        2,
        20,
        10,
    )
    first, second = model.requests
    assert (len(first.messages), first.system, first.tools[0].name) == (1, "Be brief.", "echo")
    assert second.messages[1].text == "Looking."
    assert [part.content for m in second.messages[2:] for part in m.parts] == ["a", "b"]
    assert (await generate(model, "more")).error.type == "script_exhausted"


async def slowly(request):
    await trio.sleep(3600)
    return request.messages[-1].text


@pytest.mark.parametrize("script", [slowly, lambda request: "go", itertools.repeat("go")])
async def test_a_script_may_be_a_function_or_endless(script, autojump_clock):
    model = ScriptedModel(script, record=False)
    assert (await generate(model, "go")).response == "go"
    assert model.requests == []


@pytest.mark.parametrize("failure", [ModelFailure("down", status=500), RefusalFailure("no")])
async def test_a_failure_is_a_reply_of_its_own(failure):
    result = await generate(ScriptedModel([failure]), "go")
    assert (result.error.kind, result.error.message) == (failure.kind, failure.message)
    assert result.usage.input_tokens == 10
    with pytest.raises(TypeError, match="a reply of its own"):
        await generate(ScriptedModel([["text", failure]]), "go")


async def test_an_invalid_history_fails_as_at_a_provider():
    class Careless(ScriptedModel):
        async def respond(self, request, stream):
            messages = [*request.messages, Message("assistant", (call("t"),))]
            return await super().respond(
                msgspec.structs.replace(request, messages=messages), stream
            )

    result = await generate(Careless(["unused"]), "go")
    assert result.error.status == 400
    assert "has no result" in result.error.message


@pytest.mark.parametrize("by_name", [False, True])
async def test_override_reaches_subagents_and_ends_with_its_block(by_name):
    own = ScriptedModel(["own"])
    tools = [subagent(Agent(own, name="reader"), description="Read.")]
    fake = ScriptedModel([call("reader", task="read"), "child", "parent"])
    with override(model={"lead": fake, "reader": fake} if by_name else fake):
        result = await generate(own, "go", name="lead", tools=tools)
    assert (result.turn.messages[2].parts[0].content, result.response) == ("child", "parent")
    assert (await generate(own, "go", name="lead")).response == "own"


async def test_overrides_nest_and_can_raise_tool_errors():
    async def check():
        raise AssertionError("seen by the test")

    with (
        override(model=ScriptedModel([call(check)])),
        override(raise_tool_errors=True),
        pytest.raises(AssertionError, match="seen by the test"),
    ):
        await generate(ScriptedModel([]), "go", tools=[check])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: ScriptedModel("hello"),
        lambda: call(5),
        lambda: override(model=["hello"]).__enter__(),
    ],
)
def test_misuse_is_refused_at_once(misuse):
    with pytest.raises(RetinueError) as caught:
        misuse()
    assert caught.value.code == "INVALID_OPTIONS"


def test_tool_context_keeps_what_a_tool_tells_it():
    ctx = tool_context(deps="pool", context={"id": 7})
    ctx.emit("half")
    ctx.report_usage(Usage(3))
    assert isinstance(ctx, ToolContext)
    assert (ctx.deps, ctx.context, ctx.progress, ctx.usage) == (
        "pool",
        {"id": 7},
        ["half"],
        Usage(3),
    )
    with pytest.raises(NotRunningError, match="through an agent"):
        ctx.spawn(Agent(ScriptedModel([])))
