"""A client's `output` schema is checked on the loop that every agent runs on."""

import pytest
import trio

from tests.serve.kit import send, settled

MESSAGES = "/agents/echo/1/messages"

DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(12)} | {"12": {}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, "2,000 values"),
        ({"items": {"$ref": "#"}}, "refer to itself"),
        ({"enum": list(range(2000))}, "2,000 values"),
        ({"pattern": "[" * 2000}, "2,000 values"),
        ({"$ref": "#/$defs/missing"}, "not inside it"),
        ({"$ref": "#/enum/x", "enum": [1]}, "not inside it"),
        ({"items": {"$id": "a", "$ref": "#/$defs/b"}, "$defs": {"b": {}}}, "an `$id`"),
        ({"items": {"$dynamicRef": "#a"}}, "$dynamicRef"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"pattern": "^(a+)+$"}, "'^(a+)+$'"),
        ({"items": {"pattern": r"a*[\]]?a{1,}b"}}, "one repeat"),
        ({"patternProperties": {"(a|a)*b": {}}}, "'(a|a)*b'"),
    ],
)
async def test_a_schema_that_could_take_without_end_is_refused(team, schema, cause):
    response = await team.post(MESSAGES, json={"input": "x", "output": schema})
    assert response.status_code == 400
    assert response.json()["error"]["details"] == {"field": "output"}
    assert cause in response.json()["error"]["message"]


async def test_a_remote_reference_is_refused_and_not_fetched(team):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.socket.getsockname()[1]}/a.json"}
        response = await team.post(MESSAGES, json={"input": "x", "output": schema})
        assert response.status_code == 400
        assert not listener.socket.is_readable()


async def test_references_patterns_and_fields_named_like_keywords_work(team):
    code = {"type": "string", "pattern": r"^[A-Z(*+]{3}\(-\d+$"}
    fields = {name: {"$ref": "#/$defs/a%20b"} for name in ("pattern", "$ref", "id")}
    schema = {"$id": "urn:x", "type": "object", "properties": fields, "$defs": {"a b": code}}
    good = await settled(team, await send(team, {"pattern": "ABC(-12"}, output=schema))
    bad = await settled(team, await send(team, {"pattern": "abc"}, output=schema))
    assert (good["result"]["ok"], bad["result"]["ok"]) == (True, False)


async def test_an_answer_that_takes_too_long_to_check_is_a_failure(team, monkeypatch):
    monkeypatch.setattr("retinue.durable.outputs._CHECK_SECONDS", 0.02)
    schema = {"type": "object", "properties": {"a": {"pattern": "[^!]*!"}}}
    status = await settled(team, await send(team, {"a": "a" * 300_000}, output=schema))
    assert "too long to check" in str(status["result"]["error"])
