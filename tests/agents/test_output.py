import dataclasses
from typing import Literal, TypedDict

import attrs
import msgspec
import pydantic
import pytest

from retinue import Agent, Limits, ParseFailure
from retinue.models import ModelResponse
from retinue.testing import ScriptedModel, call
from tests.agents.kit import City, assert_sound, counts, echo, requests, roles, scripted

OSLO = '{"name": "Oslo", "population": 7}'
FIELDS = {"name": str, "population": int}
KINDS = [
    City,
    attrs.make_class("Attrs", {name: attrs.field(type=kind) for name, kind in FIELDS.items()}),
    dataclasses.make_dataclass("Data", FIELDS.items()),
    TypedDict("Typed", FIELDS),
    pydantic.create_model("Pydantic", **{name: (kind, ...) for name, kind in FIELDS.items()}),
]
SCHEMA = {"type": "object", "properties": {"population": {"type": "integer"}}, "required": ["name"]}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_of_type_is_described_repaired_and_built(s, kind):
    model = ScriptedModel(['{"name": "Oslo"}', OSLO, f'{{"value": [{OSLO}]}}'])
    agent, oslo = s.spawn(Agent(model)), kind(name="Oslo", population=7)
    result = await agent.ask("go", output=kind)
    assert (result.response, result.stopped, counts(result.usage)) == (oslo, None, requests(2))
    assert roles(result.turn.messages) == ["user", "assistant", "user", "assistant"]
    assert "population" in model.requests[1].messages[-1].text
    assert set(model.requests[0].output_schema["properties"]) == set(FIELDS)
    assert (await agent.ask("go", output=list[kind])).response == [oslo]


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (int, '{"value": 3.0}', 3),
        (int, "0", 0),
        (bool, "false", False),
        (int | None, "null", None),
        (list[int], "[]", []),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (Literal["yes", "no"], '"no"', "no"),
        (str, "not JSON", "not JSON"),
        (SCHEMA, OSLO, {"name": "Oslo", "population": 7}),
        ({"type": "array", "items": {"type": "integer"}}, '{"value": [1]}', [1]),
        (City, f"```json\n{OSLO}\n```", City("Oslo", 7)),
        (City, f"Here it is:\r\n```\r\n{OSLO}\r\n```\r\nEnjoy.", City("Oslo", 7)),
        (City, f"```json\n{OSLO}\n```\nRun ```ls``` next.", City("Oslo", 7)),
        (City, '```JSON\n{"name": "```", "population": 7}\n```', City("```", 7)),
        (City, '{"name": "\\ud800", "population": 7}', City("\ufffd", 7)),
    ],
)
async def test_an_answer_is_read_at_the_first_try(s, output, text, value):
    result = await s.spawn(Agent(ScriptedModel([text]))).ask("go", output=output)
    assert (result.unwrap(), type(result.response)) == (value, type(value))


class Checked(msgspec.Struct):
    code: str

    def __post_init__(self):
        {"known": 1}[self.code]


@pytest.mark.parametrize(
    ("output", "text"),
    [
        (City, ""),
        (City, "```"),
        (City, "null"),
        (City, "[" * 100_000),
        (int, "9" * 10_000),
        (Checked, '{"code": "unknown"}'),
        (SCHEMA, '{"name": "Oslo", "population": "many"}'),
        ({"type": "number", "multipleOf": 0.1}, "9" * 400),
    ],
    ids=range(8),
)
async def test_an_answer_that_never_fits_is_a_parse_failure(s, output, text):
    agent = s.spawn(scripted(text))
    result = await agent.ask("go", output=output)
    assert isinstance(result.error, ParseFailure)
    assert (result.error.kind, result.error.text, result.usage.requests) == ("parse", text, 2)
    assert result.error.cause
    assert result.error.cause not in result.error.message  # which reaches parents and logs
    assert_sound(agent.messages)


@pytest.mark.parametrize("retries", [0, 3])
async def test_output_retries_bounds_the_repairs_of_each_turn(s, retries):
    agent = s.spawn(scripted("no", limits=Limits(output_retries=retries)))
    for _ in range(2):
        assert (await agent.ask("go", output=City)).usage.requests == retries + 1


@pytest.mark.parametrize(
    ("step", "limits", "stop"),
    [
        (call("echo"), Limits(max_steps=1), "max-steps"),
        ("not JSON", Limits(max_steps=1), "max-steps"),
        (call("echo"), Limits(max_context_tokens=15), "token-limit"),
        (ModelResponse([], "max-output"), Limits(), "max-output"),
    ],
)
async def test_a_turn_that_stops_without_its_output_names_the_stop(s, step, limits, stop):
    result = await s.spawn(scripted(step, tools=[echo], limits=limits)).ask("go", output=City)
    assert (result.error.kind, result.usage.requests) == ("parse", 1)
    assert stop in result.error.message


async def test_output_belongs_to_one_send_and_allows_tools_first(s):
    agent = s.spawn(scripted(call("echo"), OSLO, tools=[echo]))
    assert (await agent.ask("go", output=City)).response == City("Oslo", 7)
    assert (await agent.ask("go")).response == OSLO
