import pytest
import trio

from retinue import AgentAbortError, TextDelta, ToolFatalError, generate, stream
from retinue.testing import ScriptedModel, call
from tests.agents.kit import City, Stalling, raising


async def test_generate_takes_the_options_of_an_agent_and_of_a_send():
    model = ScriptedModel([City("Oslo", 7)])
    result = await generate(
        model, "go", output=City, context={"id": "x"}, system=lambda ctx: ctx.context["id"]
    )
    assert (result.unwrap(), model.requests[0].system) == (City("Oslo", 7), "x")


async def test_generate_raises_a_fatal_error_or_a_crash_as_itself(autojump_clock):
    with pytest.raises(ToolFatalError):
        await generate(ScriptedModel([call("fail")]), "go", tools=[raising(ToolFatalError())])
    with pytest.raises(ZeroDivisionError):
        await generate(ScriptedModel(lambda _: 1 / 0), "go")


async def test_leaving_a_stream_waits_for_its_turn():
    async with stream(ScriptedModel([["a", "b"]]), "go") as handle:
        pass
    assert [e.text async for e in handle.events() if isinstance(e, TextDelta)] == ["a", "b"]
    assert (await handle.result()).response == "ab"


async def test_cancelling_the_block_aborts_the_turn(autojump_clock):
    with trio.move_on_after(1):
        async with stream(Stalling("half"), "go") as handle:
            await handle.result()
    with pytest.raises(AgentAbortError) as caught:
        await handle.result()
    assert caught.value.partial.text == "half"
