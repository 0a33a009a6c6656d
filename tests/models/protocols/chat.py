"""Scripted Chat Completions responses, turns against them, and checks of the requests."""

import json

import pytest

from retinue import generate
from retinue.models import ChatCompletions
from tests.support.sdk import check
from tests.support.server import serve, sse

RECORDINGS = "chat-completions"
MODEL = ChatCompletions
BASE_PATH = "/v1"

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


def looks(thought, signature):
    """Signed thinking, then two calls of `look`."""
    detail = {"type": "reasoning.text", "text": thought, "signature": signature}
    calls = [call_delta("look", "{}", index=n, id=f"functions.look:{n}") for n in (0, 1)]
    return whole(delta(reasoning_details=[detail]), *calls)


def half(text):
    return [delta(content=text)]


def check_request(body):
    types = pytest.importorskip("openai.types.chat.completion_create_params")
    check(body, types.CompletionCreateParamsStreaming)


def echo(body):
    """What a follow-up's body gives back of the response before it."""
    message = [message for message in body["messages"] if message["role"] == "assistant"][-1]
    calls = message["tool_calls"]
    return {
        "calls": [
            (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in calls
        ],
        "results": [result["tool_call_id"] for result in body["messages"][-len(calls) :]],
        "reasoning": message.get("reasoning") or message.get("reasoning_content"),
        "field": next((f for f in ("reasoning", "reasoning_content") if f in message), None),
        "details": message.get("reasoning_details"),
    }


def mend(case_name, accepted):
    """Correct, in place, the echo of a recorded follow-up that was not ideal."""
    if case_name == "openrouter-reasoning-details":  # its recorder lost the first fragment
        accepted["details"][0]["text"] = "The" + accepted["details"][0]["text"]
