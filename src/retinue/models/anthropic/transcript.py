"""A history as the protocol's messages, each block encoded once."""

import re
from typing import Any, NamedTuple

import msgspec

from retinue.messages.parts import Message, Text, Thinking, ToolCall, ToolResult
from retinue.models.anthropic.content import (
    Block,
    input_blocks,
    returned_citation,
    text_block,
    thinking_block,
)
from retinue.models.protocols.codec import EMPTY, Joined, WireIds, encoded, wire_name

_ACCEPTABLE_ID = re.compile(r"[a-zA-Z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")


class _Place(NamedTuple):
    content: list[msgspec.Raw]
    position: int


class Transcript:
    """Roles alternate, starting with the user, so neighbours of one role share a message."""

    def __init__(self, origin: str) -> None:
        self.called: dict[str, None] = {}  # the names of tools, in order
        self.began_unthinking = False  # whether the turn in progress did
        self.container: str | None = None  # where the provider's unfinished calls run
        self._origin = origin
        self._ids = WireIds(_ACCEPTABLE_ID)
        self._toolsets: dict[str, str] = {}
        self._unfinished: dict[str, _Place] = {}  # calls that the provider runs itself
        self._closed = Joined()
        self._messages: list[dict[str, Any]] = []  # those that may still change
        self._blocks: list[msgspec.Raw] = []  # of the last message
        self._texts: list[str] = []  # of those blocks that are plain text
        self._role = self._last_type = ""
        self._in_turn = self._is_paused = False

    def add(self, message: Message) -> None:
        own = message.origin == self._origin
        if message.role == "tool":
            for result in message.results:
                self._append("user", self._result(result))
        elif message.role == "user":
            self._add_user(message)
        else:
            self._add_assistant(message, own)
        self._is_paused = own and message.role == "assistant"

    def messages(self) -> list[object]:
        """Newer models refuse to go on from an assistant message, unless they paused there."""
        self._fill_last()
        messages: list[object] = [*self._closed.items(), *self._messages]
        if self._role == "user" or self._is_paused:
            return messages
        return [*messages, {"role": "user", "content": "Continue."}]

    def _add_user(self, message: Message) -> None:
        self._abandon_unfinished()
        if self._role == "assistant":  # text that follows results is part of the same turn
            self._in_turn = self.began_unthinking = False
        for block in input_blocks(message.parts) or [text_block(EMPTY)]:
            self._append("user", block)

    def _add_assistant(self, message: Message, own: bool) -> None:
        if not own:
            self._abandon_unfinished()
        if not self._messages:
            self._append("user", text_block(EMPTY))
        gap = ""  # a blank block is refused, so its text joins the next
        for part in message.parts:
            native = getattr(part, "native", None) if own else None
            if type(part) is ToolCall:
                self._append("assistant", self._call(part, own))
            elif type(part) is Thinking and own and (block := thinking_block(part)):
                self._append("assistant", block)
            elif native and "block" in native:
                self._add_provider_block(native)
            elif type(part) is Text and (gap := gap + part.text).strip():
                self._append("assistant", _cited(gap, native))
                gap = ""
        if self._role != "assistant":
            self._append("assistant", text_block(EMPTY))

    def _add_provider_block(self, native: dict[str, Any]) -> None:
        block = native["block"]
        if "tool_use_id" in block and not self._unfinished.pop(str(block["tool_use_id"]), None):
            return  # a result is refused without its call, which a compaction may have removed
        self._append("assistant", block)
        if str(block.get("type")).endswith("_tool_use"):
            self._unfinished[str(block.get("id"))] = _Place(self._blocks, len(self._blocks) - 1)
        self.container = native.get("container", self.container) if self._unfinished else None

    def _abandon_unfinished(self) -> None:
        """A turn can end while it is paused, and a call without its result is then refused."""
        for content, position in self._unfinished.values():
            content[position] = encoded(text_block("(A tool call was interrupted.)"))
        self._unfinished.clear()
        self.container = None

    def _append(self, role: str, block: Block) -> None:
        if role != self._role:
            if self._last_type in _THINKING:  # which may not end a message
                self._append("assistant", text_block(EMPTY))
            self._fill_last()
            if not self._unfinished:
                self._closed.add(*self._messages)
                self._messages.clear()
            self._messages.append({"role": role})
            self._blocks, self._texts = [], []
        self._blocks.append(encoded(block))
        if block.get("type") == "text" and "citations" not in block:
            self._texts.append(block["text"])
        self._role, self._last_type = role, block.get("type", "")
        if role == "assistant" and not self._in_turn:
            self._in_turn, self.began_unthinking = True, self._last_type not in _THINKING

    def _fill_last(self) -> None:
        """Plain text goes as a string, because some servers' templates lose a list of blocks."""
        if self._messages:
            is_plain = len(self._texts) == len(self._blocks)
            # An assistant's blocks must go back as they came.
            joins = is_plain and (self._role == "user" or len(self._texts) == 1)
            self._messages[-1]["content"] = (
                encoded("\n\n".join(self._texts)) if joins else self._blocks
            )

    def _call(self, call: ToolCall, own: bool) -> Block:
        name = wire_name(call.name)
        self.called[name] = None
        native = call.native if own and call.native else {}
        wire_id = self._ids.assign(call, own=own)
        if "toolset_name" in native:
            self._toolsets[wire_id] = native["toolset_name"]
        return {"type": "tool_use", "id": wire_id, "name": name, "input": call.arguments, **native}

    def _result(self, result: ToolResult) -> Block:
        wire_id = self._ids.of(result.call_id)
        content = input_blocks([Text(result.content), *result.files]) or [text_block(EMPTY)]
        block: Block = {"type": "tool_result", "tool_use_id": wire_id, "content": content}
        if result.is_error:  # and then it may hold only text
            texts = [inner for inner in content if inner["type"] == "text"]
            block |= {"is_error": True, "content": texts or [text_block(EMPTY)]}
        if toolset := self._toolsets.pop(wire_id, None):
            block["toolset_name"] = toolset
        return block


def _cited(text: str, native: dict[str, Any] | None) -> Block:
    if native and (citations := native.get("citations")):
        return text_block(text) | {"citations": list(map(returned_citation, citations))}
    return text_block(text)
