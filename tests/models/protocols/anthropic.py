"""Scripted Messages responses, turns against them, and checks of the requests."""

import re

import pytest

from retinue import generate
from retinue.models import Anthropic
from tests.support.sdk import check
from tests.support.server import serve, sse

RECORDINGS = "anthropic"
MODEL = Anthropic
BASE_PATH = ""


def event(kind, **fields):
    return kind, {"type": kind, **fields}


START = event("message_start", message={"usage": {"input_tokens": 7, "output_tokens": 1}})


def block(index, start, *deltas):
    return [
        event("content_block_start", index=index, content_block=start),
        *(event("content_block_delta", index=index, delta=delta) for delta in deltas),
        event("content_block_stop", index=index),
    ]


def text_block(index, text):
    return block(index, {"type": "text", "text": ""}, {"type": "text_delta", "text": text})


def ending(reason="end_turn", **fields):
    delta = {"stop_reason": reason, **fields}
    return [event("message_delta", delta=delta, usage={"output_tokens": 3}), event("message_stop")]


def says(text):
    return sse(START, *text_block(0, text), *ending())


def blocks_in(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def echo(body):
    """What a follow-up's body gives back of the response before it."""
    messages = body["messages"]
    last = max(n for n, message in enumerate(messages) if message["role"] == "assistant")
    after = [block for message in messages[last + 1 :] for block in blocks_in(message)]
    return {
        "blocks": list(map(_essence, blocks_in(messages[last]))),
        "results": [block["tool_use_id"] for block in after if block["type"] == "tool_result"],
    }


def _essence(block):
    """Recorders differ in their cache marks, and in whether they repeat a default."""
    if block["type"] == "web_search_tool_result":  # one also made the titles' punctuation ASCII
        pages = [page | {"title": re.findall(r"\w+", page["title"])} for page in block["content"]]
        block = block | {"content": pages}
    return {
        name: value
        for name, value in block.items()
        if name != "cache_control" and value not in (None, {"type": "direct"})
    }


def mend(case_name, accepted):
    """Correct, in place, the echo of a recorded follow-up that was not ideal."""
    if case_name == "tool-call":  # its recorder left out the text
        said = "I'll take a screenshot of the desktop for you."
        accepted["blocks"].insert(0, {"type": "text", "text": said})


def looks(thought, signature):
    """Signed thinking, then two calls of `look`."""
    thinking = block(0, {"type": "thinking", "thinking": thought, "signature": signature})
    first, second = (
        block(n, {"type": "tool_use", "id": f"toolu_{n}", "name": "look"}) for n in (1, 2)
    )
    return sse(START, *thinking, *first, *second, *ending("tool_use"))


def half(text):
    return [START, *text_block(0, text)]


def check_request(body):
    """Raise unless the official SDK's types allow `body`."""
    body = dict(body)
    # The SDK has dropped this field, which models before Claude 4.7 still take.
    assert isinstance(body.pop("temperature", 0), int | float)
    beta = ".beta" if "block_binding" in body.get("thinking", {}) else ""
    types = pytest.importorskip(f"anthropic.types{beta}.message_create_params")
    check(body, types.MessageCreateParamsStreaming)


async def ask(*script, input="Hi", name="claude-sonnet-4-5", model=None, **options):
    """Returns the result and the requests that it made, each checked against the SDK's types."""
    async with serve(*script) as server:
        result = await generate(MODEL(name, base_url=server.url, **(model or {})), input, **options)
    for request in server.requests:
        check_request(request.json)
    return result, server.requests


async def body_of(**options):
    return (await ask(says("{}"), **options))[1][0].json
