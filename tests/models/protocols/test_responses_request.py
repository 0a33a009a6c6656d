import msgspec
import pytest

from retinue import File, Instruct, Message, ModelOptions, ProviderTool, Text, generate, web_search
from tests.models.protocols.responses import (
    MODEL,
    SEALED,
    SEARCH,
    ask,
    call,
    check_request,
    message,
    says,
    whole,
)
from tests.models.protocols.test_chat_request import FOREIGN, PNG, City
from tests.support.server import serve

PDF = File(b"pdf", "application/pdf")
BLOCKS = [
    {"type": "input_image", "image_url": "data:image/png;base64,cG5n", "detail": "auto"},
    {"type": "input_file", "filename": "file.pdf", "file_data": "data:application/pdf;base64,cGRm"},
]
ENCRYPTED = {"include": ["reasoning.encrypted_content"]}


def look() -> list[File]:
    """Take a picture."""
    return [PNG, PDF]


async def body_of(**options):
    return (await ask(says("{}"), **options))[1][0]


async def test_a_plain_request_is_stateless_and_has_nothing_else():
    assert await body_of(name="gpt-4o", system="Be brief.") == {
        "model": "gpt-4o",
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "store": False,
    }


@pytest.mark.parametrize(
    ("name", "amount", "expected"),
    [
        ("gpt-5-mini", None, ENCRYPTED),
        ("o3", 4000, ENCRYPTED | {"reasoning": {"effort": "medium", "summary": "auto"}}),
        ("gpt-5.5", "none", ENCRYPTED | {"reasoning": {"effort": "none"}}),
        ("gpt-4.1", "high", {}),
        ("gpt-5-chat-latest", "high", {}),
        ("deployment", None, {}),
        ("deployment", "low", ENCRYPTED | {"reasoning": {"effort": "low", "summary": "auto"}}),
    ],
)
async def test_only_a_model_that_reasons_is_asked_to(name, amount, expected):
    body = await body_of(name=name, options=ModelOptions(reasoning=amount))
    assert {field: body[field] for field in body.keys() & {"include", "reasoning"}} == expected


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("required", "required"),
        ("look", {"type": "function", "name": "look"}),
        (
            "web_search",
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]},
        ),
    ],
)
async def test_tools_and_options_are_sent(choice, sent):
    config = {"container": {"type": "auto"}}
    body = await body_of(
        name="gpt-4o",
        tools=[look, web_search(), ProviderTool("code_interpreter", config)],
        options=ModelOptions(tool_choice=choice, temperature=0, max_output_tokens=99),
    )
    tools = {tool.pop("type"): tool for tool in body["tools"]}
    assert (tools["function"]["name"], tools["function"]["strict"]) == ("look", False)
    assert (tools["web_search"], tools["code_interpreter"]) == ({}, config)
    assert body["include"] == ["code_interpreter_call.outputs"]
    assert (body["tool_choice"], body["temperature"], body["max_output_tokens"]) == (sent, 0, 99)


@pytest.mark.parametrize(
    ("output", "strict"), [(City, True), (msgspec.defstruct("Loose", [("value", dict)]), False)]
)
async def test_typed_output_is_strict_where_the_schema_allows(output, strict):
    wanted = (await body_of(output=output))["text"]["format"]
    assert (wanted["type"], wanted["strict"]) == ("json_schema", strict)


async def test_files_go_in_prompts_and_in_results():
    prompt = Instruct("Read", files=[PNG, PDF])
    _, bodies, _ = await ask(whole(call(1)), says("Seen"), input=prompt, tools=[look])
    user, _, result = bodies[1]["input"]
    assert user["content"][1:] == result["output"][-2:] == BLOCKS


COMMENT = message("Looking", phase="commentary")
OPEN = {
    "type": "reasoning",
    "id": "rs_2",
    "summary": [],
    "content": [{"type": "reasoning_text", "text": "Hm"}],
}
RETOLD = [
    {"type": "message", "role": "assistant", "content": "Looking", "phase": "commentary"},
    {name: value for name, value in call(1).items() if name != "id"},
]


@pytest.mark.parametrize(
    ("name", "items", "returned"),
    [
        pytest.param("gpt-5", [SEALED, SEARCH, OPEN, COMMENT, call(1)], None, id="whole"),
        pytest.param("gpt-5", [call(1), SEALED, SEALED | {"id": "rs_2"}], [call(1)], id="orphans"),
        pytest.param(
            "gpt-5",
            [SEALED | {"encrypted_content": None}, SEARCH, COMMENT, call(1)],
            RETOLD,
            id="not sealed",
        ),
        pytest.param("gpt-4o", [SEALED, COMMENT, call(1)], RETOLD, id="cannot reason"),
    ],
)
async def test_items_go_back_together_or_without_their_ids(name, items, returned):
    _, bodies, _ = await ask(whole(*items), says("Seen"), name=name, tools=[look])
    assert bodies[1]["input"][1:-1] == (returned or items)


async def test_a_foreign_or_empty_history_is_made_acceptable():
    searched = (Text("", {"item": SEARCH}), Text("Fo", {"item": COMMENT}), Text("und"))
    history = [*FOREIGN, Message("assistant", searched, "responses@elsewhere")]
    *words, calling, result, answer, _ = (await body_of(history=history))["input"]
    assert [item["content"] for item in words] == ["(empty)", "(empty)", "Go"]
    assert (calling["name"], result["output"]) == ("no_such_", "(empty)")
    assert calling["call_id"] == result["call_id"] != "toolu_01"
    assert answer == {"type": "message", "role": "assistant", "content": "Found"}


async def test_azure_takes_its_key_in_a_header_of_its_own(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-azure")
    async with serve(says("Hello")) as server:
        url = f"{server.url}/openai/v1/?api-version=preview"
        model = MODEL("deployment", base_url=url, api_key="", headers={"api-key": "azure-key"})
        assert (await generate(model, "Hi")).response == "Hello"
    [request] = server.requests
    assert request.path == "/openai/v1/responses?api-version=preview"
    assert (request.headers["api-key"], request.headers.get("authorization")) == ("azure-key", None)


@pytest.mark.parametrize(
    "item",
    [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi", "novel": 1}]},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text"}]},
        call(1, arguments={}),
    ],
    ids=["unknown key", "missing key", "wrong type"],
)
def test_the_check_against_the_sdk_sees_deep_faults(item):
    with pytest.raises(ValueError, match=r"body\.input\[0\]"):
        check_request({"model": "gpt-5", "stream": True, "input": [item]})
