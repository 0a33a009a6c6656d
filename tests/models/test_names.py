import re
import subprocess
import sys

import pytest

from retinue import Agent, RetinueError, generate
from tests.models.chatting import says
from tests.models.protocols import PROTOCOLS
from tests.support.server import serve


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
    slow = "httpx2|genai_prices|retinue.*(decoder|transcript)"
    assert [name for name in loaded if re.match(slow, name)] == []
