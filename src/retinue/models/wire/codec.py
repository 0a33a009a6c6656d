"""The seam between the transport and a wire protocol."""

from collections.abc import Mapping
from typing import Any, Protocol

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.models.model import ModelRequest, Reply
from retinue.models.stream import ModelStream


class Decoder(Protocol):
    """Reads one response. Either method raises `ValueError` for data that it cannot read."""

    def feed(self, event: str, data: str) -> bool:
        """Take one server-sent event, and return whether it is the last."""

    def reply(self) -> Reply | None:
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
