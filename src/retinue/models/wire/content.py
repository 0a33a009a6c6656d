"""Fields, text and files, in the forms that requests carry them."""

from base64 import b64encode
from typing import Any

import msgspec

from retinue.messages.parts import File
from retinue.messages.text import to_json

# Providers reject an empty message, and leaving it out would break the alternation of roles.
EMPTY = "(empty)"


def encoded(value: object) -> msgspec.Raw:
    """JSON that is written once, and copied into every later request."""
    return msgspec.Raw(to_json(value).encode())


def without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def asking_for_json(schema: object) -> str:
    """The instruction that stands in for a schema which a provider cannot enforce."""
    ask = "Give your final answer as JSON alone, with no other text, that fits this schema:"
    return f"{ask}\n{to_json(schema)}"


def base64_of(file: File) -> str:
    return b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


def as_text(file: File) -> str | None:
    """A text file's name and content, since few providers take one as an attachment."""
    if not file.media_type.startswith(("text/", "application/json")):
        return None
    text = file.data.decode(errors="replace")
    return f"{file.name}:\n{text}" if file.name else text or EMPTY
