"""What OpenAI's two protocols spell alike."""

import re
from typing import Any, NamedTuple, Self, get_args

import msgspec

from retinue.messages.parts import File, ToolCall
from retinue.messages.text import to_json
from retinue.models.model import Effort, ModelOptions, ModelRequest
from retinue.models.protocols.codec import data_url, schema_in_words, wire_name
from retinue.models.wire.strict import strict_schema

TOOL_MODES = ("auto", "none", "required")

_EFFORTS: tuple[str, ...] = get_args(Effort)
_REASONS = re.compile(r"(?:ft:|.*/)?(?:o\d|codex|gpt-((?:[5-9]|[12]\d)(?:\.\d+)?))")
_NEVER_REASONS = re.compile(r"(ft:|.*/)?(gpt-[34]|chatgpt-|gpt-5-chat)")


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


class Abilities(NamedTuple):
    """What a model accepts, as far as its name and its host tell.

    An unknown name, such as an Azure deployment's or another vendor's, gets what the options say.
    """

    is_openai: bool
    reasons: bool | None = None
    efforts: tuple[str, ...] = _EFFORTS
    reasons_unasked: bool = False

    @classmethod
    def of(cls, model: str, host: str) -> Self:
        at_openai = host.endswith((".openai.com", ".openai.azure.com"))
        if _NEVER_REASONS.match(model):
            return cls(at_openai, reasons=False, efforts=())
        if not (found := _REASONS.match(model)):
            return cls(at_openai)
        version = float(found[1] or 0)  # The o-series is the oldest.
        efforts = _efforts(model, version)
        return cls(True, True, efforts, "none" not in efforts or version >= 5.5)

    def effort(self, amount: str | int | None) -> str | None:
        """The nearest that the model has. Neither protocol has a budget of tokens."""
        if isinstance(amount, int):
            amount = "low" if amount <= 2048 else "medium" if amount <= 8192 else "high"
        if amount is None or not self.efforts:
            return None
        enough = [each for each in _EFFORTS[_EFFORTS.index(amount) :] if each in self.efforts]
        return enough[0] if enough else self.efforts[-1]

    def temperature(self, options: ModelOptions) -> float | None:
        """OpenAI refuses one while a model reasons."""
        effort = self.effort(options.reasoning)
        is_reasoning = self.reasons and (effort != "none" if effort else self.reasons_unasked)
        return None if is_reasoning else options.temperature

    def with_schema_placed(self, request: ModelRequest) -> ModelRequest:
        """Only OpenAI is known to let a model call tools under a schema.

        vLLM and Ollama hold a model to the schema from its first token, so that it cannot call a
        tool and makes an answer up. Groq refuses the two together.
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


def schema_fields(schema: dict[str, Any]) -> dict[str, Any]:
    strict = strict_schema(schema)
    return {"name": "output", "schema": strict or schema, "strict": strict is not None}


def call_fields(call: ToolCall) -> dict[str, str]:
    return {"name": wire_name(call.name), "arguments": to_json(call.arguments)}


def file_fields(file: File) -> dict[str, str]:
    name = file.name or f"file.{file.media_type.rpartition('/')[2]}"
    return {"filename": name, "file_data": data_url(file)}


class TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
