import copy
import json

import msgspec
import pytest

from retinue import File, Instruct, Message, ModelOptions, Text, Thinking, ToolCall, ToolResult
from retinue.messages.tools import WEB_SEARCH, ProviderTool, ToolSpec
from retinue.models import ModelRequest
from retinue.models.protocols.gemini_request import GeminiCodec
from retinue.models.protocols.schemas import gemini_schema
from tests.models.protocols.gemini import NEW, OLD, ask, body_of, calls, check_request, says, whole

PNG, PDF = File(b"png", "image/png"), File(b"pdf", "application/pdf")
PNG_PART = {"inlineData": {"mimeType": "image/png", "data": "cG5n"}}
PDF_PART = {"inlineData": {"mimeType": "application/pdf", "data": "cGRm"}}
HI = {"role": "user", "parts": [{"text": "Hi"}]}


class City(msgspec.Struct):
    name: str


def look() -> list[File]:
    """Take a picture and a scan."""
    return [PNG, PDF]


def encoded(model=NEW, **fields):
    request = ModelRequest([Message("user", (Text("Hi"),))], **fields)
    body = json.loads(msgspec.json.encode(GeminiCodec(model, "host").body(request)))
    check_request(body)
    return body


async def test_a_plain_request_has_nothing_else():
    assert await body_of(options=ModelOptions(tool_choice="none")) == {"contents": [HI]}


async def test_options_are_sent_and_extra_is_merged():
    extra = {"generationConfig": {"seed": 4}}
    options = ModelOptions(temperature=0, max_output_tokens=9, extra=extra)
    assert await body_of(system="Be brief.", options=options) == {
        "contents": [HI],
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "generationConfig": {"temperature": 0, "maxOutputTokens": 9, "seed": 4},
    }


@pytest.mark.parametrize(
    "change",
    [
        {"unknown": 1},
        {"generationConfig": {"maxTokens": 1}},
        {"generationConfig": {"thinkingConfig": {"thinkingLevel": "HUGE"}}},
        {"contents": [{"role": "user", "parts": [{"words": "Hi"}]}]},
    ],
)
def test_the_check_of_requests_can_fail(change):
    with pytest.raises((ValueError, UserWarning)):
        check_request({"contents": [HI]} | change)


@pytest.mark.parametrize(
    ("model", "amount", "expected"),
    [
        (OLD, "none", 0),
        (OLD, "medium", 8192),
        (OLD, "max", 24576),
        ("gemini-2.5-pro", "none", 128),
        ("gemini-2.5-flash-lite", 100, 512),
        (NEW, 4000, 4000),
        (NEW, "none", "MINIMAL"),
        (NEW, "max", "HIGH"),
        ("gemini-3.7-flash", "minimal", "LOW"),
        ("gemini-3-pro-preview", "medium", "HIGH"),
        ("gemini-3.1-pro-preview", "medium", "MEDIUM"),
        ("gemini-pro-latest", "minimal", "LOW"),
    ],
)
def test_reasoning_is_the_nearest_that_the_model_has(model, amount, expected):
    body = encoded(model, options=ModelOptions(reasoning=amount))
    config = body["generationConfig"]["thinkingConfig"]
    assert config.pop("includeThoughts", False) is (amount != "none")
    assert config == {"thinkingBudget" if isinstance(expected, int) else "thinkingLevel": expected}


@pytest.mark.parametrize(
    ("choice", "calling"),
    [
        ("auto", None),
        ("web_search", None),
        ("none", {"mode": "NONE"}),
        ("required", {"mode": "ANY"}),
        ("look", {"mode": "ANY", "allowedFunctionNames": ["look"]}),
    ],
)
def test_functions_mix_with_googles_own_tools(choice, calling):
    tools = [WEB_SEARCH, ToolSpec("look", "Look.", {"type": "object"}), ProviderTool("urlContext")]
    body = encoded(tools=tools, options=ModelOptions(tool_choice=choice))
    function = {"name": "look", "description": "Look.", "parametersJsonSchema": {"type": "object"}}
    hosted = [{"googleSearch": {}}, {"urlContext": {}}]
    assert body["tools"] == [{"functionDeclarations": [function]}, *hosted]
    assert body["toolConfig"].pop("functionCallingConfig", None) == calling
    assert body["toolConfig"] == {"includeServerSideToolInvocations": True}


def test_search_alone_needs_no_tool_config():
    assert encoded(tools=[WEB_SEARCH]) == {"contents": [HI], "tools": [{"googleSearch": {}}]}


