import pytest

from retinue import RetinueError, generate
from retinue.models import ChatCompletions
from tests.models.chatting import says
from tests.support.server import serve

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
        ({"price": (3, 15)}, "price"),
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


async def test_a_gateway_gets_its_headers_and_query():
    async with serve(says("Hello")) as server:
        url, headers = f"{server.url}/openai/v1?api-version=preview", {"Authorization": "Basic abc"}
        await generate(ChatCompletions("small", api_key=KEY, base_url=url, headers=headers), "Hi")
    assert server.requests[0].path == "/openai/v1/chat/completions?api-version=preview"
    assert server.requests[0].headers["authorization"] == "Basic abc"
