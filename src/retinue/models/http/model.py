"""What the models of all protocols share: their options, and the attempts at a request."""

import os
import re
from abc import abstractmethod
from collections.abc import Mapping
from itertools import count
from typing import Any, ClassVar, TypedDict
from urllib.parse import SplitResult, urlsplit
from weakref import WeakKeyDictionary

import msgspec
import trio

from retinue.checks import check_amount, check_count, check_type, invalid, json_object
from retinue.messages.failures import ModelFailure
from retinue.messages.parts import Text, Thinking
from retinue.messages.text import to_json
from retinue.messages.usage import Usage
from retinue.models.http import endpoint
from retinue.models.http.gate import Gate
from retinue.models.http.retry import MAX_RETRY_AFTER, Setback
from retinue.models.model import Model, ModelOutcome, ModelRequest, ModelResponse, ModelStream
from retinue.models.prices import Price, cost_at, listed_price
from retinue.models.protocols.codec import Codec, schema_in_words
from retinue.models.protocols.think_tags import CLOSING, sorted_parts, was_opened
from retinue.models.wire.extra import merged

_HEADERS = {
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "retinue",
}

_ABOUT_SCHEMA = re.compile(
    r"response.?format|json.?(schema|mode)|text\.format|structured output", re.IGNORECASE
)
_NO_SUCH_MODEL = re.compile("model_(not_found|decommissioned)")
_MAX_REFUSED_SCHEMAS = 256


class HTTPOptions(TypedDict, total=False):
    """The keyword arguments of `HTTPModel`, for a subclass that adds its own."""

    api_key: str | None
    base_url: str | None
    retries: int
    max_concurrency: int | None
    price: Price | None
    headers: Mapping[str, str] | None
    timeout: float
    proxy: str | None
    ca_bundle: str | os.PathLike[str] | None


