"""The public class."""

import os
from urllib.parse import SplitResult

from retinue.models.http.endpoint import Vendor
from retinue.models.http.model import HTTPModel
from retinue.models.protocols.codec import Codec

GEMINI = Vendor(
    "https://generativelanguage.googleapis.com", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"
)
GOOGLE = GEMINI._replace(key_variable="GOOGLE_API_KEY")


class Gemini(HTTPModel):
    """A model of Google's Gemini API. `base_url` includes no version."""

    native_search = True
    _vendor = GEMINI
    _provider = "gcp.gemini"

    def _codec_for(self, host: str) -> Codec:
        from retinue.models.gemini.codec import GeminiCodec

        return GeminiCodec(self.name, host)

    def _vendor_at(self, base: SplitResult) -> Vendor:
        """As in Google's SDK, `GOOGLE_API_KEY` wins if both variables are set."""
        has_google_key = os.environ.get(GOOGLE.key_variable, "").strip()
        return GOOGLE if has_google_key else GEMINI
