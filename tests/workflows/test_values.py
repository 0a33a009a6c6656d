"""A value comes through its stored form whole, or else is refused."""

import math
import sqlite3
from contextlib import closing
from decimal import Decimal
from typing import Any

import numpy as np
import pydantic
import pytest

from retinue import Agent, RetinueError, Supervisor, Workflow
from retinue.testing import ScriptedModel
from tests.workflows.kit import Receipt, run_once


class Login(pydantic.BaseModel):
    token: pydantic.SecretStr | None = None
    extra: Any = None


def row():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        return db.execute("SELECT 7 AS [order], 5 AS dollars").fetchone()


async def seen(value, kind):
    async def give() -> kind:
        return value

    async def workflow(flow):
        return repr(await flow.run("give", give))

    return await run_once(workflow)


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (row(), Any, {"order": 7, "dollars": 5}),
        ([row()], list[sqlite3.Row] | None, [{"order": 7, "dollars": 5}]),
        (row(), Receipt, Receipt(7, 5)),
        (np.float64(1.5), float, 1.5),
        ({"n": np.int64(2), "big": np.True_}, Any, {"n": 2, "big": True}),
        (Login(extra="**********"), Login, Login(extra="**********")),
        ([None, Decimal("NaN")], list[Decimal | None], [None, Decimal("NaN")]),
    ],
)
async def test_what_libraries_return_is_stored(value, kind, expected):
    assert await seen(value, kind) == repr(expected)


@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [
        (math.nan, float, "NaN or infinity"),
        ({"limit": math.inf}, dict[str, float | None], "NaN or infinity"),
        ([Login(extra=-math.inf)], Any, "NaN or infinity"),
        (np.float32("nan"), Any, "NaN or infinity"),
        (Login(token="abc"), Login, "SecretStr.*deps"),
        (np.zeros(2), Any, "type ndarray"),
    ],
)
async def test_a_result_is_not_changed_without_a_word(value, kind, words):
    with pytest.raises(RetinueError, match=f"'give' ran.*{words}") as caught:
        await seen(value, kind)
    assert caught.value.code == "RESULT_NOT_STORED"


async def test_a_run_is_not_given_a_mask_for_a_secret():
    async def length(flow, login: Login):
        return len(login.token.get_secret_value())

    assert await run_once(length, {"token": "abc"}) == 3
    with pytest.raises(RetinueError, match="SecretStr") as caught:
        await run_once(length, Login(token="abc"))
    assert caught.value.code == "INVALID_INPUT"


async def same(flow, input):
    return input


async def through_a_child(s, input):
    async def parent(flow):
        return (await flow.ask("child", Workflow(same), input)).unwrap()

    return await s.spawn(Workflow(parent)).ask(None)


async def to_an_address(s, input):
    s.host("same", lambda id: Workflow(same))
    return await s.address("same", "1").ask(input)


@pytest.mark.parametrize("input", [math.nan, {"limit": math.inf}, [Login(extra=-math.inf)]])
@pytest.mark.parametrize(
    "ask", [lambda s, input: s.spawn(Workflow(same)).ask(input), through_a_child, to_an_address]
)
async def test_a_run_is_not_given_none_for_nan_or_infinity(ask, input):
    async with Supervisor() as s:
        with pytest.raises(RetinueError, match="NaN or infinity"):
            await ask(s, input)


async def test_an_agent_reads_nan_as_null():
    async with Supervisor() as s:
        s.host("echo", lambda id: Agent(ScriptedModel(lambda request: request.messages[-1].text)))
        assert (await s.address("echo", "1").ask({"age": math.nan})).unwrap() == '{"age":null}'
