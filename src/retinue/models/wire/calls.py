"""Tool calls on the wire: reading their arguments, and choosing their names and ids."""

import re
from hashlib import sha256
from typing import Any

from retinue.messages.parts import ToolCall
from retinue.messages.text import from_json

_NOT_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]")


def wire_name(name: str) -> str:
    """A model can invent a tool's name that its provider then refuses to read back."""
    return _NOT_IN_NAME.sub("_", name)[:64] or "_"


def read_call(
    wire_id: str, name: str, arguments: str, native: dict[str, Any] | None = None
) -> ToolCall:
    """Build a call from the JSON that a model wrote, which may be blank, cut short or wrong."""
    try:
        value = from_json(arguments) if arguments.strip() else None
    except ValueError as error:
        return ToolCall(wire_id, name, {}, malformed=str(error), native=native)
    if value is not None and not isinstance(value, dict):
        return ToolCall(wire_id, name, {}, malformed="they are not a JSON object", native=native)
    return ToolCall(wire_id, name, value or {}, native=native)


class WireIds:
    """Gives each call of one conversation an id that is unique, stable and acceptable."""

    def __init__(self, acceptable: re.Pattern[str]) -> None:
        self._acceptable = acceptable
        self._by_call: dict[str, str] = {}
        self._taken: set[str] = set()

    def assign(self, call: ToolCall, *, own: bool) -> str:
        """Keep the provider's id if the call is its `own`. Otherwise derive one from ours."""
        wire_id = call.wire_id or ""
        if not (own and self._acceptable.fullmatch(wire_id)):
            wire_id = _derive(call.id)
        while wire_id in self._taken:
            wire_id = _derive(f"{call.id}/{len(self._taken)}/{wire_id}")
        self._taken.add(wire_id)
        self._by_call[call.id] = wire_id
        return wire_id

    def of(self, call_id: str) -> str:
        """The id that a result must cite."""
        return self._by_call.get(call_id) or _derive(call_id)


def _derive(seed: str) -> str:
    # Nine letters and digits is Mistral's rule, and the strictest.
    return sha256(seed.encode()).hexdigest()[:9]
