import pytest

from retinue import RetinueError, generate
from retinue.models import ChatCompletions
from retinue.models.names import model_named
from tests.models.protocols.chat import says
from tests.models.protocols.every import model_of
from tests.support.server import Response, json_response, serve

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


KEY_VARIABLES = ("ANTHROPIC", "OPENAI", "GEMINI", "GOOGLE", "OPENROUTER", "OLLAMA")
URL_VARIABLES = {
    "anthropic": "ANTHROPIC_BASE_URL",
    "openai": "OPENAI_BASE_URL",
    "chat": "OPENAI_BASE_URL",
    "gemini": "GOOGLE_GEMINI_BASE_URL",
    "ollama": "OLLAMA_HOST",
}
UNAUTHORISED = json_response(401, {"error": {"message": "Who are you?"}})


@pytest.fixture
def all_keys(monkeypatch):
    for vendor in KEY_VARIABLES:
        monkeypatch.setenv(f"{vendor}_API_KEY", f"{KEY}-{vendor}")


@pytest.mark.parametrize("named", [None, "http://127.0.0.1:1/v1", "{}/other", "http://[odd"])
@pytest.mark.parametrize("prefix", [*URL_VARIABLES, "openrouter"])
async def test_no_key_from_the_environment_goes_to_another_server(
    all_keys, monkeypatch, prefix, named
):
    async with serve(UNAUTHORISED) as server:
        for variable in URL_VARIABLES.values() if named else ():
            monkeypatch.setenv(variable, named.format(server.url))
        result = await generate(model_named(f"{prefix}:small", base_url=f"{server.url}/v1"), "Hi")
    assert KEY not in str(server.requests)
    assert result.error.type == "authentication"
    assert "Who are you? (No API key was sent. Give this server's key as api_key=" in (
        result.error.message
    )


@pytest.mark.parametrize("prefix", URL_VARIABLES)
@pytest.mark.parametrize("is_repeated", [False, True])
async def test_the_address_in_a_vendors_variable_gets_its_key(
    all_keys, monkeypatch, prefix, is_repeated
):
    async with serve(UNAUTHORISED) as server:
        monkeypatch.setenv(URL_VARIABLES[prefix], f"{server.url}/v1/")
        options = {"base_url": f"{server.url}/v1"} if is_repeated else {}
        result = await generate(model_named(f"{prefix}:small", **options), "Hi")
    vendor = {"chat": "OPENAI", "gemini": "GOOGLE"}.get(prefix, prefix.upper())
    assert f"{KEY}-{vendor}" in str(server.requests[0].headers)
    assert result.error.message == "Who are you?"


@pytest.mark.parametrize(
    ("url", "vendor"),
    [
        ("https://API.openai.com:443/v1", "OPENAI"),
        ("https://eu.api.openai.com/v1", "OPENAI"),
        ("https://eu.openrouter.ai/api/v1", "OPENROUTER"),
        ("http://127.0.0.1:11434/v1", "OLLAMA"),
        ("http://gpu.example:11434/v1", None),
        ("https://api.openai.com.example/v1", None),
        ("https://notapi.openai.com/v1", None),
        ("https://shop.openai.azure.com/openai/v1", None),
    ],
)
def test_only_a_vendors_own_hosts_get_its_key(all_keys, url, vendor):
    """The headers are read from the model, because no request may go to these hosts."""
    sent = ChatCompletions("small", base_url=url)._endpoint.headers.get("authorization")
    assert sent == (vendor and f"Bearer {KEY}-{vendor}")


def test_a_vendors_key_does_not_travel_unencrypted(all_keys):
    with pytest.raises(RetinueError, match="as api_key="):
        ChatCompletions("small", base_url="http://api.openai.com/v1")


async def test_a_redirect_takes_no_key_elsewhere(protocol):
    async with (
        serve(protocol.says("Hello")) as other,
        serve(Response(status=307, headers={"location": other.url})) as server,
    ):
        result = await generate(model_of(protocol, server.url, api_key=KEY), "Hi")
    assert (result.error.status, other.connections) == (307, 0)


async def test_a_gateway_gets_its_headers_and_query():
    async with serve(says("Hello")) as server:
        url, headers = f"{server.url}/openai/v1?api-version=preview", {"Authorization": "Basic abc"}
        await generate(ChatCompletions("small", api_key=KEY, base_url=url, headers=headers), "Hi")
    assert server.requests[0].path == "/openai/v1/chat/completions?api-version=preview"
    assert server.requests[0].headers["authorization"] == "Basic abc"
