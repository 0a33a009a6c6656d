"""Stored values that are well-formed JSON, and still cannot be true."""

import pickle
import sqlite3
from contextlib import closing

import pytest

from retinue import RetinueError, Supervisor, Workflow, errors
from retinue.packing import PackedError, unpack
from tests.agents.kit import aborted
from tests.durable.kit import raises_code
from tests.durable.resuming.kit import Site
from tests.durable.resuming.test_format_1 import FOLDER, team
from tests.serve.kit import serving

CLASSES = [kind for kind in vars(errors).values() if isinstance(kind, type)]


@pytest.fixture
def damaged(tmp_path):
    """A worker on the dump of format 1, with one piece of text replaced everywhere."""

    def worker(old, new):
        dump = (FOLDER / "sqlite.sql").read_text()
        assert old in dump
        with closing(sqlite3.connect(tmp_path / "agents.db")) as db:
            db.executescript(dump.replace(old, new))
        return Site(f"sqlite:///{tmp_path}/agents.db").worker(team([]))

    return worker


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            '"user","parts":[{"type":"text","text":"Hello."',
            '"tool","parts":[{"type":"text","text":""',
            "cannot hold",
        ),
        (
            '"transferred","name":"sales"},{"type":"call_answered"',
            '"heard"},{"type":"heard"',
            "out of order",
        ),
        ('"record":{"type":"began"', '"record":{"type":"heard"', "out of order"),
        ('"arguments":{}', f'"arguments":{{"a":{"[" * 100}{"]" * 100}}}', "100 levels"),
    ],
    ids=["wrong-role", "lost-result", "subagent-never-began", "too-deep"],
)
async def test_records_that_would_break_a_history_are_corrupt_until_a_reset(
    damaged, old, new, cause
):
    async with damaged(old, new) as s:
        ana = s.address("agent", "ana")
        with raises_code("STORE_CORRUPT", cause):
            await ana.send("Order it.", key="order", output=list[int]).result()
        await ana.reset()
        assert (await ana.ask("Hi")).unwrap() == "The front desk."


async def test_a_stored_schema_that_is_nested_too_deeply_is_corrupt(damaged):
    deep = f'"schema":{{"default":{"[" * 100}{"]" * 100},'
    async with damaged('"schema":{', deep) as s:
        with raises_code("STORE_CORRUPT", "100 levels"):
            await s.address("agent", "ana").send("Order it.", key="order").result()


async def test_an_outcome_with_no_error_in_its_chain_is_corrupt(damaged):
    async with damaged('"chain":[{"name":"ToolFatal', '"chain":[],"was":[{"name":"') as s:
        with raises_code("STORE_CORRUPT"):
            await s.address("agent", "ben").send("Order it.", key="order").result()


@pytest.mark.parametrize(
    "change",
    [
        ('"reason":"changed', '"was":"'),
        ('"raised","chain":[{"name":"AgentAbort', '"done","was":[{"name":"'),
    ],
)
async def test_an_abort_that_has_lost_its_reason_still_aborts(damaged, change):
    async with damaged(*change) as s:
        error = await aborted(s.address("agent", "cy").send("Order it.", key="order"))
    assert error.reason is None


@pytest.mark.parametrize("kind", [kind for kind in CLASSES if issubclass(kind, RetinueError)])
@pytest.mark.parametrize("fields", [{}, {"to_dict": 1, "name": 2, "__reduce__": 3}])
def test_an_error_is_whole_whichever_fields_are_stored(kind, fields):
    error = pickle.loads(pickle.dumps(unpack([PackedError(kind.__name__, fields)])))
    assert type(error) is kind
    assert error.to_dict()["message"] == str(error) == "The stored error has no message."


async def test_a_stored_event_that_is_nested_too_deeply_is_corrupt(tmp_path):
    url = f"sqlite:///{tmp_path}/agents.db"
    async with Supervisor(store=url) as s:
        s.host("flow", lambda id: Workflow(lambda flow: flow.run("count", len, "four")))
        await (handle := s.address("flow", "1").send(None)).result()
    with closing(sqlite3.connect(tmp_path / "agents.db")) as db, db:
        deep = f'"result":{"[" * 600}{"]" * 600}'
        changed = "CAST(replace(CAST(event AS TEXT), '\"result\":4', ?) AS BLOB)"
        db.execute(f"UPDATE events SET event = {changed}", [deep])
    async with Supervisor(store=url) as s:
        with raises_code("STORE_CORRUPT", "nested"):
            await (found := await s.handle(handle.id)).actions()
            await found.result()
        async with serving(s) as client:
            listed = await client.get(f"/handles/{handle.id}/actions")
        assert listed.json()["error"]["code"] == "STORE_CORRUPT"
