"""The public class, and its codec."""

from typing import Any
from urllib.parse import SplitResult

from retinue.models.chat import errors
from retinue.models.chat.common import bearer
from retinue.models.chat.model import OPENAI, vendor_at
from retinue.models.http.endpoint import find_key
from retinue.models.http.model import HTTPModel
from retinue.models.model import ModelRequest
from retinue.models.responses.decoder import ResponsesDecoder
from retinue.models.responses.request import encode_request
from retinue.models.stream import ModelStream
from retinue.models.wire.codec import Codec


class OpenAI(HTTPModel):
    """A model behind OpenAI's Responses API, at OpenAI or elsewhere. `base_url` includes `/v1`."""

    native_search = True
    _vendor = OPENAI

    def _codec_for(self, host: str) -> Codec:
        return ResponsesCodec(self.name, f"responses@{host}")

    def _find_key(self, given: str | None, base: SplitResult) -> str:
        return find_key(given, vendor_at(base), base)


class ResponsesCodec:
    path = "/responses"
    headers = staticmethod(bearer)
    failure = staticmethod(errors.read_failure)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, model: str, origin: str) -> None:
        self._model = model
        self._origin = origin

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self._model, self._origin)

    def decoder(self, stream: ModelStream) -> ResponsesDecoder:
        return ResponsesDecoder(stream, self._origin)
