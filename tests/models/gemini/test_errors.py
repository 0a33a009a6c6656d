import pytest

from retinue import generate
from tests.models.gemini.asking import NEW, ask
from tests.models.gemini.protocol import MODEL, chunk, says
from tests.support.server import Response, json_response, serve, sse

DELAY = {"retryDelay": "0.05s"}


def error(code, status, *details, message="No"):
    return {"error": {"code": code, "message": message, "status": status, "details": details}}


def http(code, *fields, **options):
    return json_response(code, error(code, *fields, **options))


def quota(name):
    return {"violations": [{"quotaId": f"GenerateRequests{name}PerProjectPerModel"}]}


@pytest.mark.parametrize(
    ("response", "kind", "attempts"),
    [
        (http(401, "UNAUTHENTICATED"), "authentication", 1),
        (http(400, "INVALID_ARGUMENT", {"reason": "API_KEY_INVALID"}), "authentication", 1),
        (http(403, "PERMISSION_DENIED"), "PERMISSION_DENIED", 1),
        (http(429, "RESOURCE_EXHAUSTED", quota("PerDay"), DELAY), "RESOURCE_EXHAUSTED", 1),
        (http(429, "RESOURCE_EXHAUSTED", message="Over the spending cap"), "RESOURCE_EXHAUSTED", 1),
        (http(429, "RESOURCE_EXHAUSTED", quota("PerMinute")), "RESOURCE_EXHAUSTED", 2),
        (http(500, "INTERNAL", None, {"retryDelay": {}, "violations": 3}), "INTERNAL", 2),
        (json_response(503, [error(503, "UNAVAILABLE")]), "UNAVAILABLE", 2),
        (Response(b"<html>", 502, "text/html"), None, 2),
        (sse(error(503, "UNAVAILABLE")), "UNAVAILABLE", 2),
        (sse(error(400, "INVALID_ARGUMENT")), "INVALID_ARGUMENT", 1),
        (sse(chunk(finish="MALFORMED_FUNCTION_CALL")), "MALFORMED_FUNCTION_CALL", 2),
        (sse(chunk(finish="MISSING_THOUGHT_SIGNATURE")), "MISSING_THOUGHT_SIGNATURE", 1),
    ],
)
async def test_only_what_may_pass_is_retried(short_backoff, response, kind, attempts):
    result, bodies = await ask(response, retries=1)
    assert (result.error.type, len(bodies)) == (kind, attempts)
    assert result.error.status == (None if response.status == 200 else response.status)


async def test_the_delay_in_the_body_is_honoured(short_backoff):
    async with serve(http(429, "RESOURCE_EXHAUSTED", DELAY), says("Hello")) as server:
        assert (await generate(MODEL(NEW, base_url=server.url), "Hi")).ok
    first, second = server.requests
    assert second.time - first.time >= 0.05
