"""The prices of well-known models, from the table that the `prices` extra bundles."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from retinue.models.prices import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, TieredPrices


def listed_price(url: str, model: str, input_tokens: int, *, hour_cache: bool) -> Price | None:
    """What the provider at `url` charges now. Some charge more for a longer prompt."""
    if (entry := _entry(url, model)) is None:
        return None
    rates = entry.get_prices(datetime.now(UTC))
    write = (hour_cache and rates.cache_write_1h_mtok) or rates.cache_write_mtok
    return Price(
        _rate(rates.input_mtok, input_tokens) or 0,
        _rate(rates.output_mtok, input_tokens) or 0,
        _rate(rates.cache_read_mtok, input_tokens),
        _rate(write, input_tokens),
    )


@lru_cache(maxsize=1024)
def _entry(url: str, model: str) -> ModelInfo | None:
    """The address decides the provider, since any server can give its model a famous name."""
    if not url.startswith("https:"):  # no provider's, so spare the slow import
        return None
    try:
        from genai_prices.data import providers
    except ImportError:
        return None
    for provider in providers:
        if re.match(provider.api_pattern, url):
            return provider.find_model(model.removeprefix("models/"), all_providers=providers)
    return None


def _rate(rate: Decimal | TieredPrices | None, input_tokens: int) -> float | None:
    if rate is None:
        return None
    if isinstance(rate, Decimal):
        return float(rate)
    reached = [tier.price for tier in rate.tiers if input_tokens > tier.start]
    return float(reached[-1] if reached else rate.base)
