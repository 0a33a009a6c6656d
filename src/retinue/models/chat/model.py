"""The public class, and its codec."""

from typing import Any
from urllib.parse import SplitResult

from retinue.models.chat import errors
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


class ChatCompletions(HTTPModel):
    """A model at any server that speaks OpenAI's Chat Completions. `base_url` includes `/v1`."""

    _vendor = OPENAI

    def _codec_for(self, host: str) -> Codec:
        return ChatCodec(Dialect.of(self.name, host))

    def _find_key(self, given: str | None, base: SplitResult) -> str:
        """OpenAI's key must not go to the vendors that have a variable of their own."""
        if base.hostname == "openrouter.ai":
            return find_key(given, OPENROUTER, base)
        is_ollama = base.hostname == "ollama.com" or base.port == OLLAMA_PORT
        return find_key(given, OLLAMA if is_ollama else OPENAI, base)


class ChatCodec:
    path = "/chat/completions"
    failure = staticmethod(errors.read_failure)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self._dialect)

    def decoder(self, stream: ModelStream) -> ChatDecoder:
        return ChatDecoder(stream, self._dialect.origin)
