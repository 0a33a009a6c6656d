"""How the tests that run on every protocol use this one."""

import json

import pytest

from retinue.models import ChatCompletions
from tests.models import chatting
from tests.support.sdk import check

RECORDINGS = "chat-completions"
MODEL = ChatCompletions
BASE_PATH = "/v1"


def says(text):
    return chatting.says(text)


def looks(thought, signature):
    """Signed thinking, then two calls of `look`."""
    detail = {"type": "reasoning.text", "text": thought, "signature": signature}
    calls = [chatting.call_delta("look", "{}", index=n, id=f"functions.look:{n}") for n in (0, 1)]
    return chatting.whole(chatting.delta(reasoning_details=[detail]), *calls)


def half(text):
    return [chatting.delta(content=text)]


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
