"""Models: the interface that an agent calls, and the providers that implement it."""

import importlib
from typing import TYPE_CHECKING

from retinue.messages.specs import ToolSpec
from retinue.models.model import Model, ModelRequest, ModelResponse, ModelStream
from retinue.models.names import Fallback
from retinue.models.prices import Price

if TYPE_CHECKING:
    from retinue.models.anthropic.model import Anthropic
    from retinue.models.chat.model import ChatCompletions
    from retinue.models.gemini.model import Gemini
    from retinue.models.responses.model import OpenAI

__all__ = [
    "Anthropic",
    "ChatCompletions",
    "Fallback",
    "Gemini",
    "Model",
    "ModelRequest",
    "ModelResponse",
    "ModelStream",
    "OpenAI",
    "Price",
    "ToolSpec",
]

_PROVIDERS = {
    "Anthropic": "anthropic",
    "ChatCompletions": "chat",
    "Gemini": "gemini",
    "OpenAI": "responses",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """A provider is imported when it is first used."""
        if name not in _PROVIDERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_PROVIDERS[name]}.model"), name)
