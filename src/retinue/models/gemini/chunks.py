"""The shapes of a stream's events. Gemini omits any field that is empty or zero."""

from typing import Any

import msgspec

from retinue.messages.usage import Usage
from retinue.models.protocols.codec import tokens


class _Shape(msgspec.Struct, rename="camel"):
    pass


class FunctionCall(_Shape):
    id: str | None = None
    name: str | None = None
    args: Any = None


class Blob(_Shape):
    data: bytes = b""
    mime_type: str = "application/octet-stream"


class Piece(_Shape):
    """The fields of a part that Retinue reads."""

    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: FunctionCall | None = None
    inline_data: Blob | None = None


class Content(_Shape):
    parts: list[dict[str, Any]] | None = None  # as they came, since unknown ones go back whole


class Source(_Shape):
    uri: str | None = None
    title: str | None = None


class GroundingChunk(_Shape):
    web: Source | None = None
    maps: Source | None = None
    retrieved_context: Source | None = None


class SearchEntryPoint(_Shape):
    rendered_content: str | None = None


class Grounding(_Shape):
    grounding_chunks: list[GroundingChunk] | None = None
    search_entry_point: SearchEntryPoint | None = None

    def sources(self) -> list[Source]:
        return [
            source
            for chunk in self.grounding_chunks or ()
            if (source := chunk.web or chunk.maps or chunk.retrieved_context)
        ]


class Quotations(_Shape):
    citation_sources: list[Source] | None = None


class Candidate(_Shape):
    index: int | None = None
    content: Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: Grounding | None = None
    citation_metadata: Quotations | None = None


class Feedback(_Shape):
    block_reason: str | None = None


class Tokens(_Shape):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None

    def usage(self) -> Usage:
        thoughts = tokens(self.thoughts_token_count)
        return Usage(
            input_tokens=tokens(self.prompt_token_count) + tokens(self.tool_use_prompt_token_count),
            output_tokens=tokens(self.candidates_token_count) + thoughts,
            cache_read_tokens=tokens(self.cached_content_token_count),
            reasoning_tokens=thoughts,
        )


class Chunk(_Shape):
    candidates: list[Candidate] | None = None
    prompt_feedback: Feedback | None = None
    usage_metadata: Tokens | None = None
    error: Any = None


CHUNKS = msgspec.json.Decoder(Chunk, strict=False)
