"""What OpenAI's two protocols, Chat Completions and Responses, spell alike in a request."""

import re
from typing import Any

import msgspec

from retinue.messages.parts import File, ToolCall
from retinue.messages.text import to_json
from retinue.models.wire.content import data_url
from retinue.models.wire.strict import strict_schema

TOOL_MODES = ("auto", "none", "required")

_NOT_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]")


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
    # A model can invent a name that its provider then refuses to read back.
    name = _NOT_IN_NAME.sub("_", call.name)[:64] or "_"
    return {"name": name, "arguments": to_json(call.arguments)}


def file_fields(file: File) -> dict[str, str]:
    name = file.name or f"file.{file.media_type.rpartition('/')[2]}"
    return {"filename": name, "file_data": data_url(file)}


def encoded(entry: dict[str, Any]) -> msgspec.Raw:
    return msgspec.Raw(to_json(entry).encode())