class HTTPModel(Model):
    """A model behind a streaming HTTP API. A subclass gives its vendor and its codec."""

    _vendor: ClassVar[endpoint.Vendor]
    _caches_for_an_hour = False
    _only_reads = True

    def __init__(
        self,
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        retries: int = 3,
        max_concurrency: int | None = None,
        price: Price | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        proxy: str | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
    ) -> None:
        """`api_key` and `base_url` default to the vendor's variables; `api_key=""` sends no key.
        The vendor's key goes only to its own address, or to the one in its variable.

        `retries` counts the attempts after the first. `max_concurrency` limits this object's
        requests in flight. `timeout` is how many seconds the server may stay silent. `proxy` is a
        URL, and `ca_bundle` a file of PEM certificates.
        """
        check_type("model", model, str)
        if not model.strip():
            raise invalid("model is empty. Give the provider's name for the model.")
        if not model.strip().isprintable():
            raise invalid(f"A model's name must be printable text, not {model!r}.")
        check_count("retries", retries, least=0)
        check_amount("timeout", timeout, zero=False)
        if max_concurrency is not None:
            check_count("max_concurrency", max_concurrency)
        if price is not None:
            check_type("price", price, Price)
        self.name = model.strip()
        self.price = price
        self._retries = retries
        self._max_concurrency = max_concurrency
        self._gates: WeakKeyDictionary[trio.lowlevel.TrioToken, Gate] = WeakKeyDictionary()

        base = endpoint.find_base_url(base_url, self._vendor)
        self._codec = self._codec_for(base.hostname or "")
        vendor = self._vendor_at(base)
        key = endpoint.find_key(api_key, vendor, base)
        sent = {**_HEADERS, **self._codec.headers(key), **endpoint.checked_headers(headers or {})}
        has_key = key or endpoint.secrets_of(sent)
        self._key_advice = None if has_key else endpoint.key_advice(vendor, base)
        self._refused_schemas: set[str] = set()
        # A model's maker sends its thinking apart, so any tags in its text belong to the answer.
        self._may_tag_thinking = not (vendor.makes_models and vendor.owns(base))
        self._opens_thinking = False
        self._endpoint = endpoint.Endpoint(
            url=endpoint.below(base, self._codec.path),
            host=base.netloc,
            headers=sent,
            route=endpoint.find_route(base, proxy, ca_bundle),
            timeout=timeout,
            secrets=endpoint.secrets_of(sent, base.geturl(), proxy),
        )

    @abstractmethod
    def _codec_for(self, host: str) -> Codec:
        """Import the codec here, so that a program loads only the protocols that it uses."""

    def _vendor_at(self, base: SplitResult) -> endpoint.Vendor:
        """Whose variable may hold the key for this address."""
        return self._vendor

    @property
    def _server(self) -> dict[str, Any]:
        url = urlsplit(self._endpoint.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        return {"server.address": url.hostname, "server.port": port}

    def _cost(self, usage: Usage) -> float | None:
        price = self.price or listed_price(
            self._endpoint.url, self.name, usage.input_tokens, hour_cache=self._caches_for_an_hour
        )
        return None if price is None else cost_at(price, usage)

    async def respond(self, request: ModelRequest, stream: ModelStream) -> ModelOutcome:
        if stream._refusal is not None:
            raise stream._refusal
        schema = request.output_schema
        if (
            schema is not None
            and self._refused_schemas
            and to_json(schema) in self._refused_schemas
        ):
            request = schema_in_words(request)
        reply = await self._send(request, stream)
        if isinstance(reply, ModelFailure) and self._refuses_schema(request, reply):
            stream._retrying(reply, 0.0)
            request = schema_in_words(request)
            reply = await self._send(request, stream)
            if type(reply) is ModelResponse and len(self._refused_schemas) < _MAX_REFUSED_SCHEMAS:
                self._refused_schemas.add(to_json(schema))
        if isinstance(reply, ModelFailure):
            return self._advised(reply)
        if isinstance(reply, ModelResponse):
            stream._measure(request, reply)
            if self._may_tag_thinking:
                return self._without_tags(reply, stream)
        return reply

    @staticmethod
    def _refuses_schema(request: ModelRequest, failure: ModelFailure) -> bool:
        """DeepSeek takes no schema, and Groq takes one only for some of its models."""
        is_asked = request.output_schema is not None and failure.status in (400, 422)
        return is_asked and bool(_ABOUT_SCHEMA.search(f"{failure.message} {failure.raw}"))

    def _advised(self, failure: ModelFailure) -> ModelFailure:
        """The failure with the way out, where the provider's own words may not tell it."""
        if failure.status in (401, 403) and self._key_advice:
            advice = f"No API key was sent. {self._key_advice}"
        elif failure.status == 404 or _NO_SUCH_MODEL.search(str(failure.raw)):
            advice = (
                f"The model {self.name!r} may be retired. Check its name against the provider's "
                "list, and the server's address."
            )
        else:
            return failure
        return msgspec.structs.replace(failure, message=f"{failure.message} ({advice})")

    def _without_tags(self, reply: ModelResponse, stream: ModelStream) -> ModelResponse:
        """Take tagged thinking out of the answer, and note whether the server opened the tag."""
        text = "".join([part.text for part in reply.parts if type(part) is Text])
        assumed = stream._end_sorting()
        if not assumed and "think>" not in text:
            return reply
        if assumed:
            opened = CLOSING in text or reply.finish == "max-output"
        else:
            opened = was_opened(text) and Thinking not in map(type, reply.parts)
        self._opens_thinking = opened
        parts = sorted_parts(reply.parts, opened=opened)
        if assumed and not opened:  # What was shown as thinking was the answer after all.
            stream.text("".join([part.text for part in parts if type(part) is Text]))
        return ModelResponse(parts, reply.finish, reply.origin)

    async def _send(self, request: ModelRequest, stream: ModelStream) -> ModelOutcome:
        body = self._encode(request)
        for retried in count():
            outcome = await self._attempt(body, stream)
            if not isinstance(outcome, Setback):
                return outcome
            failure = outcome.public_failure()
            delay = outcome.delay(retried)
            if delay is None or retried == self._retries or not stream._may_retry():
                break
            stream._retrying(failure, delay)
            await trio.sleep(delay)
        return failure

    def _encode(self, request: ModelRequest) -> bytes:
        body = self._codec.body(request)
        if extra := request.options.extra:
            body = merged(body, json_object("extra", extra))
        return msgspec.json.encode(body)

    async def _attempt(self, body: bytes, stream: ModelStream) -> ModelOutcome | Setback:
        from retinue.models.http.exchange import exchange  # imports httpx2, which is slow

        async with self._gate() as gate:
            if self._may_tag_thinking:
                stream._sort(opened=self._opens_thinking)
            outcome = await exchange(self._endpoint, self._codec, body, stream)
            # Pause before giving up the place, or the next in line would slip through.
            if isinstance(outcome, Setback) and 0 < (wait := outcome.wait or 0) <= MAX_RETRY_AFTER:
                gate.pause(wait)
            return outcome

    def _gate(self) -> Gate:
        """Clocks and waiting tasks belong to one `trio.run`, and a model may outlive it."""
        run = trio.lowlevel.current_trio_token()
        if run not in self._gates:
            self._gates[run] = Gate(self._max_concurrency)
        return self._gates[run]
