"""The public class."""

from typing import Literal, Unpack

from retinue.checks import invalid, shown
from retinue.models.http.endpoint import Vendor, checked_headers
from retinue.models.http.model import HTTPModel, HTTPOptions
from retinue.models.protocols.codec import Codec


class Anthropic(HTTPModel):
    """A model at Anthropic, or at any server that speaks Messages. `base_url` has no version."""

    _vendor = Vendor("https://api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")
    _provider = "anthropic"
    native_search = True

    def __init__(
        self, model: str, *, cache: bool | Literal["1h"] = True, **options: Unpack[HTTPOptions]
    ) -> None:
        """`cache` keeps prompts at the provider for five minutes, for an hour, or not at all."""
        if not isinstance(cache, bool) and cache != "1h":
            raise invalid(f"cache must be True, False or '1h', not {shown(cache)}.")
        self._cache = cache
        self._caches_for_an_hour = cache == "1h"
        # The user's betas join ours, where any other header would replace.
        headers = options["headers"] = checked_headers(options.get("headers") or {})
        self._betas = headers.pop("anthropic-beta", "")
        super().__init__(model, **options)

    def _codec_for(self, host: str) -> Codec:
        from retinue.models.anthropic.codec import MessagesCodec

        return MessagesCodec(self.name, host, self._cache, self._betas)
