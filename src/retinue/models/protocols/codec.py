"""The seam between the transport and a wire protocol."""

import re
from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, Protocol, TypeVar

import msgspec

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.messages.parts import File, ToolCall
from retinue.messages.text import from_json, to_json
from retinue.models.model import ModelOutcome, ModelRequest, ModelStream


class Decoder(Protocol):
    """Reads one response. Either method raises `ValueError` for data that it cannot read."""

    def feed(self, event: str, data: str) -> bool:
        """Take one server-sent event, and return whether it is the last."""

    def reply(self) -> ModelOutcome | None:
        """The answer, or `None` if the protocol's sign of completion has not come."""


class Codec(Protocol):
    """One protocol, set up for one model at one host."""

    path: str
    """Where requests go, below the base URL."""

    def headers(self, key: str) -> Mapping[str, str]:
        """The protocol's own headers, named in lower case. `key` is empty if there is none."""

    def body(self, request: ModelRequest) -> dict[str, Any]:
        """The JSON of a streaming request. The transport merges `options.extra` into it."""

    def decoder(self, stream: ModelStream) -> Decoder:
        """A decoder for one attempt, which tells `stream` of text and usage."""

    def failure(self, status: int | None, body: Any) -> ModelFailure | RefusalFailure:
        """Read an error's body, which is JSON data or else text."""

    def retry_after(self, failure: ModelFailure) -> float | None:
        """The least seconds before another attempt, usually 0. `None` if none can help."""


# Providers reject an empty message, and leaving it out would break the alternation of roles.
EMPTY = "(empty)"


def encoded(value: object) -> msgspec.Raw:
    """JSON that is written once, and copied into every later request."""
    return msgspec.Raw(to_json(value).encode())


def without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def asking_for_json(request: ModelRequest) -> str:
    """The instruction that stands in for a schema which a provider cannot enforce."""
    ask = "Give your final answer as JSON alone, with no other text,"
    if request.tools:  # A small model that is asked for JSON alone skips them, and invents.
        ask = (
            "Call any tools that you need first. Once you have their results, give your final "
            "answer as JSON"
        )
    return f"{ask} that fits this schema:\n{to_json(request.output_schema)}"


def schema_in_words(request: ModelRequest) -> ModelRequest:
    """The request with its schema in the system prompt alone."""
    system = "\n\n".join(filter(None, (request.system, asking_for_json(request))))
    return msgspec.structs.replace(request, system=system, output_schema=None)


def base64_of(file: File) -> str:
    return b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


def as_text(file: File) -> str | None:
    """A text file's name and content, since few providers take one as an attachment."""
    if not file.media_type.startswith(("text/", "application/json")):
        return None
    text = file.data.decode(errors="replace")
    return f"{file.name}:\n{text}" if file.name else text or EMPTY


class Joined:
    """Items of a JSON array, encoded once and kept end to end, so a request copies one piece."""

    def __init__(self) -> None:
        self._json = bytearray()

    def add(self, *items: object) -> None:
        for item in items:
            if self._json:
                self._json += b","
            self._json += to_json(item).encode()

    def items(self) -> list[msgspec.Raw]:
        """What stands for all of them in a list that is about to be encoded."""
        return [msgspec.Raw(bytes(self._json))] if self._json else []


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


T = TypeVar("T")

MAX_COUNT = 10**12  # above any true count or cost, and far from overflowing a sum


def decode_event(decoder: msgspec.json.Decoder[T], data: str) -> T:
    """Decode `data`, or raise `ValueError`. Lone surrogates become U+FFFD."""
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        value: T = msgspec.convert(from_json(data), decoder.type, strict=decoder.strict)
        return value


def decode_chunk(decoder: msgspec.json.Decoder[T], event: str, data: str) -> T:
    """For protocols whose events have no names. One that has, such as a ping, may hold anything."""
    try:
        return decode_event(decoder, data)
    except ValueError:
        if event == "message":
            raise
        return decoder.decode("{}")


def json_or_text(text: str) -> Any:
    """An error's body, which need not be JSON."""
    try:
        return from_json(text)
    except ValueError:
        return text


def tokens(count: int | None) -> int:
    """A count that cannot be true is none. It would refill a budget, or overflow a price."""
    return count if count and 0 < count <= MAX_COUNT else 0


def storable(native: dict[str, Any]) -> dict[str, Any]:
    """Raise `ValueError` for provider data that is nested too deeply to keep in a history."""
    return dict(from_json(to_json(native)))
