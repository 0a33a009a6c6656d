"""The shapes of a stream's events. Servers omit any field or send it as null."""

from typing import Any

import msgspec

from retinue.messages.usage import Usage
from retinue.models.openai.fields import TokenDetails
from retinue.models.protocols.codec import tokens


class Block(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None
    annotations: list[dict[str, Any]] | None = None


class Item(msgspec.Struct):
    """What we read of a message, a reasoning item or a function call."""

    call_id: str | None = None
    name: str | None = None
    arguments: Any = None  # JSON text, or from some servers the object itself
    content: list[Block] | None = None
    summary: list[Block] | None = None


class Tokens(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    def usage(self) -> Usage:
        read = self.input_tokens_details or TokenDetails()
        written = self.output_tokens_details or TokenDetails()
        return Usage(
            input_tokens=tokens(self.input_tokens),
            output_tokens=tokens(self.output_tokens),
            cache_read_tokens=tokens(read.cached_tokens),
            cache_write_tokens=tokens(read.cache_write_tokens),
            reasoning_tokens=tokens(written.reasoning_tokens),
        )


class Incomplete(msgspec.Struct):
    reason: str | None = None


class Response(msgspec.Struct):
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: Tokens | None = None
    incomplete_details: Incomplete | None = None
    error: Any = None


class Event(msgspec.Struct):
    type: str | None = None
    output_index: int | None = None
    item_id: str | None = None
    content_index: int | None = None
    summary_index: int | None = None
    delta: str | None = None
    text: str | None = None
    refusal: str | None = None
    arguments: str | None = None
    annotation: dict[str, Any] | None = None
    item: dict[str, Any] | None = None
    response: Response | None = None
    error: Any = None


EVENTS = msgspec.json.Decoder(Event, strict=False)
