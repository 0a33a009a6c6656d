"""A schema that is sent as data may be a stranger's, so a check against it has a limit on time."""

import json
import random

import jsonschema
import pytest

from retinue import Agent, ParseFailure, Supervisor
from retinue.agents.output import output_for_stored
from retinue.durable import outputs
from retinue.serve.output_limits import check_cost
from retinue.testing import ScriptedModel

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
LONG = "a" * 1_000_000
SLOW = {"pattern": "[^!]*!"}

# With no limit, each of these takes from many seconds to hours.
COSTLY = {
    "pattern": (SLOW, LONG),
    "a long tail": ({"pattern": "^a*[ab]{500000}c"}, LONG),
    "patternProperties": ({"patternProperties": {"[^!]*!": {}}}, {LONG: 1}),
    "additionalProperties": (
        {"additionalProperties": False, "patternProperties": {"[^!]*!": {}}},
        {LONG: 1},
    ),
    "another dialect": ({"items": {"$schema": DRAFT_7, **SLOW}}, [LONG]),
    "another dialect under not": ({"not": {"$schema": DRAFT_7, **SLOW}}, LONG),
    "allOf": ({"items": {"allOf": [{"minimum": 0}] * 200}}, [1] * 100_000),
    "false": ({"anyOf": [False] * 400}, [0.1] * 200_000),
    "contains": ({"contains": {"enum": list(range(1900))}}, [-1] * 100_000),
    "equal hashes": ({"uniqueItems": True}, [n * (2**61 - 1) for n in range(100_000)]),
}


def answering(text):
    return lambda id: Agent(ScriptedModel(lambda request: text, record=False))


async def result_of(schema, text):
    check_cost(schema)
    async with Supervisor() as s:
        s.host("a", answering(text))
        return await s.address("a", "1").ask("go", output=schema)


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(outputs, "_CHECK_SECONDS", 0.02)


def is_too_costly(result):
    return isinstance(result.error, ParseFailure) and "too long to check" in result.error.cause


@pytest.mark.parametrize("case", COSTLY)
async def test_a_costly_check_ends_in_a_parse_failure(case, hurried):
    schema, data = COSTLY[case]
    assert is_too_costly(await result_of(schema, json.dumps(data)))


async def test_a_costly_search_for_fields_among_prose_does_too(hurried):
    schema = {"type": "object", "properties": {f"{n}a": True for n in range(500)}}
    assert is_too_costly(await result_of(schema, f'Here: {{"x": "{"a:" * 1_000_000}"}}'))


async def test_a_worker_in_another_process_has_the_limit(tmp_path, hurried):
    url = f"sqlite:///{tmp_path}/agents.db"
    async with Supervisor(store=url) as sender:
        handle = sender.address("a", "1").send("go", output=SLOW)
    async with Supervisor(store=url) as s:
        s.host("a", answering(json.dumps(LONG)))
        assert is_too_costly(await (await s.handle(handle.id)).result())


async def test_a_type_and_an_agents_own_schema_have_no_limit(monkeypatch):
    monkeypatch.setattr(outputs, "_CHECK_SECONDS", 0)
    schema = {"type": "array", "items": {"type": "integer"}}
    async with Supervisor() as s:
        s.host("a", lambda id: Agent(ScriptedModel(lambda request: "[1]"), output=schema))
        address = s.address("a", "1")
        assert (await address.ask("go")).unwrap() == [1]
        assert (await address.ask("go", output=list[float])).unwrap() == [1]
        assert is_too_costly(await address.ask("go", output=schema))


def test_many_unique_objects_are_within_the_limit():
    data = [{"id": n} for n in range(20_000)]
    output = output_for_stored({"uniqueItems": True}, 10)
    assert output.of(data) == data
    with pytest.raises(ValueError, match="non-unique"):
        output.of([*data, {"id": 7.0}])


def test_the_verdicts_below_the_limit_are_those_of_jsonschema():
    pick = random.Random(0).choice
    patterns = ["^a", "b$", r"\bb", r"\Ba", r"^\w+$", "^$", "a|^b", "[^!]*!", "x{d}", "(?<=a)b"]
    texts = ["", "a", "ab", "b a", "ba", "a b\n", "m²", "e\u0301", "a!", "x{d}"]

    def value(depth):
        if depth and pick([True, True, False]):
            items = [value(depth - 1) for _ in range(pick(range(4)))]
            return pick([items, {pick(texts): each for each in items}])
        return pick([*texts, 1, 1.0, None])

    def schema(depth):
        if not depth:
            return pick([True, False, {"pattern": pick(patterns)}, {"uniqueItems": True}])
        one, two = schema(depth - 1), schema(depth - 1)
        names = {"patternProperties": {pick(patterns): one, pick(patterns): True}}
        keywords = [
            names,
            {**names, "additionalProperties": two, "properties": {pick(texts): True}},
            {pick(["not", "items", "contains", "propertyNames"]): one},
            {pick(["anyOf", "oneOf", "allOf"]): [one, two]},
            {"if": one, "then": two},
            {"pattern": pick(patterns), "uniqueItems": True},
        ]
        return pick(keywords) | pick([{}, {}, {"$schema": DRAFT_7}])

    verdicts = []
    for each in (schema(pick([1, 2])) for _ in range(150)):
        output = output_for_stored(each, 60)
        stock = jsonschema.validators.validator_for(each)(each)
        for data in (value(2) for _ in range(30)):
            try:
                verdicts.append(output.of(data) is data)
            except ValueError:
                verdicts.append(False)
            assert verdicts[-1] == stock.is_valid(data), (each, data)
    assert min(verdicts.count(True), verdicts.count(False)) > 500


@pytest.mark.parametrize("data", [[1, True], [0, False], [[1], [True]], [[], {}], [[False, 1], 1]])
def test_true_is_not_a_repeat_of_1(data):
    assert output_for_stored({"uniqueItems": True}, 60).of(data) == data
