"""What requests cost."""

import msgspec


class Usage(msgspec.Struct, frozen=True, gc=False, repr_omit_defaults=True):
    """Tokens, requests and dollars. Usages add up with `+`.

    `input_tokens` includes the cached ones, and `output_tokens` the reasoning. `usd` covers the
    models whose price is known, and is `None` if there is none.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    requests: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float | None = None
    by_model: dict[str, "Usage"] = {}

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if self is NO_USAGE:
            return other
        by_model = self.by_model
        if other.by_model:
            by_model = by_model.copy()
            for model, usage in other.by_model.items():
                by_model[model] = by_model[model] + usage if model in by_model else usage
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.requests + other.requests,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            other.usd if self.usd is None else self.usd + (other.usd or 0.0),
            by_model,
        )


NO_USAGE = Usage()
