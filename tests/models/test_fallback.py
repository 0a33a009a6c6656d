import pytest

from retinue import (
    ModelFailure,
    RefusalFailure,
    RequestRetried,
    RetinueError,
    TextDelta,
    generate,
    stream,
)
from retinue.models import Fallback
from retinue.testing import ScriptedModel, call
from tests.agents.kit import counts, echo, requests
from tests.models.chatting import USAGE, delta, model_at, says
from tests.support.server import serve, sse

DOWN = ModelFailure("down", "server_error", 500)


async def test_it_moves_on_after_a_failure_and_counts_both_requests():
    model = Fallback(ScriptedModel([DOWN], name="a"), ScriptedModel(["fine"], name="b"))
    async with stream(model, "Hi") as handle:
        retried = [event async for event in handle.events() if isinstance(event, RequestRetried)]
    result = await handle.result()
    assert (result.response, counts(result.usage)) == ("fine", requests(2))
    assert {name: counts(u) for name, u in result.usage.by_model.items()} == {
        "a": requests(1),
        "b": requests(1),
    }
    assert [event.failure for event in retried] == [DOWN]


async def test_each_step_starts_from_the_first_model():
    model = Fallback(ScriptedModel([DOWN, "back"]), ScriptedModel([call("echo")]))
    assert (await generate(model, "Hi", tools=[echo])).response == "back"


async def test_the_last_failure_is_the_turns_with_all_the_usage():
    inner = Fallback(ScriptedModel([DOWN]), ScriptedModel([ModelFailure("last")]))
    result = await generate(Fallback(ScriptedModel([DOWN]), inner), "Hi")
    assert (result.error.message, counts(result.error.usage)) == ("last", requests(3))


async def test_a_refusal_is_not_taken_to_another_model():
    second = ScriptedModel(["fine"])
    result = await generate(Fallback(ScriptedModel([RefusalFailure()]), second), "Hi")
    assert (result.error.kind, second.requests) == ("refusal", [])


async def test_text_that_was_shown_is_not_shown_again():
    async with serve(sse(delta(content="Hello"), USAGE), says("Hello there")) as server:
        async with stream(Fallback(model_at(server), model_at(server)), "Hi") as handle:
            shown = [event.text async for event in handle.events() if isinstance(event, TextDelta)]
        result = await handle.result()
    assert (shown, result.response, result.usage.input_tokens) == (["Hello"], "Hello there", 14)


@pytest.mark.parametrize("models", [(), (None,), (["ollama:a"],), ("olama:a",)])
def test_it_takes_only_models(models):
    with pytest.raises(RetinueError) as raised:
        Fallback(*models)
    assert raised.value.code == "INVALID_OPTIONS"
