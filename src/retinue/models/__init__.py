"""Models: the interface that an agent calls, and the providers that implement it."""

from retinue.messages.specs import ToolSpec
from retinue.models.chat.model import ChatCompletions
from retinue.models.fallback import Fallback
from retinue.models.model import Model, ModelRequest, ModelResponse
from retinue.models.stream import ModelStream

__all__ = [
    "ChatCompletions",
    "Fallback",
    "Model",
    "ModelRequest",
    "ModelResponse",
    "ModelStream",
    "ToolSpec",
]
