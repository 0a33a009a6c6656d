"""A hosted agent's typed output, with the real type wherever the worker has it."""

import sqlite3
import sys
from contextlib import closing
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from retinue import Agent, Hooks, Supervisor, subagent
from retinue.testing import ScriptedModel, call
from retinue.tools import type_names
from tests.agents.kit import City, outcomes, scripted

OSLO = '{"name": "Oslo", "population": 7}'


class Price(pydantic.BaseModel):
    cents: int = pydantic.Field(alias="dollars")

    @pydantic.field_validator("cents")
    @classmethod
    def in_cents(cls, dollars):
        if dollars < 0:
            raise ValueError("a price is not negative")
        return dollars * 100


class Stock(msgspec.Struct):
    left: int

    def __post_init__(self):
        if self.left < 0:
            raise ValueError("a stock is not negative")


def watched(seen, *replies, **options):
    hooks = Hooks(check_output=lambda ctx, response: seen.append(response))
    return lambda id: Agent(ScriptedModel(replies), hooks=hooks, **options)


async def left_in_store(url, output):
    """A send from a process that has ended, so that the worker has only what was stored."""
    async with Supervisor(store=url) as s:
        handle = s.address("a", "1").send("go", output=output)
    type_names._named.clear()
    return handle.id


async def answer(url, factory, handle_id, output=None):
    async with Supervisor(store=url) as s:
        s.host("a", factory)
        await (await s.handle(handle_id)).result()
        return (await (await s.handle(handle_id, output)).result()).unwrap()


async def test_validators_cause_a_retry_and_change_a_value_once(s, client):
    seen = []
    s.host("a", watched(seen, '{"dollars": -1}', '{"dollars": 3}'))
    result = await client.address("a", "1").ask("go", output=Price)
    assert (result.unwrap().cents, [each.cents for each in seen]) == (300, [300])
    assert "a price is not negative" in result.turn.messages[2].text


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (City, OSLO, City("Oslo", 7)),
        (list[City], f"[{OSLO}]", [City("Oslo", 7)]),
        (Annotated[list[City], msgspec.Meta(max_length=2)], f"[{OSLO}]", [City("Oslo", 7)]),
        (tuple[City, ...], f"[{OSLO}]", (City("Oslo", 7),)),
        (City | None, OSLO, City("Oslo", 7)),
        (dict[Literal["a"], City], f'{{"a": {OSLO}}}', {"a": City("Oslo", 7)}),
    ],
)
async def test_a_worker_finds_a_type_that_it_has_imported(durable, output, text, value):
    seen, handle_id = [], await left_in_store(durable, output)
    assert await answer(durable, watched(seen, text), handle_id, output) == value
    assert seen == [value]


@pytest.mark.parametrize(
    ("output", "form"),
    [
        (Annotated[list[Stock], msgspec.Meta(max_length=2)], "[%s]"),
        (dict[Literal["a"], Stock], '{"a": %s}'),
    ],
)
async def test_validators_cause_a_retry_though_a_name_leaves_out_constraints(durable, output, form):
    seen, handle_id = [], await left_in_store(durable, output)
    replies = (form % f'{{"left": {left}}}' for left in (-1, 3))
    value = await answer(durable, watched(seen, *replies), handle_id, output)
    assert seen == [value] == [msgspec.json.decode(form % '{"left": 3}', type=output)]


async def test_a_type_that_is_local_to_a_function_serves_in_its_own_process(s):
    class Local(msgspec.Struct):
        name: str

    s.host("a", watched(seen := [], OSLO))
    handle_id = s.address("a", "1").send("go", output=Local).id
    await s.address("a", "1").reset()
    assert (seen, (await s.handle(handle_id)).state) == ([Local("Oslo")], "done")


async def test_a_stored_name_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("raise SystemExit('It was imported.')")
    monkeypatch.syspath_prepend(tmp_path)
    url, seen = f"sqlite:///{tmp_path}/a.db", []
    handle_id = await left_in_store(url, City)
    with closing(sqlite3.connect(tmp_path / "a.db")) as db, db:
        changed = "CAST(replace(data, 'tests.agents.kit', 'never_imported') AS BLOB)"
        db.execute(f"UPDATE items SET data = {changed} WHERE role = 'payload'")
    assert await answer(url, watched(seen, OSLO), handle_id, City) == City("Oslo", 7)
    assert seen == [{"name": "Oslo", "population": 7}]
    assert "never_imported" not in sys.modules


async def test_a_type_that_a_deploy_has_changed_still_gives_the_sender_its_answer(
    durable, monkeypatch
):
    handle_id = await left_in_store(durable, City)
    today = msgspec.defstruct("City", [("name", str), ("country", str)])
    monkeypatch.setattr("tests.agents.kit.City", today)
    assert await answer(durable, watched([], OSLO), handle_id, City) == City("Oslo", 7)


async def test_a_hosted_agents_own_output_applies_unless_the_send_gives_one(s, client):
    s.host("a", watched(seen := [], OSLO, "5", "plain", output=City))
    address = client.address("a", "1")
    first = await address.ask("go")
    assert first.unwrap() == {"name": "Oslo", "population": 7}
    assert (await (await client.handle(first.turn.id, City)).result()).unwrap() == City("Oslo", 7)
    assert (await address.ask("go", output=int)).unwrap() == 5
    assert (await address.ask("go", output=str)).unwrap() == "plain"
    assert seen == [City("Oslo", 7), 5, "plain"]


async def test_so_does_a_spawned_agents_and_a_subagents():
    async with Supervisor() as s:
        agent = s.spawn(Agent(ScriptedModel([OSLO, "5", "plain"]), output=City))
        answers = [(await agent.ask("go", output=each)).unwrap() for each in (None, int, str)]
        assert answers == [City("Oslo", 7), 5, "plain"]

        child = scripted(f"It is {OSLO}", name="child", output=City)
        tools = [
            subagent(child, name="typed", description="Ask."),
            subagent(child, name="plain", description="Ask.", output=str),
        ]
        calls = [call("typed", task="go"), call("plain", task="go")]
        result = await s.spawn(scripted(calls, "done", tools=tools)).ask("go")
    assert outcomes(result.turn.messages) == [
        ('{"name":"Oslo","population":7}', False),
        (f"It is {OSLO}", False),
    ]
