"""`output=` on servers that cannot take a schema, or not beside tools."""

import json

import pytest

from retinue import generate
from tests.agents.kit import City
from tests.models.protocols.every import PROTOCOLS, model_of
from tests.support.server import json_response, serve

OSLO = '{"name": "Oslo", "population": 7}'


@pytest.fixture(params=["chat-completions", "openai-responses", "anthropic"])
def protocol(request):
    """The protocols that other vendors' servers imitate."""
    return PROTOCOLS[request.param]


async def look() -> str:
    """Look it up."""
    return "Oslo has 7."


def is_enforced(request):
    return bool(request.json.keys() & {"response_format", "text", "output_config"})


def is_told(request):
    return "fits this schema" in json.dumps(request.json)


async def test_a_model_held_to_a_schema_from_its_first_token_still_uses_its_tools(protocol):
    def answer(request):
        if is_enforced(request):
            return protocol.says('{"name": "Invented", "population": 0}')
        if "Oslo has 7." not in json.dumps(request.json):
            return protocol.looks("", "c2lnbmVk")
        return protocol.says(f"Here: {OSLO}" if is_told(request) else "It has 7.")

    async with serve(answer) as server:
        model = model_of(protocol, server.url)
        result = await generate(model, "Oslo?", system="Be brief.", tools=[look], output=City)
    assert (result.unwrap(), len(server.requests)) == (City("Oslo", 7), 2)
    protocol.check_request(server.requests[0].json)
    assert "Be brief." in json.dumps(server.requests[0].json)


async def test_with_no_tools_the_schema_is_enforced(protocol):
    async with serve(protocol.says(OSLO)) as server:
        await generate(model_of(protocol, server.url), "Oslo?", output=City)
    assert [is_enforced(each) for each in server.requests] == [True]


async def test_a_vendors_own_model_takes_both(protocol):
    name = "claude-sonnet-5-5" if protocol is PROTOCOLS["anthropic"] else "gpt-6-luna"
    async with serve(protocol.says(OSLO)) as server:
        model = protocol.MODEL(name, base_url=server.url + protocol.BASE_PATH)
        await generate(model, "Oslo?", tools=[look], output=City)
    assert [(is_enforced(each), is_told(each)) for each in server.requests] == [(True, False)]


@pytest.mark.parametrize(
    "words",
    [
        "This response_format type is unavailable now",
        "This model does not support response format `json_schema`.",
    ],
)
async def test_a_server_that_refuses_a_schema_gets_it_in_words_from_then_on(protocol, words):
    refusal = json_response(400, {"error": {"message": words}})
    async with serve(lambda each: refusal if is_enforced(each) else protocol.says(OSLO)) as server:
        model = model_of(protocol, server.url, retries=0)
        results = [await generate(model, "Oslo?", output=City) for _ in range(2)]
    assert [(each.unwrap(), each.usage.requests) for each in results] == [(City("Oslo", 7), 1)] * 2
    assert [is_enforced(each) for each in server.requests] == [True, False, False]
    assert all(map(is_told, server.requests[1:]))


@pytest.mark.parametrize(("words", "attempts"), [("Bad temperature", 1), ("Bad json_schema", 2)])
async def test_any_other_refusal_is_the_turns_failure(protocol, words, attempts):
    async with serve(json_response(400, {"error": {"message": words}})) as server:
        result = await generate(model_of(protocol, server.url), "Oslo?", output=City)
    assert (result.error.message, len(server.requests)) == (words, attempts)
