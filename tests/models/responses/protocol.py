"""How the tests that run on every protocol use this one."""

import json
from unittest.mock import ANY

import pytest

from retinue.models import OpenAI
from tests.support.sdk import check
from tests.support.server import sse

RECORDINGS = "openai-responses"
MODEL = OpenAI
BASE_PATH = "/v1"

USAGE = {"input_tokens": 7, "output_tokens": 3}


def event(name, **fields):
    return f"response.{name}", {"type": f"response.{name}", **fields}


def ending(name="completed", **response):
    return event(name, response={"status": name, "usage": USAGE, **response})


def message(text, annotations=(), **fields):
    block = {"type": "output_text", "text": text, "annotations": list(annotations)}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return {**item, "content": [block], **fields}


def says(text):
    return sse(
        event("output_text.delta", output_index=0, delta=text),
        event("output_item.done", output_index=0, item=message(text)),
        ending(),
    )


def looks(thought, signature):
    """Signed thinking, then two calls of `look`."""
    summary = [{"type": "summary_text", "text": thought}]
    reasoning = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": summary,
        "encrypted_content": signature,
    }
    call = {"type": "function_call", "name": "look", "arguments": "{}"}
    calls = [call | {"id": f"fc_{n}", "call_id": f"call_{n}"} for n in (0, 1)]
    return sse(ending(output=[reasoning, *calls]))


def half(text):
    return [event("output_text.delta", output_index=0, delta=text)]


def check_request(body):
    types = pytest.importorskip("openai.types.responses.response_create_params")
    check(body, types.ResponseCreateParamsStreaming)


def echo(body):
    """What a follow-up's body gives back of the response before it."""

    def of(kind):
        return [item for item in body["input"] if item.get("type") == kind]

    return {
        "order": [item["type"] for item in body["input"] if "type" in item],
        "reasoning": [item["encrypted_content"] for item in of("reasoning")],
        "messages": [
            (item["id"], item.get("phase"), block["text"], block["annotations"])
            for item in of("message")
            for block in item["content"]
        ],
        "searches": [(item["id"], item["action"]["query"]) for item in of("web_search_call")],
        "calls": [
            (item["call_id"], item["name"], json.loads(item["arguments"]))
            for item in of("function_call")
        ],
        "results": [item["call_id"] for item in of("function_call_output")],
    }


def mend(case_name, accepted):
    """Correct, in place, the echo of a recorded follow-up that was not ideal."""
    if case_name == "reasoning-summary-tool-call":  # its client left the reasoning out
        accepted["order"].insert(0, "reasoning")
        accepted["reasoning"] = [ANY]
    if case_name == "commentary-then-tool":  # its recorder straightened the quotes
        [(item_id, phase, text, annotations)] = accepted["messages"]
        curled = text.replace("'", "\u2019").replace('"', "\u201c", 1).replace('"', "\u201d")
        accepted["messages"] = [(item_id, phase, curled, annotations)]
