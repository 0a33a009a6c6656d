"""The shapes of a stream's events."""

from typing import Any

import msgspec

from retinue.messages.usage import Usage
from retinue.models.protocols.codec import tokens


class OutputDetails(msgspec.Struct):
    thinking_tokens: int | None = None


class Tokens(msgspec.Struct):
    type: str | None = None  # only an iteration has one
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: OutputDetails | None = None
    iterations: "list[Tokens] | None" = None

    def update(self, later: "Tokens") -> None:
        """Counts are totals so far, and an event may give only some."""
        for name in self.__struct_fields__:
            if (value := getattr(later, name)) is not None:
                setattr(self, name, value)

    def usage(self) -> Usage:
        read = tokens(self.cache_read_input_tokens)
        written = tokens(self.cache_creation_input_tokens)
        details = self.output_tokens_details or OutputDetails()
        return Usage(
            input_tokens=tokens(self.input_tokens) + read + written,
            output_tokens=tokens(self.output_tokens),
            cache_read_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=tokens(details.thinking_tokens),
        )


class StopDetails(msgspec.Struct):
    category: str | None = None
    explanation: str | None = None


class Container(msgspec.Struct):
    id: str | None = None


class Ending(msgspec.Struct):
    stop_reason: str | None = None
    stop_details: StopDetails | None = None
    container: Container | None = None


class Opening(Ending):
    """Usually empty, but a call made by the provider's code arrives whole, with its ending."""

    content: list[dict[str, Any]] | None = None
    usage: Tokens | None = None


class Delta(Ending):
    """More of a block, or the ending of the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: dict[str, Any] | None = None
    content: Any = None  # this and the next are a compaction's
    encrypted_content: Any = None


class Event(msgspec.Struct):
    index: int = 0
    message: Opening | None = None
    content_block: dict[str, Any] | None = None
    delta: Delta | None = None
    usage: Tokens | None = None


class Start(msgspec.Struct):
    """The fields that we read from a block as it starts."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    citations: list[dict[str, Any]] | None = None
    id: str | None = None
    name: str | None = None


EVENTS = msgspec.json.Decoder(Event, strict=False)
