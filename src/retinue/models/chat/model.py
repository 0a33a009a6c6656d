"""The public class, and the two vendors that have names of their own."""

from retinue.models.openai.model import OLLAMA, OPENROUTER, OpenAIStyleModel
from retinue.models.protocols.codec import Codec


class ChatCompletions(OpenAIStyleModel):
    """A model at any server that speaks OpenAI's Chat Completions. `base_url` includes `/v1`."""

    def _codec_for(self, host: str) -> Codec:
        from retinue.models.chat.codec import ChatCodec

        codec = ChatCodec(self.name, host)
        self.native_search = codec.dialect.search_tool is not None
        return codec


class Ollama(ChatCompletions):
    _vendor = OLLAMA


class OpenRouter(ChatCompletions):
    _vendor = OPENROUTER