@pytest.mark.parametrize(
    ("model", "tools", "choice", "is_native"),
    [
        (OLD, [], None, True),
        (OLD, [look], None, False),
        (NEW, [look], None, True),
        (NEW, [look], "required", False),
    ],
)
async def test_typed_output_is_native_where_the_model_allows(model, tools, choice, is_native):
    options = ModelOptions(tool_choice=choice)
    answer = says('{"name": "Oslo"}')
    result, [body] = await ask(answer, model=model, tools=tools, output=City, options=options)
    assert result.response == City("Oslo")
    if is_native:
        assert body["generationConfig"]["responseMimeType"] == "application/json"
        assert body["generationConfig"]["responseJsonSchema"]["required"] == ["name"]
    else:
        assert "generationConfig" not in body
        assert '"required":["name"]' in body["systemInstruction"]["parts"][0]["text"]


async def test_files_in_a_prompt_are_inline():
    body = await body_of(input=Instruct("Hi", files=[PNG, PDF, File(b"a,b", "text/csv")]))
    parts = body["contents"][0]["parts"]
    assert sorted(parts, key=str) == [PDF_PART, PNG_PART, {"text": "Hi"}, {"text": "a,b"}]


async def test_a_tools_files_go_inside_its_result_or_for_older_models_after_it():
    script = whole(calls("look"), calls("look")), says("Nice")
    _, [_, new] = await ask(*script, tools=[look])
    inside = [part["functionResponse"]["parts"] for part in new["contents"][-1]["parts"]]
    assert inside == [[PNG_PART, PDF_PART]] * 2
    _, [_, old] = await ask(*script, tools=[look], model=OLD)
    *_, results, files = old["contents"]
    assert not any("parts" in part["functionResponse"] for part in results["parts"])
    assert [part for part in files["parts"] if "text" not in part] == [PNG_PART, PDF_PART] * 2


@pytest.mark.parametrize(
    ("model", "mark"), [(OLD, None), (NEW, "skip_thought_signature_validator")]
)
async def test_an_untidy_foreign_history_is_made_acceptable(model, mark):
    native = {"signature": "foreign", "part": {"foreign": 1}}
    first = ToolCall("1", "look up", {}, wire_id="foreign", native=native)
    said = (Thinking("foreign", native), Text("", native), first, ToolCall("2", "look", {}))
    history = [
        Message("assistant", ()),
        Message("assistant", said, "anthropic@host"),
        Message("tool", (ToolResult("2", "look", ""),)),
        Message("tool", (ToolResult("1", "look up", "No", is_error=True),)),
        Message("user", (Text(" "),)),
    ]
    body = await body_of(history=history, model=model)
    assert "foreign" not in json.dumps(body)
    _, answer, results, question = (content["parts"] for content in body["contents"])
    assert [part.get("thoughtSignature") for part in answer] == [None, mark, None]
    responses = [part["functionResponse"]["response"] for part in results]
    assert responses == [{"error": "No"}, {"output": ""}]
    assert question[-1] == {"text": "Hi"}


TEXT, REF = {"type": "string"}, {"$ref": "#/$defs/A"}


@pytest.mark.parametrize(
    ("given", "adapted"),
    [
        ({"const": "a"}, {"enum": ["a"], "type": "string"}),
        ({"enum": [True]}, {"type": "boolean", "description": '{"enum":[true]}'}),
        (TEXT | {"pattern": "a+"}, TEXT | {"description": '{"pattern":"a+"}'}),
        (REF | {"description": "An A."}, {"anyOf": [REF], "description": "An A."}),
        ({"oneOf": [REF, TEXT], "discriminator": {}}, {"anyOf": [REF, TEXT]}),
        ({"allOf": [{"$ref": "#/definitions/A"}]}, {"anyOf": [REF]}),
        ({"items": [TEXT, True]}, {"prefixItems": [TEXT, {}]}),
        ({"additionalProperties": TEXT | {"$comment": ""}}, {"additionalProperties": TEXT}),
    ],
)
def test_a_schema_is_rewritten_in_geminis_subset(given, adapted):
    schema = {"$schema": "", "properties": {"pattern": given}, "definitions": {"A": TEXT}}
    before = copy.deepcopy(schema)
    assert gemini_schema(schema) == {"properties": {"pattern": adapted}, "$defs": {"A": TEXT}}
    assert schema == before


class Tree(msgspec.Struct):
    label: str
    branches: "list[Tree]"


def plant(tree: Tree) -> None:
    """Plant a tree."""


async def test_only_the_property_that_closes_a_cycle_becomes_optional():
    [tool] = (await body_of(tools=[plant]))["tools"][0]["functionDeclarations"]
    schema = tool["parametersJsonSchema"]
    assert (schema["required"], schema["$defs"]["Tree"]["required"]) == (["tree"], ["label"])
    assert 'Always include "branches"' in schema["$defs"]["Tree"]["description"]
