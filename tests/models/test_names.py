import re
import subprocess
import sys

import pytest

from retinue import (
    Agent,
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
from tests.models.protocols.chat import USAGE, delta, model_at, says
from tests.models.protocols.every import PROTOCOLS
from tests.support.server import serve, sse


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("olama:qwen3", "Did you mean 'ollama:qwen3'"),
        ("Chat:small", "Did you mean 'chat:small'"),
        ("gpt-5", "'openrouter:'"),
        ("chat: ", "'chat:<model>'"),
    ],
)
def test_a_wrong_name_raises_at_once_with_advice(name, advice):
    with pytest.raises(RetinueError, match=advice) as caught:
        Agent(name)
    assert caught.value.code == "INVALID_OPTIONS"


async def test_chat_follows_the_openai_variables(monkeypatch):
    async with serve(says("Hello")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1/")
        monkeypatch.setenv("OPENAI_API_KEY", " sk-from-a-file\n")
        assert (await generate("chat:org/small:free", "Hi")).response == "Hello"
    [request] = server.requests
    assert (request.path, request.json["model"]) == ("/v1/chat/completions", "org/small:free")
    assert request.headers["authorization"] == "Bearer sk-from-a-file"


@pytest.mark.parametrize(
    ("prefix", "speaks", "url_variable", "header"),
    [
        ("anthropic", "anthropic", "ANTHROPIC_BASE_URL", "x-api-key"),
        ("openai", "openai-responses", "OPENAI_BASE_URL", "authorization"),
        ("gemini", "gemini", "GOOGLE_GEMINI_BASE_URL", "x-goog-api-key"),
    ],
)
async def test_a_vendors_name_follows_its_variables(
    monkeypatch, prefix, speaks, url_variable, header
):
    protocol = PROTOCOLS[speaks]
    async with serve(protocol.says("Hello")) as server:
        monkeypatch.setenv(url_variable, server.url + protocol.BASE_PATH)
        monkeypatch.setenv(f"{prefix.upper()}_API_KEY", "its-own-key")
        assert (await generate(f"{prefix}:small", "Hi")).response == "Hello"
    assert server.requests[0].headers[header].endswith("its-own-key")


@pytest.mark.parametrize("host", ["127.0.0.1:{}", ":{}", "http://127.0.0.1:{}/", "127.0.0.1:{}/v1"])
async def test_ollama_follows_its_host_and_never_gets_the_openai_key(monkeypatch, host):
    async with serve(says("Hello")) as server:
        monkeypatch.setenv("OLLAMA_HOST", host.format(server.port))
        monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-alone")
        assert (await generate("ollama:qwen3:8b", "Hi")).ok
    assert server.requests[0].path == "/v1/chat/completions"
    assert "authorization" not in server.requests[0].headers


def test_importing_models_leaves_what_is_slow_unloaded():
    code = "import sys, retinue.models; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = "httpx2|genai_prices|retinue.*_(request|stream)$|retinue.models.(http|providers)"
    assert [name for name in loaded if re.match(slow, name)] == []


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
