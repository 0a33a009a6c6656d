"""What OpenAI's two protocols, Chat Completions and Responses, have in common."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, get_args

import msgspec

from retinue.messages.parts import File, Part, Text, ToolCall
from retinue.messages.text import to_json
from retinue.messages.tools import ToolSpec
from retinue.models.model import Effort, ModelOptions, ModelRequest
from retinue.models.protocols.codec import (
    EMPTY,
    as_text,
    base64_of,
    effort_for,
    schema_in_words,
    sendable,
    wire_name,
)
from retinue.models.protocols.errors import openai_failure, openai_retry_after
from retinue.models.protocols.schemas import openai_schema

TOOL_MODES = ("auto", "none", "required")

_EFFORTS: tuple[str, ...] = get_args(Effort)
_REASONS = re.compile(r"(?:ft:|.*/)?(?:o\d|codex|gpt-((?:[5-9]|[12]\d)(?:\.\d+)?))")
_NEVER_REASONS = re.compile(r"(ft:|.*/)?(gpt-[34]|chatgpt-|gpt-5-chat)")


class OpenAICodec:
    """The half of a `Codec` that is the same for both protocols."""

    failure = staticmethod(openai_failure)
    retry_after = staticmethod(openai_retry_after)

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}


class Abilities(NamedTuple):
    """What a model accepts, as far as its name and its host tell.

    For an unknown name, such as an Azure deployment's or another vendor's, `reasons` is `None` and
    the options are sent as they are.
    """

    is_openai: bool
    reasons: bool | None = None
    efforts: tuple[str, ...] = _EFFORTS
    reasons_by_default: bool = False

    @classmethod
    def of(cls, model: str, host: str) -> Self:
        at_openai = host.endswith((".openai.com", ".openai.azure.com"))
        if _NEVER_REASONS.match(model):
            return cls(at_openai, reasons=False, efforts=())
        if not (found := _REASONS.match(model)):
            return cls(at_openai)
        version = float(found[1] or 0)  # The o-series is the oldest.
        efforts = _efforts(model, version)
        by_default = "none" not in efforts or version >= 5.5
        return cls(is_openai=True, reasons=True, efforts=efforts, reasons_by_default=by_default)

    def effort(self, amount: str | int | None) -> str | None:
        """Return the nearest effort that the model has. Neither protocol takes a number."""
        if isinstance(amount, int):
            amount = effort_for(amount)
        if amount is None or not self.efforts:
            return None
        enough = [each for each in _EFFORTS[_EFFORTS.index(amount) :] if each in self.efforts]
        return enough[0] if enough else self.efforts[-1]

    def temperature(self, options: ModelOptions) -> float | None:
        """OpenAI refuses a temperature while a model reasons."""
        effort = self.effort(options.reasoning)
        is_reasoning = self.reasons and (effort != "none" if effort else self.reasons_by_default)
        return None if is_reasoning else options.temperature

    def with_schema_placed(self, request: ModelRequest) -> ModelRequest:
        """Move the output schema into the prompt, unless the model can call tools under a schema.

        Only OpenAI's are known to. vLLM and Ollama hold a model to the schema from its first token,
        so that it cannot call a tool and makes its output up. Groq refuses the two together.
        """
        if request.output_schema is None or self.is_openai or not request.tools:
            return request
        return schema_in_words(request)


def _efforts(model: str, version: float) -> tuple[str, ...]:
    least, most = "low", "max" if version >= 5.6 else "xhigh" if version >= 5.2 else "high"
    if version >= 5 and "-chat" in model:
        least = most = "medium"
    elif version >= 5 and "-pro" in model:
        least = "high" if version == 5 else "medium"
    elif "codex" in model and version < 5.3:
        most = "xhigh" if model.endswith("-max") else most
    elif version == 5:
        least = "minimal"
    elif 5 < version < 6 or re.search("-6-sol|-terra|-luna", model):
        least = "none"
    efforts = _EFFORTS[_EFFORTS.index(least) : _EFFORTS.index(most) + 1]
    return tuple(each for each in efforts if each != "minimal" or version == 5)


def content_of(
    parts: Iterable[Part], text_type: str, file_block: Callable[[File], dict[str, Any]]
) -> str | list[dict[str, Any]]:
    """Return what a user or a tool gave: one string if all of it is text, and else its blocks."""
    blocks = []
    for part in sendable(parts):
        if isinstance(part, Text):
            blocks.append({"type": text_type, "text": part.text})
        else:
            text = as_text(part)
            blocks.append({"type": text_type, "text": text} if text else file_block(part))
    if all(block["type"] == text_type for block in blocks):
        return "\n\n".join(block["text"] for block in blocks) or EMPTY
    return blocks


def schema_fields(schema: dict[str, Any]) -> dict[str, Any]:
    strict = openai_schema(schema)
    return {"name": "output", "schema": strict or schema, "strict": strict is not None}


def function_fields(spec: ToolSpec) -> dict[str, Any]:
    return {"name": spec.name, "description": spec.description, "parameters": spec.parameters}


def call_fields(call: ToolCall) -> dict[str, str]:
    return {"name": wire_name(call.name), "arguments": to_json(call.arguments)}


def file_fields(file: File) -> dict[str, str]:
    name = file.name or f"file.{file.media_type.rpartition('/')[2]}"
    return {"filename": name, "file_data": data_url(file)}


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


class TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
