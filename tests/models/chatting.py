"""Chat Completions responses, in few words."""

from retinue import generate
from retinue.models import ChatCompletions
from tests.support.server import serve, sse

USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def call_delta(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def whole(*events, **options):
    return sse(*events, delta("stop"), USAGE, "[DONE]", **options)


def says(text, **options):
    return whole(delta(content=text), **options)


def model_at(server, name="small", **options):
    return ChatCompletions(name, base_url=f"{server.url}/v1", **options)


async def ask(*script, input="Hi", model=None, **options):
    """One turn against `script`. Returns the result and the requests that it made."""
    async with serve(*script) as server:
        result = await generate(model_at(server, **(model or {})), input, **options)
    return result, server.requests
