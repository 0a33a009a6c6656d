"""Whose key goes to a server that speaks one of OpenAI's protocols."""

from urllib.parse import SplitResult

from retinue.models.http.endpoint import Vendor, find_key
from retinue.models.http.model import HTTPModel

OPENAI = Vendor("https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL")
OPENROUTER = Vendor("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY")
OLLAMA = Vendor("https://ollama.com/v1", "OLLAMA_API_KEY")
OLLAMA_PORT = 11434


class OpenAIStyleModel(HTTPModel):
    _vendor = OPENAI
    _provider = "openai"

    def _find_key(self, given: str | None, base: SplitResult) -> str:
        return find_key(given, _vendor_at(base), base)


def _vendor_at(base: SplitResult) -> Vendor:
    """OpenAI's key must not go to the vendors that have a variable of their own."""
    if base.hostname == "openrouter.ai":
        return OPENROUTER
    return OLLAMA if base.hostname == "ollama.com" or base.port == OLLAMA_PORT else OPENAI
