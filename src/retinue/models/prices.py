"""What tokens cost in dollars."""

import attrs

from retinue.checks import check_amount
from retinue.messages.usage import Usage


@attrs.frozen
class Price:
    """Dollars per million tokens. Cached tokens with no price of their own cost `input`."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, rate in attrs.asdict(self).items():
            if rate is not None or name in ("input", "output"):
                check_amount(name, rate)


def cost_at(price: Price, usage: Usage) -> float:
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    fresh = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    cached = usage.cache_read_tokens * read + usage.cache_write_tokens * write
    return (fresh * price.input + cached + usage.output_tokens * price.output) / 1e6
