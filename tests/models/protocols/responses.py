"""Scripted Responses responses, turns against them, and checks of the requests."""

import json
from unittest.mock import ANY

import pytest

from retinue import Agent, Supervisor
from retinue.models import OpenAI
from tests.support.sdk import check
from tests.support.server import serve, sse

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


SEALED = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
SEARCH = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search"},
}


def call(n, arguments="{}"):
    ids = {"id": f"fc_{n}", "call_id": f"call_{n}"}
    return {"type": "function_call", **ids, "name": "look", "arguments": arguments}


def done(*items):
    return [event("output_item.done", output_index=n, item=item) for n, item in enumerate(items)]


def whole(*items):
    return sse(*done(*items), ending())


async def ask(*script, input="Hi", name="gpt-5", output=None, **options):
    """Returns the result, the bodies of the requests, which the SDK accepts, and the events."""
    events = []
    async with serve(*script) as server, Supervisor(on_event=events.append) as s:
        agent = s.spawn(Agent(MODEL(name, base_url=f"{server.url}/v1"), **options))
        result = await agent.ask(input, output=output)
    bodies = [request.json for request in server.requests]
    for body in bodies:
        check_request(body)
    return result, bodies, events
