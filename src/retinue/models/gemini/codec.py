"""Gemini's protocol, as the transport sees it."""

from typing import Any
from urllib.parse import quote

from retinue.models.gemini import errors
from retinue.models.gemini.decoder import GeminiDecoder
from retinue.models.gemini.dialect import Dialect
from retinue.models.gemini.request import encode_request
from retinue.models.model import ModelRequest, ModelStream


class GeminiCodec:
    failure = staticmethod(errors.read_failure)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, model: str, host: str) -> None:
        self.path = f"/v1beta/{_resource(model)}:streamGenerateContent?alt=sse"
        self._dialect = Dialect.of(model, host)

    def headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self._dialect)

    def decoder(self, stream: ModelStream) -> GeminiDecoder:
        return GeminiDecoder(stream, self._dialect.origin)


def _resource(model: str) -> str:
    """The model's place in a URL. Whatever its name holds stays within one segment."""
    collection = "tunedModels/" if model.startswith("tunedModels/") else "models/"
    return collection + quote(model.removeprefix(collection), safe="", errors="replace")
