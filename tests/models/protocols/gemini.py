"""Scripted Gemini responses, turns against them, and checks of the requests."""

import json
import re
from base64 import b64decode

import pytest

from retinue import Agent, Supervisor
from retinue.models import Gemini
from tests.support.server import serve, sse

RECORDINGS = "gemini"
MODEL = Gemini
BASE_PATH = ""

USAGE = {"promptTokenCount": 7, "candidatesTokenCount": 3}


def chunk(*parts, finish=None, **fields):
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish, **fields}
    return {"candidates": [candidate], "usageMetadata": USAGE}


def whole(*parts):
    return sse(*map(chunk, parts), chunk({"text": ""}, finish="STOP"))


def says(text):
    return whole({"text": text})


def looks(thought, signature):
    """Signed thinking, then two calls of `look`."""
    call = {"functionCall": {"name": "look"}}
    return whole({"text": thought, "thought": True}, call | {"thoughtSignature": signature}, call)


def half(text):
    return [chunk({"text": text})]


def check_request(body):
    """Raise unless Google's SDK knows every key and value, and the turns are in a legal order."""
    types = pytest.importorskip("google.genai.types")
    pydantic = pytest.importorskip("pydantic")

    class Request(pydantic.BaseModel, extra="forbid"):
        contents: list[types.Content]
        systemInstruction: types.Content | None = None
        tools: list[types.Tool] | None = None
        toolConfig: types.ToolConfig | None = None
        generationConfig: types.GenerationConfig | None = None

    # The SDK only warns of an unknown enum value, and warnings are errors here.
    contents = Request.model_validate_json(json.dumps(body)).contents
    assert contents[0].role == contents[-1].role == "user"
    calls, role = [], None
    for content in contents:
        assert content.parts
        assert (role, content.role) in {(None, "user"), ("user", "user")} or role != content.role
        assert all(part.text != "" or part.thought_signature for part in content.parts)
        results = [part.function_response for part in content.parts if part.function_response]
        assert [(result.id, result.name) for result in results] == calls
        made = [part.function_call for part in content.parts if part.function_call]
        calls, role = [(call.id, call.name) for call in made], content.role


def echo(body):
    """What a follow-up's body gives back of the response before it."""
    contents = body["contents"]
    at = max(i for i, content in enumerate(contents) if content["role"] == "model")
    parts = contents[at]["parts"]
    calls = [part["functionCall"] for part in parts if "functionCall" in part]
    results = [p["functionResponse"] for p in contents[at + 1]["parts"] if "functionResponse" in p]
    return {
        "text": "".join(part.get("text", "") for part in parts if not part.get("thought")),
        "calls": [(_issued(call.get("id")), call["name"], call["args"]) for call in calls],
        "results": [(_issued(result.get("id")), result["name"]) for result in results],
        "signatures": [
            (part.get("functionCall", {}).get("name"), _decoded(part["thoughtSignature"]))
            for part in parts
            if "thoughtSignature" in part
        ],
    }


def _decoded(signature):
    """Recorders use either alphabet of base64."""
    return b64decode(signature.replace("-", "+").replace("_", "/"))


def _issued(wire_id):
    """Gemini's ids have eight characters. Where it gave none, each client makes up its own."""
    return wire_id if re.fullmatch(r"\w{8}", wire_id or "") else None


OLD, NEW = "gemini-2.5-flash", "gemini-3-flash-preview"


async def ask(*script, model=NEW, input="Hi", output=None, retries=0, **options):
    """Returns the result, and the bodies of the requests."""
    async with serve(*script) as server, Supervisor() as s:
        agent = s.spawn(Agent(MODEL(model, base_url=server.url, retries=retries), **options))
        result = await agent.ask(input, output=output)
    bodies = [request.json for request in server.requests]
    for body in bodies:
        check_request(body)
    return result, bodies


async def body_of(**options):
    return (await ask(says("{}"), **options))[1][0]


def calls(name, signature=None, **fields):
    signed = {"thoughtSignature": signature} if signature else {}
    return {"functionCall": {"name": name, **fields}, **signed}
