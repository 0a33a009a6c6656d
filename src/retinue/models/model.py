"""The interface between the turn loop and any model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.messages.parts import Message, Part
from retinue.messages.specs import ProviderTool, ToolSpec
from retinue.messages.usage import Usage
from retinue.models.options import DEFAULT_OPTIONS, ModelOptions
from retinue.models.prices import Price, cost_at

if TYPE_CHECKING:
    from retinue.models.stream import ModelStream

Finish: TypeAlias = Literal["done", "max-output", "pause"]


class ModelRequest(msgspec.Struct, frozen=True, gc=False):
    """One step's question. `output_schema`, if given, is a JSON Schema whose root is an object."""

    messages: Sequence[Message]
    system: str | None = None
    tools: Sequence[ToolSpec | ProviderTool] = ()
    options: ModelOptions = DEFAULT_OPTIONS
    output_schema: dict[str, Any] | None = None


class ModelResponse(msgspec.Struct, frozen=True):
    """One step's whole answer.

    Give each `ToolCall` the provider's id, or `""`: the agent moves it to `wire_id`. A `finish`
    of `"pause"` asks for another request with no new input. `origin` becomes the message's.
    """

    parts: Sequence[Part]
    finish: Finish = "done"
    origin: str | None = None


Reply: TypeAlias = ModelResponse | ModelFailure | RefusalFailure


class Model(ABC):
    """Subclass this and define `respond`. One instance may serve many agents at once."""

    name: str = "custom"
    """The key of this model in `Usage.by_model`."""

    price: Price | None = None
    """What `Usage.usd` and `usd` budgets are worked out from."""

    native_search: bool = False
    """Whether the provider can search the web itself."""

    _provider = "custom"  # as OpenTelemetry names it
    _only_reads = False  # whether it can be trusted with the history's own messages

    @abstractmethod
    async def respond(self, request: ModelRequest, stream: ModelStream) -> Reply:
        """Answer one request, and tell `stream` of text and usage as they arrive.

        Return what the provider can be expected to get wrong. An exception crashes the agent.
        """

    @property
    def _server(self) -> dict[str, Any]:
        """Where its requests go, as span attributes."""
        return {}

    def _cost(self, usage: Usage) -> float | None:
        """The dollars for one request's usage, if they are known."""
        return None if self.price is None else cost_at(self.price, usage)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"
