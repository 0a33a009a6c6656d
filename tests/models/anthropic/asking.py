"""One turn against a scripted Messages server."""

from retinue import generate
from tests.models.anthropic.protocol import MODEL, check_request, says
from tests.support.server import serve


async def ask(*script, input="Hi", name="claude-sonnet-4-5", model=None, **options):
    """Returns the result and the requests that it made, each checked against the SDK's types."""
    async with serve(*script) as server:
        result = await generate(MODEL(name, base_url=server.url, **(model or {})), input, **options)
    for request in server.requests:
        check_request(request.json)
    return result, server.requests


async def body_of(**options):
    return (await ask(says("{}"), **options))[1][0].json
