"""Responses, as the transport sees it."""

from typing import Any

from retinue.models.model import ModelRequest, ModelStream
from retinue.models.openai import errors
from retinue.models.openai.fields import Abilities, bearer
from retinue.models.responses.decoder import ResponsesDecoder
from retinue.models.responses.request import encode_request


class ResponsesCodec:
    path = "/responses"
    headers = staticmethod(bearer)
    failure = staticmethod(errors.read_error)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, model: str, host: str) -> None:
        self._model = model
        self._origin = f"responses@{host}"
        self._abilities = Abilities.of(model, host)

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self._model, self._origin, self._abilities)

    def decoder(self, stream: ModelStream) -> ResponsesDecoder:
        return ResponsesDecoder(stream, self._origin)
