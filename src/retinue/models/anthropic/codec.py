"""Messages, as the transport sees it."""

from typing import Any

from retinue.models.anthropic import errors
from retinue.models.anthropic.decoder import MessagesDecoder
from retinue.models.anthropic.dialect import Dialect
from retinue.models.anthropic.request import encode_request
from retinue.models.anthropic.thinking import BINDING_BETA
from retinue.models.model import ModelRequest, ModelStream
from retinue.models.wire.errors import read_failure


class MessagesCodec:
    path = "/v1/messages"
    failure = staticmethod(read_failure)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, model: str, host: str, cache: bool | str, betas: str) -> None:
        self._dialect = Dialect.of(model, host)
        self._cache = cache
        self._betas = [betas, BINDING_BETA if self._dialect.binds_thinking else ""]

    def headers(self, key: str) -> dict[str, str]:
        headers = {
            "x-api-key": key,
            "anthropic-version": "2023-06-01",
            "anthropic-beta": ",".join(filter(None, self._betas)),
        }
        return {name: value for name, value in headers.items() if value}

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self._dialect, self._cache)

    def decoder(self, stream: ModelStream) -> MessagesDecoder:
        return MessagesDecoder(stream, self._dialect.origin)
