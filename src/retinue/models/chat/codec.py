"""Chat Completions, as the transport sees it."""

from typing import Any

from retinue.models.chat.decoder import ChatDecoder
from retinue.models.chat.dialect import Dialect
from retinue.models.chat.request import encode_request
from retinue.models.model import ModelRequest, ModelStream
from retinue.models.openai import errors
from retinue.models.openai.fields import bearer


class ChatCodec:
    path = "/chat/completions"
    headers = staticmethod(bearer)
    failure = staticmethod(errors.read_error)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, model: str, host: str) -> None:
        self.dialect = Dialect.of(model, host)

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self.dialect)

    def decoder(self, stream: ModelStream) -> ChatDecoder:
        return ChatDecoder(stream, self.dialect.origin)
