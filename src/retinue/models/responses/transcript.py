"""A history as the protocol's input items, each encoded once.

The server pairs items by their ids. It rejects reasoning without the item that followed it, and
that item's id without the reasoning. So a message goes back whole, or else with no item ids.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from retinue.messages.parts import File, Message, Part, Text, Thinking, ToolCall, ToolResult
from retinue.models.openai.fields import call_fields, file_fields
from retinue.models.protocols.codec import EMPTY, Joined, WireIds, as_text, data_url

_ACCEPTABLE_ID = re.compile(r"[!-~]{1,64}")


class Transcript:
    def __init__(self, origin: str, may_reason: bool) -> None:
        self._origin = origin
        self._may_reason = may_reason
        self._ids = WireIds(_ACCEPTABLE_ID)
        self.input = Joined()

    def add(self, message: Message) -> None:
        if message.role == "user":
            items = [{"role": "user", "content": _content(message.parts)}]
        elif message.role == "tool":
            items = [self._result(result) for result in message.results]
        else:
            items = self._assistant(message) or [_said(EMPTY)]
        self.input.add(*items)

    def _result(self, result: ToolResult) -> dict[str, Any]:
        return {
            "type": "function_call_output",
            "call_id": self._ids.of(result.call_id),
            "output": _content([Text(result.content), *result.files]),
        }

    def _assistant(self, message: Message) -> list[dict[str, Any]]:
        own = message.origin == self._origin
        parts = [part for part in message.parts if isinstance(part, Text | Thinking | ToolCall)]
        while parts and type(parts[-1]) is Thinking:
            parts.pop()
        if own and all(map(self._can_return, parts)):
            return [self._returned(part) for part in parts]
        return list(self._retold(message, own))

    def _can_return(self, part: Text | Thinking | ToolCall) -> bool:
        item = _item(part)
        if type(part) is Thinking:  # a bare id would name something that was never stored
            return self._may_reason and bool(item.get("encrypted_content") or item.get("content"))
        return type(part) is ToolCall or "id" in item

    def _returned(self, part: Text | Thinking | ToolCall) -> dict[str, Any]:
        item = _item(part)
        if isinstance(part, ToolCall):
            return item | self._call(part, own=True)
        if item.get("type") != "message":
            return item
        citations = (part.native or {}).get("citations", [])
        block = {"type": "output_text", "text": part.text, "annotations": citations}
        return {"role": "assistant", "status": "completed", **item, "content": [block]}

    def _retold(self, message: Message, own: bool) -> Iterator[dict[str, Any]]:
        """Only the words and the calls. Another provider may split its text at each citation."""
        texts = [p for p in message.parts if type(p) is Text] if own else [Text(message.text)]
        for text in texts:
            if text.text.strip():
                phase = {name: value for name, value in _item(text).items() if name == "phase"}
                yield _said(text.text) | phase
        for call in message.calls:
            yield self._call(call, own=own)

    def _call(self, call: ToolCall, *, own: bool) -> dict[str, Any]:
        call_id = self._ids.assign(call, own=own)
        return {"type": "function_call", "call_id": call_id, **call_fields(call)}


def _said(text: str) -> dict[str, Any]:
    # OpenAI does without the `type` here, but llama.cpp needs it.
    return {"type": "message", "role": "assistant", "content": text}


def _item(part: Text | Thinking | ToolCall) -> dict[str, Any]:
    item: dict[str, Any] = (part.native or {}).get("item", {})
    return item


def _content(parts: Iterable[Part]) -> str | list[dict[str, str]]:
    blocks = [
        _block(part)
        for part in parts
        if isinstance(part, File) or (isinstance(part, Text) and part.text.strip())
    ]
    if all(block["type"] == "input_text" for block in blocks):
        return "\n\n".join(block["text"] for block in blocks) or EMPTY
    return blocks


def _block(part: Text | File) -> dict[str, str]:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if text := as_text(part):
        return {"type": "input_text", "text": text}
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    return {"type": "input_file", **file_fields(part)}
