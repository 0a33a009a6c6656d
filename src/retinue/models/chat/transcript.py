"""A history as the protocol's messages, each encoded once."""

from typing import Any

from retinue.messages.parts import File, Message, Text, Thinking, ToolCall, ToolResult
from retinue.models.chat.dialect import Dialect
from retinue.models.chat.reasoning import returned
from retinue.models.openai.fields import call_fields, file_fields
from retinue.models.protocols.codec import (
    EMPTY,
    Joined,
    WireIds,
    as_text,
    base64_of,
    data_url,
    encoded,
)

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3"}


class Transcript:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._ids = WireIds(dialect.acceptable_id)
        self._messages = Joined()
        self._after_tool = False
        # A tool message holds only text, so files follow the last result as a user message.
        self._files: list[Text | File] = []

    def add(self, message: Message) -> None:
        if message.role == "tool":
            for result in message.results:
                self._add_result(result)
            return
        if self._files:
            self._messages.add(*self._user(self._files))
            self._files, self._after_tool = [], False
        if message.role == "user":
            parts = [part for part in message.parts if isinstance(part, Text | File)]
            self._messages.add(*self._user(parts))
        else:
            self._messages.add(self._assistant(message))
        self._after_tool = False

    def messages(self) -> list[object]:
        files = self._user(self._files) if self._files else []
        return [*self._messages.items(), *map(encoded, files)]

    def _add_result(self, result: ToolResult) -> None:
        wire_id = self._ids.of(result.call_id)
        content = result.content or EMPTY
        self._messages.add({"role": "tool", "tool_call_id": wire_id, "content": content})
        self._after_tool = True
        if result.files:
            self._files += [Text(f"Files from {result.name} (call {wire_id}):"), *result.files]

    def _user(self, parts: list[Text | File]) -> list[dict[str, Any]]:
        blocks = [_block(part) for part in parts if isinstance(part, File) or part.text.strip()]
        content: object = blocks
        if all(block["type"] == "text" for block in blocks):
            content = "\n\n".join(block["text"] for block in blocks) or EMPTY
        message = {"role": "user", "content": content}
        if self._after_tool and not self._dialect.user_may_follow_tool:
            return [{"role": "assistant", "content": EMPTY}, message]
        return [message]

    def _assistant(self, message: Message) -> dict[str, Any]:
        own = message.origin == self._dialect.origin
        text, calls = message.text, message.calls
        wire: dict[str, Any] = {"role": "assistant", "content": text if text.strip() else ""}
        if calls:
            wire["tool_calls"] = [self._call(call, own) for call in calls]
        elif not wire["content"]:
            wire["content"] = EMPTY
        for part in message.parts:
            if own and type(part) is Thinking:
                wire |= returned(part, text, has_calls=bool(calls))
        return wire

    def _call(self, call: ToolCall, own: bool) -> dict[str, Any]:
        return {
            "id": self._ids.assign(call, own=own),
            "type": "function",
            "function": call_fields(call),
            **(call.native if own and call.native else {}),
        }


def _block(part: Text | File) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if text := as_text(part):
        return {"type": "text", "text": text}
    if part.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    if audio := _AUDIO_FORMATS.get(part.media_type):
        return {"type": "input_audio", "input_audio": {"data": base64_of(part), "format": audio}}
    return {"type": "file", "file": file_fields(part)}
