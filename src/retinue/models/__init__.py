"""Models: the interface that an agent calls, and the providers that implement it."""

from retinue.messages.specs import ToolSpec
from retinue.models.anthropic.model import Anthropic
from retinue.models.chat.model import ChatCompletions
from retinue.models.fallback import Fallback
from retinue.models.gemini.model import Gemini
from retinue.models.model import Model, ModelRequest, ModelResponse
from retinue.models.prices import Price
from retinue.models.responses.model import OpenAI
from retinue.models.stream import ModelStream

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
