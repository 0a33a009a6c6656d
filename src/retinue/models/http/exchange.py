"""One attempt: a request goes out, and whatever happens comes back as a value."""

import ssl
from contextlib import aclosing

import httpx2

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.models.http.body import read_error, read_events
from retinue.models.http.connections import Connections
from retinue.models.http.endpoint import Endpoint
from retinue.models.http.retry import Setback, asked_wait
from retinue.models.model import ModelOutcome, ModelStream
from retinue.models.protocols.codec import Codec, Decoder

CONNECT_SECONDS = 30.0


async def exchange(
    endpoint: Endpoint, codec: Codec, body: bytes, stream: ModelStream
) -> ModelOutcome | Setback:
    try:
        with stream._service(Connections).client(endpoint.route) as client:
            sent = client.send(_request(endpoint, body), stream=True)
            async with aclosing(await sent) as response:
                if not response.is_success or _media_type(response) != "text/event-stream":
                    return await _rejected(endpoint, codec, response)
                reply = await _read_reply(response, codec.decoder(stream))
    except (httpx2.RequestError, httpx2.InvalidURL, OSError) as error:
        return _disconnected(endpoint, error)
    except ValueError as error:
        message = f"The response from {endpoint.host} cannot be read: {error}."
        return Setback(ModelFailure(message, "invalid_response"))
    if reply is None:
        message = f"The stream from {endpoint.host} ended before the answer was complete."
        return Setback(ModelFailure(message, "incomplete_stream"), wait=0)
    return Setback(reply, codec.retry_after(reply)) if isinstance(reply, ModelFailure) else reply


def _request(endpoint: Endpoint, body: bytes) -> httpx2.Request:
    timeout = httpx2.Timeout(endpoint.timeout, connect=min(endpoint.timeout, CONNECT_SECONDS))
    extensions = {"timeout": timeout.as_dict()}
    return httpx2.Request(
        "POST", endpoint.url, headers=endpoint.headers, content=body, extensions=extensions
    )


def _media_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()


async def _read_reply(response: httpx2.Response, decoder: Decoder) -> ModelOutcome | None:
    try:
        await read_events(response, decoder)
    except httpx2.TransportError:
        if decoder.reply() is None:  # a connection lost after a whole answer does no harm
            raise
    return decoder.reply()


async def _rejected(
    endpoint: Endpoint, codec: Codec, response: httpx2.Response
) -> Setback | RefusalFailure:
    """The response is an error, or is no stream."""
    body = await read_error(response)
    if not response.is_success:
        failure = codec.failure(response.status_code, body)
    elif isinstance(body, dict) and body.get("error"):
        failure = codec.failure(None, body)
    else:
        message = (
            f"{endpoint.host} answered with {_media_type(response) or 'no content type'}, not an "
            "event stream. Check base_url, and that the server can stream."
        )
        return Setback(ModelFailure(message, "invalid_response", raw=body))
    if isinstance(failure, RefusalFailure):
        return failure
    is_final = response.headers.get("x-should-retry") == "false"
    wait = None if is_final else codec.retry_after(failure)
    return Setback(failure, None if wait is None else max(wait, asked_wait(response.headers)))


def _disconnected(endpoint: Endpoint, error: Exception) -> Setback:
    if isinstance(error, httpx2.TimeoutException):
        waited = endpoint.timeout
        if isinstance(error, httpx2.ConnectTimeout):
            waited = min(waited, CONNECT_SECONDS)
        message = f"{endpoint.host} was silent for {waited:g} seconds."
        return Setback(ModelFailure(message, "timeout"), wait=0)
    causes = _causes(error)
    reason = next(filter(None, map(str, causes)), type(error).__name__)
    failure = ModelFailure(f"The connection to {endpoint.host} failed: {reason}", "connection")
    lasting = (ssl.SSLCertVerificationError, httpx2.InvalidURL, httpx2.UnsupportedProtocol)
    return Setback(failure, None if any(isinstance(cause, lasting) for cause in causes) else 0)


def _causes(error: BaseException) -> list[BaseException]:
    """httpx2 wraps trio's errors, which wrap the one that has a message."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
