"""One content block, put together from its deltas."""

from typing import Any

import msgspec

from retinue.messages.parts import Part, Text, Thinking, ToolCall
from retinue.messages.text import to_json
from retinue.models.anthropic.content import Block, kept_citation
from retinue.models.anthropic.events import Delta, Start
from retinue.models.model import ModelStream
from retinue.models.protocols.codec import read_call, storable

_READ = ("text", "thinking", "redacted_thinking", "tool_use")


class Draft:
    """A block that only the provider reads is carried whole, by a `Text` with no text."""

    def __init__(self, block: Block, stream: ModelStream) -> None:
        self._block = block
        self._stream = stream
        is_read = block.get("type") in _READ
        self._start = start = msgspec.convert(block, Start) if is_read else Start("")
        self._pieces: list[str] = []
        self._signature = start.signature or ""
        self._citations = start.citations or []
        self.add(Delta(text=start.text, thinking=start.thinking))

    def add(self, delta: Delta) -> None:
        if delta.text and self._start.type == "text":
            self._pieces.append(delta.text)
            self._stream.text(delta.text)
        elif delta.thinking and self._start.type == "thinking":
            self._pieces.append(delta.thinking)
            self._stream.thinking(delta.thinking)
        elif delta.partial_json:
            self._pieces.append(delta.partial_json)
        elif delta.signature:
            self._signature = delta.signature
        elif delta.citation:
            self._citations.append(delta.citation)
        elif delta.type == "compaction_delta":
            self._block |= {"content": delta.content, "encrypted_content": delta.encrypted_content}

    def part(self, *, is_cut: bool, container: str | None) -> Part | None:
        """`is_cut` says that the output ran out in this block."""
        joined = "".join(self._pieces)
        match self._start.type:
            case "text":
                cited = list(map(kept_citation, self._citations))
                native = storable({"citations": cited}) if cited else None
                return Text(joined, native) if joined else None
            case "thinking":
                return Thinking(joined, {"signature": self._signature} if self._signature else None)
            case "redacted_thinking":
                return Thinking("", {"data": self._start.data})
            case "tool_use":
                return self._call(joined, is_cut)
        return self._carrier(joined, container)

    def _call(self, arguments: str, is_cut: bool) -> ToolCall:
        block, wire_id, name = self._block, self._start.id or "", self._start.name or ""
        if not arguments and block.get("input"):
            arguments = to_json(block["input"])
        native = {key: block[key] for key in ("caller", "toolset_name") if block.get(key)}
        if native.get("caller") == {"type": "direct"}:  # the default
            del native["caller"]
        if is_cut and not arguments:  # which must not pass for a call that has none
            return ToolCall(wire_id, name, {}, malformed="the output ended before they began")
        return read_call(wire_id, name, arguments, storable(native) or None)

    def _carrier(self, arguments: str, container: str | None) -> Text | None:
        native: dict[str, Any] = {"block": self._block}
        if arguments:
            call = read_call("", "", arguments)
            if call.malformed:
                return None  # cut short, so it never ran
            native["block"] = self._block | {"input": call.arguments}
        if container:
            native["container"] = container
        return Text("", storable(native))
