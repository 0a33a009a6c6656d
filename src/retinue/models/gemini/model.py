"""The public class, and its codec."""

import os
from typing import Any
from urllib.parse import SplitResult, quote

from retinue.models.gemini import errors
from retinue.models.gemini.decoder import GeminiDecoder
from retinue.models.gemini.dialect import Dialect
from retinue.models.gemini.request import encode_request
from retinue.models.http.endpoint import Vendor, find_key
from retinue.models.http.model import HTTPModel
from retinue.models.model import ModelRequest
from retinue.models.stream import ModelStream
from retinue.models.wire.codec import Codec

GEMINI = Vendor(
    "https://generativelanguage.googleapis.com", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"
)
GOOGLE = GEMINI._replace(key_variable="GOOGLE_API_KEY")


class Gemini(HTTPModel):
    """A model of Google's Gemini API. `base_url` includes no version."""

    native_search = True
    _vendor = GEMINI

    def _codec_for(self, host: str) -> Codec:
        return GeminiCodec(self.name, host)

    def _find_key(self, given: str | None, base: SplitResult) -> str:
        """As in Google's SDK, `GOOGLE_API_KEY` wins if both variables are set."""
        has_google_key = os.environ.get(GOOGLE.key_variable, "").strip()
        return find_key(given, GOOGLE if has_google_key else GEMINI, base)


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
