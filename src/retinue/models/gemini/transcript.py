"""A history as the protocol's contents, each part encoded once."""

import re
from typing import Any, Literal, TypeAlias

from retinue.messages.parts import File, Message, Part, Text, Thinking, ToolCall, ToolResult
from retinue.models.gemini.dialect import Dialect
from retinue.models.protocols.codec import (
    EMPTY,
    Joined,
    WireIds,
    as_text,
    base64_of,
    encoded,
    wire_name,
)

Wire: TypeAlias = dict[str, Any]
Kind: TypeAlias = Literal["user", "model", "results"]

# What Google's docs give for a call that the model did not sign.
_NO_SIGNATURE = "skip_thought_signature_validator"

_ACCEPTABLE_ID = re.compile(r"[!-~]+")
_FITS_IN_RESULT = {"image/png", "image/jpeg", "image/webp", "application/pdf"}
_FILLER: Wire = {"role": "user", "parts": [{"text": EMPTY}]}


class Transcript:
    """Calls must directly follow the user or results, and their results form one content."""

    def __init__(self, dialect: Dialect) -> None:
        self.has_calls = False
        self._dialect = dialect
        self._ids = WireIds(_ACCEPTABLE_ID)
        self._closed = Joined()
        self._open: Wire = _FILLER  # the last content, which more parts may join
        self._last: Kind | None = None
        self._waiting: dict[str, ToolResult | None] = {}
        self._unanswered = 0

    def add(self, message: Message) -> None:
        if message.role == "tool":
            self._add_results(message.results)
        elif message.role == "user":
            self._extend("user", [wire for part in message.parts if (wire := _plain(part))])
        else:
            self._extend("model", self._model_parts(message))
            self._waiting = dict.fromkeys(call.id for call in message.calls)
            self._unanswered = len(self._waiting)

    def contents(self) -> list[object]:
        contents: list[object] = [*self._closed.items(), self._open]
        return [*contents, _FILLER] if self._last == "model" else contents

    def _extend(self, kind: Kind, parts: list[Wire]) -> None:
        if kind != self._last:
            if self._last is not None or kind == "model":  # the filler stays only before the model
                self._closed.add(self._open)
            self._open = {"role": "model" if kind == "model" else "user", "parts": []}
            self._last = kind
        self._open["parts"] += map(encoded, parts or [{"text": EMPTY}])

    def _model_parts(self, message: Message) -> list[Wire]:
        own = message.origin == self._dialect.origin
        parts: list[Wire] = []
        for part in message.parts:
            native = (getattr(part, "native", None) if own else None) or {}
            if "file_signature" in native and parts:
                parts[-1] = parts[-1] | {"thoughtSignature": native["file_signature"]}
            elif type(part) is ToolCall:
                parts.append(self._call(part, own) | _signed(native))
            elif wire := _returned(part, native):
                parts.append(wire)
        if first_call := next((part for part in parts if "functionCall" in part), None):
            self.has_calls = True
            if not self._dialect.is_legacy:
                first_call.setdefault("thoughtSignature", _NO_SIGNATURE)
        return parts

    def _call(self, call: ToolCall, own: bool) -> Wire:
        wire_id = self._ids.assign(call, own=own)
        fields = {"id": wire_id, "name": wire_name(call.name), "args": call.arguments}
        return {"functionCall": fields}

    def _add_results(self, results: tuple[ToolResult, ...]) -> None:
        """Older models pair results with calls by position, so wait for all of them."""
        self._waiting.update((result.call_id, result) for result in results)
        self._unanswered -= len(results)
        if results and not self._unanswered:
            in_order = [result for result in self._waiting.values() if result]
            self._extend("results", [self._result(result) for result in in_order])
            for result in in_order:
                self._add_loose_files(result)

    def _result(self, result: ToolResult) -> Wire:
        response: Wire = {
            "id": self._ids.of(result.call_id),
            "name": wire_name(result.name),
            "response": {"error" if result.is_error else "output": result.content},
        }
        if inside := [_file(file) for file in result.files if self._fits_in_result(file)]:
            response["parts"] = inside
        return {"functionResponse": response}

    def _add_loose_files(self, result: ToolResult) -> None:
        if loose := [_file(file) for file in result.files if not self._fits_in_result(file)]:
            label = f"Files from {result.name} (call {self._ids.of(result.call_id)}):"
            self._extend("user", [{"text": label}, *loose])

    def _fits_in_result(self, file: File) -> bool:
        return not self._dialect.is_legacy and file.media_type in _FITS_IN_RESULT


def _returned(part: Part, native: Wire) -> Wire | None:
    """Of the model's thoughts, only those that carry a signature are wanted back."""
    if "part" in native:
        return dict(native["part"])
    if "signature" in native and isinstance(part, Text | Thinking):
        marker = {"thought": True} if isinstance(part, Thinking) else {}
        return {"text": part.text, **marker, **_signed(native)}
    return _plain(part)


def _signed(native: Wire) -> Wire:
    return {"thoughtSignature": native["signature"]} if "signature" in native else {}


def _plain(part: Part) -> Wire | None:
    if isinstance(part, File):
        return _file(part)
    return {"text": part.text} if isinstance(part, Text) and part.text.strip() else None


def _file(file: File) -> Wire:
    if text := as_text(file):
        return {"text": text}
    return {"inlineData": {"mimeType": file.media_type, "data": base64_of(file)}}
