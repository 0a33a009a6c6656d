import pytest

from retinue import RetinueError, generate
from retinue.models import ChatCompletions
from tests.models.chatting import ask, model_at, says
from tests.support.server import Response, json_response, serve, sse

KEY = "sk-test-0123456789"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"api_key": None}, "OPENAI_API_KEY"),
        ({"api_key": f"{KEY}\r\nx: y"}, "api_key"),
        ({"api_key": f"“{KEY}”"}, "api_key"),
        ({"api_key": KEY.encode()}, "api_key"),
        ({"base_url": "localhost:8080"}, "base_url"),
        ({"base_url": "http://localhost:port"}, "base_url"),
        ({"base_url": f"http://me:{KEY}@localhost"}, "base_url"),
        ({"headers": {"x-key": f"{KEY}\n."}}, "x-key"),
        ({"headers": {f"Bearer {KEY}": ""}}, "headers"),
        ({"headers": {"Content-Length": "1"}}, "Content-Length"),
        ({"retries": -1}, "retries"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"timeout": 0}, "timeout"),
        ({"proxy": f"me:{KEY}@localhost"}, "proxy"),
        ({"ca_bundle": __file__}, "ca_bundle"),
    ],
)
def test_a_bad_option_is_named_at_once_without_the_key(options, named):
    with pytest.raises(RetinueError, match=named) as caught:
        ChatCompletions("small", **{"api_key": KEY, **options})
    assert caught.value.code == "INVALID_OPTIONS"
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
        ("https://ollama.com/v1", "OLLAMA_API_KEY"),
    ],
)
def test_another_vendor_does_not_borrow_the_openai_key(monkeypatch, url, variable):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(RetinueError, match=variable):
        ChatCompletions("small", base_url=url)


@pytest.mark.parametrize(
    "echo",
    [
        json_response(401, {"error": {"message": f"Bad key {KEY}", "param": [KEY]}}),
        Response(f"Bad key {KEY}".encode(), 403, "text/plain"),
        sse({"error": {"message": f"Bad key {KEY}", "code": KEY}}),
    ],
)
@pytest.mark.parametrize("option", [{"api_key": KEY}, {"headers": {"X-Api-Key": KEY}}])
async def test_a_key_that_the_server_echoes_is_blanked(echo, option):
    async with serve(echo) as server:
        model = model_at(server, **option)
        result = await generate(model, "Hi")
    assert "Bad key [redacted]" in result.error.message
    assert KEY not in repr((result, model, vars(model)))


async def test_a_gateway_gets_its_headers_and_query():
    async with serve(says("Hello")) as server:
        url, headers = f"{server.url}/openai/v1?api-version=preview", {"Authorization": "Basic abc"}
        await generate(ChatCompletions("small", api_key=KEY, base_url=url, headers=headers), "Hi")
    assert server.requests[0].path == "/openai/v1/chat/completions?api-version=preview"
    assert server.requests[0].headers["authorization"] == "Basic abc"


async def test_requests_go_through_the_proxy():
    async with serve(says("From the proxy")) as proxy:
        result, direct = await ask(says("Direct"), model={"proxy": proxy.url})
    assert (result.response, direct) == ("From the proxy", [])
