"""The public class."""

from retinue.models.openai.model import OpenAIStyleModel
from retinue.models.protocols.codec import Codec


class OpenAI(OpenAIStyleModel):
    """A model behind OpenAI's Responses API, at OpenAI or elsewhere. `base_url` includes `/v1`."""

    native_search = True

    def _codec_for(self, host: str) -> Codec:
        from retinue.models.responses.codec import ResponsesCodec

        return ResponsesCodec(self.name, host)
