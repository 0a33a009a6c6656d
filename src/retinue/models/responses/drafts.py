"""One output item, put together from its events and turned into a part.

A part's `native["item"]` is what goes back to the server, less what the part itself holds.
"""

from collections import defaultdict
from typing import Any, Literal, TypeAlias

import msgspec

from retinue.messages.parts import Part, Text, Thinking
from retinue.messages.text import to_json
from retinue.models.model import ModelStream
from retinue.models.protocols.codec import read_call, storable
from retinue.models.responses.events import Block, Item

Channel: TypeAlias = Literal["text", "refusal", "thinking", "arguments"]

_RETURNED_FIELDS = {
    "message": ("type", "id", "status", "phase"),
    "reasoning": ("type", "id", "summary", "content", "encrypted_content"),
    "function_call": ("id", "namespace", "caller"),
}


class Draft:
    """Servers send deltas, whole items or both. What is whole wins, and nothing shows twice."""

    def __init__(self, kind: str, stream: ModelStream) -> None:
        self.kind = kind
        self.done = False
        self.fields: dict[str, Any] = {"type": kind}
        self.annotations: list[dict[str, Any]] = []
        self._stream = stream
        self._item = Item()
        self._pieces: defaultdict[Channel, list[str]] = defaultdict(list)
        self.blocks: set[object] = set()  # those of which some text has come

    def update(self, fields: dict[str, Any]) -> None:
        self.fields |= fields
        if self.kind in _RETURNED_FIELDS:
            self._item = msgspec.convert(self.fields, Item)

    def write(self, channel: Channel, block: object, piece: str) -> None:
        if block not in self.blocks:
            self.blocks.add(block)
            if channel == "thinking" and self._pieces[channel]:
                piece = f"\n\n{piece}"
        self._show(channel, piece)

    def finish(self, fields: dict[str, Any]) -> None:
        self.update(fields)
        self.done = True
        for channel, whole in self._wholes().items():
            shown = self.text(channel)
            if whole.startswith(shown):
                self._show(channel, whole[len(shown) :])
            elif whole:
                self._pieces[channel] = [whole]

    def text(self, channel: Channel) -> str:
        return "".join(self._pieces[channel])

    def _show(self, channel: Channel, piece: str) -> None:
        self._pieces[channel].append(piece)
        if channel == "text":
            self._stream.text(piece)
        elif channel == "thinking":
            self._stream.thinking(piece)

    def _wholes(self) -> dict[Channel, str]:
        item, blocks = self._item, self._item.content or []
        if self.kind == "function_call":
            arguments = item.arguments or ""
            return {"arguments": arguments if isinstance(arguments, str) else to_json(arguments)}
        if self.kind == "reasoning":
            thoughts = [block.text for block in [*blocks, *(item.summary or ())] if block.text]
            return {"thinking": "\n\n".join(thoughts)}
        return {
            "text": "".join(block.text or "" for block in blocks),
            "refusal": "".join(block.refusal or "" for block in blocks),
        }

    def part(self) -> Part | None:
        if self.kind not in _RETURNED_FIELDS:  # the provider's own work, such as a search
            return Text("", storable({"item": self.fields})) if self.done else None
        names = _RETURNED_FIELDS[self.kind]
        kept = {name: self.fields[name] for name in names if self.fields.get(name)}
        if self.kind == "function_call":
            call_id, name = self._item.call_id or "", self._item.name or ""
            return read_call(call_id, name, self.text("arguments"), storable({"item": kept}))
        if self.kind == "reasoning":
            # Until the item is done, its encrypted content may be incomplete.
            native = storable({"item": {"summary": [], **kept}}) if self.done else None
            return Thinking(self.text("thinking"), native)
        citations = _citations(self._item.content or []) or self.annotations
        native = {"item": kept, "citations": citations} if citations else {"item": kept}
        return Text(self.text("text"), storable(native))


def _citations(blocks: list[Block]) -> list[dict[str, Any]]:
    """The blocks' annotations, with their positions counted in the joined text."""
    citations, start = [], 0
    for block in blocks:
        for note in block.annotations or ():
            spans = [name for name in ("start_index", "end_index") if type(note.get(name)) is int]
            citations.append(note | {name: note[name] + start for name in spans})
        start += len(block.text or "")
    return citations
