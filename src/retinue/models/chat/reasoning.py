"""Reasoning, which each server sends in a field of its own and wants back in the same one."""

from typing import Any

from retinue.messages.parts import Thinking
from retinue.models.protocols.codec import storable
from retinue.models.protocols.think_tags import CLOSING, OPENING

# The field that holds the text, for each type of `reasoning_details` that comes in fragments.
_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class Reasoning:
    """Collects one response's reasoning."""

    def __init__(self) -> None:
        self._field = ""
        self._pieces: list[str] = []
        self._details: list[tuple[dict[str, Any], list[str]]] = []

    def add(self, field: str, text: str) -> None:
        self._field = field
        self._pieces.append(text)

    def add_detail(self, fragment: dict[str, Any]) -> str:
        """Take an entry of `reasoning_details`, and return its readable text."""
        text = fragment.get(_text_field(fragment))
        text = text if isinstance(text, str) else ""
        if self._details and _continues(self._details[-1][0], fragment):
            detail, pieces = self._details[-1]
            detail.update({name: value for name, value in fragment.items() if value})
            pieces.append(text)
        else:
            self._details.append((fragment, [text]))
        return text

    def part(self) -> Thinking | None:
        text = "".join(self._pieces)
        if not self._details:
            return Thinking(text, {"field": self._field}) if text else None
        details = [
            detail | {_text_field(detail): joined} if (joined := "".join(pieces)) else detail
            for detail, pieces in self._details
        ]
        return Thinking(text, storable({"details": details}))


def _text_field(detail: dict[str, Any]) -> str:
    return _TEXT_FIELDS.get(str(detail.get("type")), "")


def _continues(detail: dict[str, Any], fragment: dict[str, Any]) -> bool:
    """A signature closes its block, and encrypted entries are always whole."""
    same_block = all(detail.get(name) == fragment.get(name) for name in ("type", "index"))
    return same_block and bool(_text_field(fragment)) and not detail.get("signature")


def returned(thinking: Thinking, text: str, *, has_calls: bool) -> dict[str, Any]:
    """The fields that give `thinking` back, in an assistant message whose content is `text`."""
    native = thinking.native or {}
    if "details" in native:
        return {"reasoning_details": native["details"]}
    if native.get("tagged") and has_calls:
        # Models want the thinking that led to a call, and are trained without that of an answer.
        return {"content": f"{OPENING}{thinking.text}{CLOSING}\n\n{text}"}
    if native.get("field") == "content":
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking.text}]}
        return {"content": [thought, {"type": "text", "text": text}] if text else [thought]}
    return {native["field"]: thinking.text} if "field" in native else {}
