"""The public class, and its codec."""

from typing import Any
from urllib.parse import SplitResult

from retinue.models.chat import errors
from retinue.models.chat.common import bearer
from retinue.models.chat.decoder import ChatDecoder
from retinue.models.chat.dialect import Dialect
from retinue.models.chat.request import encode_request
from retinue.models.http.endpoint import Vendor, find_key
from retinue.models.http.model import HTTPModel
from retinue.models.model import ModelRequest
from retinue.models.stream import ModelStream
from retinue.models.wire.codec import Codec

OPENAI = Vendor("https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL")
OPENROUTER = Vendor("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY")
OLLAMA = Vendor("https://ollama.com/v1", "OLLAMA_API_KEY")
OLLAMA_PORT = 11434


def vendor_at(base: SplitResult) -> Vendor:
    """OpenAI's key must not go to the vendors that have a variable of their own."""
    if base.hostname == "openrouter.ai":
        return OPENROUTER
    return OLLAMA if base.hostname == "ollama.com" or base.port == OLLAMA_PORT else OPENAI


class ChatCompletions(HTTPModel):
    """A model at any server that speaks OpenAI's Chat Completions. `base_url` includes `/v1`."""

    _vendor = OPENAI

    def _codec_for(self, host: str) -> Codec:
        dialect = Dialect.of(self.name, host)
        self.native_search = dialect.search_tool is not None
        return ChatCodec(dialect)

    def _find_key(self, given: str | None, base: SplitResult) -> str:
        return find_key(given, vendor_at(base), base)


class ChatCodec:
    path = "/chat/completions"
    headers = staticmethod(bearer)
    failure = staticmethod(errors.read_failure)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self._dialect)

    def decoder(self, stream: ModelStream) -> ChatDecoder:
        return ChatDecoder(stream, self._dialect.origin)
