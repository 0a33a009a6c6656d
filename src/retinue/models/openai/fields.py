"""What OpenAI's two protocols spell alike."""

from typing import Any

import msgspec

from retinue.messages.parts import File, ToolCall
from retinue.messages.text import to_json
from retinue.models.wire.calls import wire_name
from retinue.models.wire.content import data_url
from retinue.models.wire.strict import strict_schema

TOOL_MODES = ("auto", "none", "required")


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def effort_of(amount: str | int | None) -> str | None:
    """Neither protocol has a budget of tokens, so a number becomes the nearest effort."""
    if isinstance(amount, int):
        return "low" if amount <= 2048 else "medium" if amount <= 8192 else "high"
    return amount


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
