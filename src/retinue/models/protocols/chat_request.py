"""Requests in the Chat Completions protocol, as OpenAI and the servers that imitate it speak it."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from retinue.messages.history import digest
from retinue.messages.parts import File, Message, Part, Thinking, ToolCall, ToolResult
from retinue.messages.text import clean
from retinue.messages.tools import WEB_SEARCH, ProviderTool, ToolSpec
from retinue.models.model import ModelOptions, ModelRequest, ModelStream
from retinue.models.protocols.chat_stream import ChatDecoder
from retinue.models.protocols.codec import (
    EMPTY,
    CallIds,
    EncodedItems,
    base64_of,
    encoded,
    files_heading,
    without_none,
)
from retinue.models.protocols.openai import (
    TOOL_MODES,
    Abilities,
    OpenAICodec,
    call_fields,
    content_of,
    data_url,
    file_fields,
    function_fields,
    schema_fields,
)
from retinue.models.protocols.think_tags import CLOSING, OPENING

_MISTRAL = re.compile("(mi|mini|magi|dev|code)stral|[mp]ixtral", re.IGNORECASE)
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3"}


class _Dialect(NamedTuple):
    """The few ways in which servers need different requests."""

    origin: str
    abilities: Abilities
    max_tokens_field: str
    nested_reasoning: bool  # The server takes `reasoning: {...}` in place of `reasoning_effort`.
    user_may_follow_tool: bool
    asks_for_usage: bool  # Mistral sends it unasked, and refuses fields that it does not know.
    acceptable_id: re.Pattern[str]
    search_tool: str | None

    @classmethod
    def of(cls, model: str, host: str) -> Self:
        abilities = Abilities.of(model, host)
        is_openai = abilities.is_openai and "/" not in model
        if is_openai:  # Only OpenAI's Responses API has the effort "max".
            efforts = tuple(each for each in abilities.efforts if each != "max")
            abilities = abilities._replace(efforts=efforts)
        is_mistral = _MISTRAL.search(f"{host} {model}")
        # A gateway hands one model the ids that another made.
        acceptable_id = "[!-~]{1,40}" if is_openai or model.startswith("openai/") else "[!-~]+"
        return cls(
            origin=f"chat@{host}",
            abilities=abilities,
            # OpenAI's reasoning models refuse `max_tokens`, even behind a gateway. Many other
            # servers know nothing else.
            max_tokens_field="max_completion_tokens" if is_openai else "max_tokens",
            nested_reasoning=host == "openrouter.ai",
            user_may_follow_tool=not is_mistral,
            asks_for_usage=not host.endswith(".mistral.ai"),
            acceptable_id=re.compile("[a-zA-Z0-9]{9}" if is_mistral else acceptable_id),
            search_tool="openrouter:web_search" if host == "openrouter.ai" else None,
        )


class ChatCodec(OpenAICodec):
    path = "/chat/completions"

    def __init__(self, model: str, host: str) -> None:
        self._model = model
        self._dialect = _Dialect.of(model, host)
        self.can_search = self._dialect.search_tool is not None

    def body(self, request: ModelRequest) -> dict[str, Any]:
        dialect = self._dialect
        request = dialect.abilities.with_schema_placed(request)
        system = [{"role": "system", "content": clean(request.system)}] if request.system else []
        history = digest(request.messages, dialect, lambda: _EncodedHistory(dialect))
        body = {
            "model": self._model,
            "messages": [*system, *history.messages()],
            "stream": True,
            **_settings(request.options, dialect),
        }
        if request.tools:
            body["tools"] = [_tool(spec, dialect) for spec in request.tools]
            if choice := request.options.tool_choice:
                named = {"type": "function", "function": {"name": choice}}
                body["tool_choice"] = choice if choice in TOOL_MODES else named
        if request.output_schema is not None:
            wanted = schema_fields(request.output_schema)
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return body

    def decoder(self, stream: ModelStream) -> ChatDecoder:
        return ChatDecoder(stream, self._dialect.origin)


def _settings(options: ModelOptions, dialect: _Dialect) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "stream_options": {"include_usage": True} if dialect.asks_for_usage else None,
        dialect.max_tokens_field: options.max_output_tokens,
        "temperature": dialect.abilities.temperature(options),
    }
    amount = options.reasoning
    if amount is not None and dialect.nested_reasoning:
        settings["reasoning"] = {"max_tokens" if isinstance(amount, int) else "effort": amount}
    else:
        settings["reasoning_effort"] = dialect.abilities.effort(amount)
    return without_none(settings)


def _tool(spec: ToolSpec | ProviderTool, dialect: _Dialect) -> dict[str, Any]:
    if spec == WEB_SEARCH and dialect.search_tool:
        return {"type": dialect.search_tool}
    if isinstance(spec, ProviderTool):
        return {"type": spec.name, **spec.config}
    return {"type": "function", "function": function_fields(spec)}


class _EncodedHistory:
    """A history as the protocol's messages, each encoded once.

    A tool message holds only text, so results' files follow the last result as a user message.
    """

    def __init__(self, dialect: _Dialect) -> None:
        self._dialect = dialect
        self._ids = CallIds(dialect.acceptable_id)
        self._closed = EncodedItems()
        self._after_tool = False
        self._files: list[Part] = []

    def add(self, message: Message) -> None:
        if message.role == "tool":
            for result in message.results:
                self._add_result(result)
            return
        if self._files:
            self._closed.add(*self._user(self._files))
            self._files, self._after_tool = [], False
        if message.role == "user":
            self._closed.add(*self._user(message.parts))
        else:
            self._closed.add(self._assistant(message))
        self._after_tool = False

    def messages(self) -> list[object]:
        files = self._user(self._files) if self._files else []
        return [*self._closed.items(), *map(encoded, files)]

    def _add_result(self, result: ToolResult) -> None:
        wire_id = self._ids.of(result)
        content = result.content or EMPTY
        self._closed.add({"role": "tool", "tool_call_id": wire_id, "content": content})
        self._after_tool = True
        if result.files:
            self._files += [files_heading(result, wire_id), *result.files]

    def _user(self, parts: Iterable[Part]) -> list[dict[str, Any]]:
        message = {"role": "user", "content": content_of(parts, "text", _file_block)}
        if self._after_tool and not self._dialect.user_may_follow_tool:
            return [{"role": "assistant", "content": EMPTY}, message]
        return [message]

    def _assistant(self, message: Message) -> dict[str, Any]:
        own = message.origin == self._dialect.origin
        text, calls = message.text, message.calls
        fields: dict[str, Any] = {"role": "assistant", "content": text if text.strip() else ""}
        if calls:
            fields["tool_calls"] = [self._call(call, own) for call in calls]
        elif not fields["content"]:
            fields["content"] = EMPTY
        for part in message.parts:
            if own and type(part) is Thinking:
                fields |= _thinking_fields(part, text, has_calls=bool(calls))
        return fields

    def _call(self, call: ToolCall, own: bool) -> dict[str, Any]:
        return {
            "id": self._ids.assign(call, own=own),
            "type": "function",
            "function": call_fields(call),
            **(call.native if own and call.native else {}),
        }


def _thinking_fields(thinking: Thinking, text: str, *, has_calls: bool) -> dict[str, Any]:
    """Give `thinking` back in the field that it came in, for a message whose content is `text`."""
    native = thinking.native or {}
    if "details" in native:
        return {"reasoning_details": native["details"]}
    if native.get("tagged") and has_calls:
        # Models want back the thinking that led to a call, and are trained without any other.
        return {"content": f"{OPENING}{thinking.text}{CLOSING}\n\n{text}"}
    if native.get("field") == "content":
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking.text}]}
        return {"content": [thought, {"type": "text", "text": text}] if text else [thought]}
    return {native["field"]: thinking.text} if "field" in native else {}


def _file_block(file: File) -> dict[str, Any]:
    if file.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(file)}}
    if audio := _AUDIO_FORMATS.get(file.media_type):
        return {"type": "input_audio", "input_audio": {"data": base64_of(file), "format": audio}}
    return {"type": "file", "file": file_fields(file)}
