"""The public class, and its codec."""

import os
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, Unpack

from retinue.checks import invalid
from retinue.models.anthropic import errors
from retinue.models.anthropic.decoder import MessagesDecoder
from retinue.models.anthropic.dialect import Dialect
from retinue.models.anthropic.request import encode_request
from retinue.models.anthropic.thinking import BINDING_BETA
from retinue.models.chat.errors import read_failure
from retinue.models.http.endpoint import Vendor, checked_headers
from retinue.models.http.model import HTTPModel
from retinue.models.model import ModelRequest
from retinue.models.stream import ModelStream
from retinue.models.wire.codec import Codec


class HTTPOptions(TypedDict, total=False):
    """The keyword arguments of `HTTPModel`, for a subclass that adds its own."""

    api_key: str | None
    base_url: str | None
    retries: int
    max_concurrency: int | None
    headers: Mapping[str, str] | None
    timeout: float
    proxy: str | None
    ca_bundle: str | os.PathLike[str] | None


class Anthropic(HTTPModel):
    """A model at Anthropic, or at any server that speaks Messages. `base_url` has no version."""

    _vendor = Vendor("https://api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")
    native_search = True

    def __init__(
        self, model: str, *, cache: bool | Literal["1h"] = True, **options: Unpack[HTTPOptions]
    ) -> None:
        """`cache` keeps prompts at the provider for five minutes, for an hour, or not at all."""
        if not isinstance(cache, bool) and cache != "1h":
            raise invalid(f"cache must be True, False or '1h', not {cache!r}.")
        self._cache = cache
        # The user's betas join ours, where any other header would replace.
        headers = options["headers"] = checked_headers(options.get("headers") or {})
        self._betas = headers.pop("anthropic-beta", "")
        super().__init__(model, **options)

    def _codec_for(self, host: str) -> Codec:
        return MessagesCodec(Dialect.of(self.name, host), self._cache, self._betas)


class MessagesCodec:
    path = "/v1/messages"
    failure = staticmethod(read_failure)
    retry_after = staticmethod(errors.retry_after)

    def __init__(self, dialect: Dialect, cache: bool | str, betas: str) -> None:
        self._dialect = dialect
        self._cache = cache
        self._betas = [betas, BINDING_BETA if dialect.binds_thinking else ""]

    def headers(self, key: str) -> dict[str, str]:
        headers = {
            "x-api-key": key,
            "anthropic-version": "2023-06-01",
            "anthropic-beta": ",".join(filter(None, self._betas)),
        }
        return {name: value for name, value in headers.items() if value}

    def body(self, request: ModelRequest) -> dict[str, Any]:
        return encode_request(request, self._dialect, self._cache)

    def decoder(self, stream: ModelStream) -> MessagesDecoder:
        return MessagesDecoder(stream, self._dialect.origin)
