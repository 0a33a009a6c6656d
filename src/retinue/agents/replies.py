"""The gate between what a model produced and the history, which must encode for ever after."""

from collections.abc import Mapping
from typing import Any

from retinue.messages.parts import File, Message, Part, Text, Thinking, ToolCall
from retinue.messages.text import clean, from_json, to_json
from retinue.models.model import ModelResponse

_CUT = "the model reached its output limit before it finished the step"


def admit(response: ModelResponse, step_id: str) -> Message:
    """A response as a message: valid Unicode, plain JSON, and our own id on each call."""
    parts: list[Part] = []
    calls = 0
    for part in response.parts:
        if isinstance(part, ToolCall):
            calls += 1
            part = _call(part, f"{step_id}.{calls}", cut=response.finish == "max-output")
        elif isinstance(part, (Text, Thinking)):
            part = type(part)(clean(part.text), _native(part.native) if part.native else None)
        elif not isinstance(part, File):
            raise TypeError(f"A model's response cannot hold {type(part).__name__}.")
        parts.append(part)
    return Message("assistant", tuple(parts), clean(response.origin) if response.origin else None)


def _call(call: ToolCall, call_id: str, *, cut: bool) -> ToolCall:
    arguments: Any
    malformed = _CUT if cut else call.malformed
    try:
        arguments = _storable(call.arguments)
        if not isinstance(arguments, dict):
            raise ValueError("they are not a JSON object")
    except ValueError as error:
        arguments, malformed = {}, str(error)
    wire_id = clean(given) if (given := call.wire_id or call.id) else None
    malformed = clean(malformed) if malformed else None
    native = _native(call.native) if call.native else None
    return ToolCall(call_id, clean(call.name), arguments, wire_id, malformed, native)


def _native(data: dict[str, Any]) -> Any:
    try:
        return _storable(data) if isinstance(data, Mapping) else None
    except ValueError:
        return None  # it could never have been sent back


def _storable(value: object) -> Any:
    return from_json(to_json(value))
