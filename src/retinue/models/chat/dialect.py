"""The few ways in which servers need different requests."""

import re
from typing import NamedTuple, Self


class Dialect(NamedTuple):
    model: str
    origin: str
    max_tokens_field: str
    nested_reasoning: bool  # `reasoning: {...}` in place of `reasoning_effort`
    user_may_follow_tool: bool
    asks_for_usage: bool  # Mistral sends it unasked, and refuses fields that it does not know

    @classmethod
    def of(cls, model: str, host: str) -> Self:
        # OpenAI's reasoning models refuse `max_tokens`, even behind a gateway. Many other servers
        # know nothing else.
        is_openai = host.endswith((".openai.com", ".openai.azure.com")) or re.match(
            r"gpt-[5-9]|o\d", model
        )
        return cls(
            model,
            origin=f"chat@{host}",
            max_tokens_field="max_completion_tokens" if is_openai else "max_tokens",
            nested_reasoning=host == "openrouter.ai",
            user_may_follow_tool="mistral" not in f"{host} {model}".lower(),
            asks_for_usage=not host.endswith(".mistral.ai"),
        )
