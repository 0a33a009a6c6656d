"""The table applies at providers' own addresses, where no test goes. So these ask for a cost."""

import sys

import genai_prices
import pytest

from retinue import Budget, RetinueError, Usage, generate
from retinue.models import Anthropic, ChatCompletions, Gemini, OpenAI, Price
from tests.models.protocols.every import model_of
from tests.support.server import serve

AZURE = "https://shop.openai.azure.com/openai/v1"


async def test_a_given_price_counts_towards_a_usd_budget(protocol):
    async with serve(protocol.says("Hello")) as server:
        model = model_of(protocol, server.url, price=Price(1, 10))
        result = await generate(model, "Hi", budget=Budget(usd=1))
    assert result.usage.usd == pytest.approx(37e-6)


async def test_a_local_model_with_a_famous_name_has_no_price(protocol):
    async with serve(protocol.says("Hello")) as server:
        model = protocol.MODEL("gpt-5", base_url=server.url)
        assert (await generate(model, "Hi")).usage.usd is None
        with pytest.raises(RetinueError, match="needs the price"):
            await generate(model, "Hi", budget=Budget(usd=1))


@pytest.mark.parametrize("prompt", [0, 1000, 200_000, 200_001, 400_000])
@pytest.mark.parametrize(
    ("kind", "name", "url", "provider"),
    [
        (Anthropic, "claude-sonnet-4-5", None, "anthropic"),
        (OpenAI, "gpt-5", None, "openai"),
        (OpenAI, "gpt-4.1", AZURE, "azure"),
        (Gemini, "models/gemini-2.5-pro", None, "google"),
        (ChatCompletions, "openai/gpt-4o", "https://openrouter.ai/api/v1", "openrouter"),
    ],
)
def test_a_known_model_costs_what_the_table_says(kind, name, url, provider, prompt):
    counts = {
        "input_tokens": prompt,
        "output_tokens": prompt // 3,
        "cache_read_tokens": prompt // 4,
        "cache_write_tokens": prompt // 5,
    }
    listed = genai_prices.calc_price(
        genai_prices.Usage(**counts), name.removeprefix("models/"), provider_id=provider
    )
    cost = kind(name, base_url=url, api_key="key")._cost(Usage(**counts))
    assert cost == pytest.approx(float(listed.total_price))


@pytest.mark.parametrize(
    ("options", "usd"), [({}, 1.25), ({"cache": "1h"}, 2), ({"price": Price(7, 7)}, 7)]
)
def test_a_longer_cache_costs_more_and_a_given_price_wins(options, usd):
    usage = Usage(input_tokens=10**6, cache_write_tokens=10**6)
    assert Anthropic("claude-haiku-4-5", api_key="key", **options)._cost(usage) == usd


@pytest.mark.parametrize(("name", "url"), [("unheard-of", None), ("gpt-5", "https://127.0.0.1/v1")])
def test_an_unknown_model_or_host_has_no_price(name, url):
    assert OpenAI(name, base_url=url, api_key="key")._cost(Usage()) is None


def test_without_the_extra_there_is_no_price(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices.data", None)
    assert OpenAI("o3", api_key="key")._cost(Usage()) is None
