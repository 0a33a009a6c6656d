"""The public class."""

from retinue.models.openai.model import OpenAIStyleModel
from retinue.models.wire.codec import Codec


class ChatCompletions(OpenAIStyleModel):
    """A model at any server that speaks OpenAI's Chat Completions. `base_url` includes `/v1`."""

    def _codec_for(self, host: str) -> Codec:
        from retinue.models.chat.codec import ChatCodec

        codec = ChatCodec(self.name, host)
        self.native_search = codec.dialect.search_tool is not None
        return codec
