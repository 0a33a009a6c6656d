"""The shapes of a stream's events. Servers omit any field or send it as null."""

from typing import Any

import msgspec

from retinue.messages.usage import Usage
from retinue.models.openai.fields import TokenDetails
from retinue.models.protocols.codec import tokens


class Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None  # a piece of JSON text, or from some servers the whole object


class CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: Any = None  # Gemini's thought signature


class Block(msgspec.Struct):
    text: str | None = None
    thinking: "str | list[Block] | None" = None


class Citation(msgspec.Struct):
    url: str | None = None
    title: str | None = None


class Annotation(msgspec.Struct):
    url_citation: Citation | None = None


class Delta(msgspec.Struct):
    content: str | list[Block] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[CallDelta] | None = None
    annotations: list[Annotation] | None = None
    executed_tools: Any = None  # those that Groq ran itself


class Choice(msgspec.Struct):
    index: int | None = None
    delta: Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class Tokens(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    server_tool_use: Any = None
    server_tool_use_details: Any = None

    def has_server_tools(self) -> bool:
        counts = self.server_tool_use or self.server_tool_use_details
        return isinstance(counts, dict) and any(counts.values())

    def usage(self) -> Usage:
        prompt, completion = tokens(self.prompt_tokens), tokens(self.completion_tokens)
        read = self.prompt_tokens_details or TokenDetails()
        written = self.completion_tokens_details or TokenDetails()
        # xAI and Gemini count reasoning in the total alone.
        uncounted = max(0, tokens(self.total_tokens) - prompt - completion)
        return Usage(
            input_tokens=prompt,
            output_tokens=completion + uncounted,
            cache_read_tokens=tokens(read.cached_tokens or self.prompt_cache_hit_tokens),
            cache_write_tokens=tokens(read.cache_write_tokens),
            reasoning_tokens=tokens(written.reasoning_tokens) or uncounted,
        )


class Groq(msgspec.Struct):
    usage: Tokens | None = None
    error: Any = None


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Tokens | None = None
    x_groq: Groq | None = None
    error: Any = None
    object: str | None = None


CHUNKS = msgspec.json.Decoder(Chunk, strict=False)
