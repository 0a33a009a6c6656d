"""Reading the JSON that a provider sends."""

from typing import Any, TypeVar

import msgspec

from retinue.messages.text import from_json, to_json

T = TypeVar("T")

MAX_COUNT = 10**12  # above any true count or cost, and far from overflowing a sum


def decode_event(decoder: msgspec.json.Decoder[T], data: str) -> T:
    """Decode `data`, or raise `ValueError`. Lone surrogates become U+FFFD."""
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        value: T = msgspec.convert(from_json(data), decoder.type, strict=decoder.strict)
        return value


def decode_chunk(decoder: msgspec.json.Decoder[T], event: str, data: str) -> T:
    """For protocols whose events have no names. One that has, such as a ping, may hold anything."""
    try:
        return decode_event(decoder, data)
    except ValueError:
        if event == "message":
            raise
        return decoder.decode("{}")


def json_or_text(text: str) -> Any:
    """An error's body, which need not be JSON."""
    try:
        return from_json(text)
    except ValueError:
        return text


def tokens(count: int | None) -> int:
    """A count that cannot be true is none. It would refill a budget, or overflow a price."""
    return count if count and 0 < count <= MAX_COUNT else 0


def storable(native: dict[str, Any]) -> dict[str, Any]:
    """Raise `ValueError` for provider data that is nested too deeply to keep in a history."""
    return dict(from_json(to_json(native)))
