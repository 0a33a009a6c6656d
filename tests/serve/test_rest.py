from urllib.parse import quote

import pytest
import trio

from retinue import Agent, ModelFailure, Supervisor
from retinue.serve import rest
from retinue.testing import ScriptedModel
from tests.serve.crew import echo
from tests.serve.kit import send, serving, settled, until


async def test_a_send_gives_a_result_and_a_history(team):
    status = await settled(team, await send(team, "Hello"))
    assert (list(status), status["state"]) == (["state", "result"], "done")
    assert (status["result"]["ok"], status["result"]["response"]) == (True, "Hello")
    assert (await team.get("/agents/echo/1/messages")).json() == [
        {"role": role, "parts": [{"type": "text", "text": "Hello"}]}
        for role in ("user", "assistant")
    ]
    assert (await team.get("/agents/echo/2/messages")).json() == []


async def test_data_goes_in_and_comes_out_by_a_schema(team):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    good = await settled(team, await send(team, {"n": 1}, output=schema))
    bad = await settled(team, await send(team, {"n": "one"}, output=schema))
    assert good["result"]["response"] == {"n": 1}
    assert bad["result"]["error"]["kind"] == "parse"


async def test_a_failure_is_a_result_and_an_error_has_its_causes(s, team):
    s.host("down", lambda id: Agent(ScriptedModel([ModelFailure("No.", status=500)])))
    failed = await settled(team, await send(team, "x", to="down/1"))
    assert (failed["result"]["ok"], failed["result"]["error"]["status"]) == (False, 500)
    raised = await settled(team, await send(team, "explode"))
    assert (list(raised), raised["state"]) == (["state", "error"], "failed")
    assert (raised["error"]["code"], raised["error"]["id"]) == ("TOOL_FATAL_ERROR", 7)
    assert "fuse" in raised["error"]["cause"]["message"]


async def test_a_key_runs_once_and_refuses_other_input(team):
    first = await send(team, "a", key="k")
    assert await send(team, "a", key="k") == first
    other = await team.post("/agents/echo/1/messages", json={"input": "b", "key": "k"})
    assert (other.status_code, other.json()["error"]["code"]) == (409, "KEY_CONFLICT")
    await settled(team, first)
    assert len((await team.get("/agents/echo/1/messages")).json()) == 2


@pytest.mark.parametrize(
    "name", ["a/b", "a%2Fb", "x/messages", "é 😀?#+", "a\nb", "😀" * 4096], ids=len
)
async def test_kinds_and_ids_are_any_text(s, client, name):
    s.host(name, echo)
    await settled(client, await send(client, "Hi", to=f"{quote(name, safe='')}/1"))
    s.host("echo", echo)
    await settled(client, await send(client, "Ho", to=f"echo/{quote(name, safe='')}"))
    assert (await s.address(name, "1").history())[0].text == "Hi"
    assert (await s.address("echo", name).history())[0].text == "Ho"


async def test_a_wait_that_runs_out_gives_the_state_and_cancel_aborts_one_handle(team):
    running, queued = await send(team, "hold"), await send(team, "next")
    await until(team, running, "tool_started")
    assert (await team.get(running, params={"wait": 0.01})).json() == {"state": "running"}
    assert (await team.get(queued)).json() == {"state": "queued"}
    assert (await team.delete(running)).json() == {"cancelled": True}
    status = await settled(team, running)
    assert (status["state"], status["error"]["code"]) == ("aborted", "ABORTED")
    assert (await team.delete(running)).json() == {"cancelled": False}
    assert (await settled(team, queued))["state"] == "done"


async def test_clear_aborts_all_with_its_reason(team):
    handles = [await send(team, "hold") for _ in range(3)]
    cleared = await team.post("/agents/echo/1/clear", json={"reason": "enough"})
    assert cleared.json() == {"aborted": 3}
    for handle in handles:
        assert "enough" in (await settled(team, handle))["error"]["message"]
    assert (await team.post("/agents/echo/1/clear")).json() == {"aborted": 0}


async def test_a_steer_joins_the_running_turn(team):
    handle = await send(team, "hold")
    await until(team, handle, "tool_started")
    steered = await team.post("/agents/echo/1/steer", json={"text": "Stop", "interrupt": True})
    assert f"/handles/{steered.json()['handle']}" == handle
    assert (await settled(team, handle))["result"]["response"] == "Stop"


async def test_a_steer_with_no_worker_times_out_and_is_delivered_later(tmp_path, monkeypatch):
    monkeypatch.setattr(rest, "STEER_TIMEOUT", 0.2)
    store, made = f"sqlite:///{tmp_path}/a.db", trio.Event()

    async def slow_factory(id):
        await made.wait()
        return echo()

    async with Supervisor(store=store, drain_timeout=0) as s, serving(s) as client:
        s.host("echo", echo)
        await until(client, handle := await send(client, "hold"), "tool_started")
    async with Supervisor(store=store) as s, serving(s) as client:
        s.host("echo", slow_factory)
        response = await client.post("/agents/echo/1/steer", json={"text": "Later"})
        made.set()
        assert (response.status_code, response.json()["error"]["code"]) == (504, "STEER_PENDING")
        await settled(client, handle)
        await settled(client, await send(client, "end"))
        history = await s.address("echo", "1").history()
    assert [each.text for each in history if each.role == "user"] == ["hold", "Later", "end"]


@pytest.mark.parametrize(
    ("decision", "told"), [({"allow": True}, "paid"), ({"allow": False, "reason": "Dear"}, "Dear")]
)
async def test_an_approval_is_listed_and_decided_once(team, decision, told):
    handle = await send(team, "pay", context={"user": 7})
    await until(team, handle, "approval_requested")
    [request] = (await team.get("/approvals")).json()
    assert (request["tool"], request["context"]) == ("pay", {"user": 7})
    path = f"/approvals/{quote(request['id'], safe='')}"
    assert (await team.post(path, json=decision)).json() == {"decided": True}
    assert told in (await settled(team, handle))["result"]["response"]
    assert (await team.post(path, json=decision)).status_code == 404
    assert (await team.get("/approvals")).json() == []


async def test_the_tree_shows_a_running_agent(team):
    await until(team, await send(team, "hold"), "tool_started")
    [kind] = (await team.get("/tree")).json()["children"]
    assert [(each["name"], each["state"]) for each in kind["children"]] == [("echo/1", "running")]
