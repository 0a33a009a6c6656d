"""Results from outside, decisions, pages, delayed sends and retries, for operators and users."""

import gc
from datetime import UTC, datetime, timedelta

import pytest
import trio
from msgspec.structs import replace

from retinue import Agent, Budget, Hooks, Later, Limits, Supervisor, ToolContext, peer, tool
from retinue.durable.handles import RemoteJob
from retinue.stores import ops
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel, call
from tests.durable.conftest import store, valkey  # noqa: F401
from tests.serve.kit import follow, send, serving, settled, until
from tests.serve.users import SECRET, as_user, desk, site, who


@pytest.fixture
async def clients(s):
    s.host("desk", desk)
    async with site(s) as clients:
        yield clients


async def waits(client, input, to="desk/1"):
    """The path of a new handle, once its turn waits."""
    handle = await send(client, input, to)
    is_approval = input.split()[0] in ("pay", "confirm", "refund")
    await until(client, handle, "approval_requested" if is_approval else "tool_waiting")
    return handle


async def only(client, route):
    """The one entry in a list, and the path at which it is answered."""
    [entry] = (await client.get(route)).json()
    return entry, f"{route}/{entry.get('id') or entry['call_id']}"


async def response_of(client, handle):
    return (await settled(client, handle))["result"]["response"]


async def events_of(client, handle, type):
    return [event for _, event in await follow(client, handle) if event["type"] == type]


def refusal(response):
    error = response.json()["error"]
    return response.status_code, (error.get("details") or {}).get("field", error["code"])


async def test_a_user_resolves_their_own_call_once(clients, quick_parking):
    _, ada, _ = clients
    handle = await waits(ada, "pick")
    entry, path = await only(ada, "/waiting")
    assert (entry["info"], entry["context"]) == ({"among": ["red", "green"]}, {})
    assert entry["path"] == ["desk/1"]
    await trio.sleep(0.1)
    assert (await ada.post(path, json={"value": "red"})).json() == {"resolved": True}
    assert (await ada.post(path, json={"value": "green"})).status_code == 404
    assert await response_of(ada, handle) == "Got: red"
    assert [each["call"] for each in await events_of(ada, handle, "tool_waiting")] == [entry]


async def test_a_result_that_is_refused_says_why_and_leaves_the_call_waiting(s):
    s.host("desk", lambda id: desk(limits=Limits(max_result_chars=1000)))
    async with site(s) as (_, ada, _):
        handle = await waits(ada, "pick")
        _, path = await only(ada, "/waiting")
        for body, expected, cause in [
            ({"value": 7}, (422, "INVALID_RESULT"), "string"),
            ({"value": "x" * 1001}, (422, "INVALID_RESULT"), "1,001 characters"),
            ({"value": "red", "error": "No."}, (422, "INVALID_RESULT"), "not both"),
            ({}, (400, "value"), "Give the result"),
            ({"result": "red"}, (400, "result"), "unknown field"),
        ]:
            response = await ada.post(path, json=body)
            assert (refusal(response), cause in response.text) == (expected, True), response.text
        assert (await ada.post(path, json={"error": "No colour."})).is_success
        assert await response_of(ada, handle) == "Done."
    [result] = (await s.address("desk", "ada/1").history())[2].results
    assert (result.is_error, result.content) == (True, "No colour.")


async def test_a_user_learns_only_that_an_operators_call_waits(s):
    async def notarize(key: str = "") -> Later:
        return Later({"link": SECRET}, output={"type": "string", "description": SECRET})

    def pin(ctx, call):
        return replace(call, arguments={"key": SECRET})

    s.host("desk", lambda id: desk(id, notarize, hooks=Hooks(before_tool=pin)))
    async with site(s) as (operator, ada, _):
        handle = await waits(ada, "notarize")
        entry, path = await only(operator, "/waiting")
        assert (entry["info"], entry["context"]["who"]) == ({"link": SECRET}, "ada")
        assert (await ada.get("/waiting")).json() == []
        assert (await ada.post(path, json={"value": "Forged."})).status_code == 404
        assert (await operator.post(path, json={"value": "Sealed."})).is_success
        [event] = await events_of(ada, handle, "tool_waiting")
        assert (event["call"]["tool"], SECRET in str(event)) == ("notarize", False)
        assert await response_of(ada, handle) == "Got: Sealed."


async def test_only_an_operator_resolves_a_call_whose_tool_still_runs(s):
    ids, may_end = [], trio.Event()

    async def slow(ctx: ToolContext) -> Later:
        ids.append(ctx.call_id)
        ctx.emit("Begun.")
        await may_end.wait()
        return Later(resolver="user")

    s.host("desk", lambda id: desk(id, slow))
    async with site(s) as (operator, ada, _):
        await until(ada, handle := await send(ada, "slow", "desk/1"), "tool_progress")
        assert (await ada.post(f"/waiting/{ids[0]}", json={"value": 1})).status_code == 404
        assert (await operator.post(f"/waiting/{ids[0]}", json={"value": 2})).is_success
        may_end.set()
        assert await response_of(ada, handle) == "Got: 2"


@tool(approval=True, approver="user")
async def refund(task: str) -> str:
    """Refund."""
    return task


async def test_only_an_operator_changes_arguments_or_names_who_decided(s):
    s.host("desk", lambda id: desk(id, refund))
    async with site(s) as (operator, ada, _), as_user(operator, "staff") as staff:
        edit, same = [{"allow": True, "arguments": {"task": each}} for each in ("500", "5")]
        for client, body, by, told, ran in [
            (ada, same | {"by": "staff"}, "ada", "ada", "Got: 5"),
            (operator, edit | {"by": "Grace"}, "Grace", None, "Got: 500"),
            (staff, {"allow": True}, "staff", None, "Got: 5"),
            (operator, {"allow": False, "reason": SECRET}, "token", None, "Done."),
        ]:
            handle = await waits(ada, "refund 5")
            _, path = await only(ada, "/approvals")
            assert refusal(await ada.post(path, json=edit)) == (403, "FORBIDDEN")
            denial = edit | {"allow": False}
            assert refusal(await operator.post(path, json=denial)) == (400, "arguments")
            assert (await client.post(path, json=body)).is_success
            [whole] = await events_of(operator, handle, "approval_decided")
            [seen] = await events_of(ada, handle, "approval_decided")
            assert (whole["by"], seen["by"], SECRET in str(seen)) == (by, told, False)
            assert (await response_of(ada, handle)).split("\n")[0] == ran


async def pages(client, route, **params):
    found = []
    while True:
        response = await client.get(route, params=params)
        found.append([entry["path"][0] for entry in response.json()])
        if "Next-Cursor" not in response.headers:
            return found
        params["cursor"] = response.headers["Next-Cursor"]


@pytest.mark.parametrize(
    ("route", "theirs", "other"), [("/approvals", "confirm", "pay"), ("/waiting", "pick", "sign")]
)
async def test_pages_are_full_and_filtered(store, monkeypatch, route, theirs, other):  # noqa: F811
    monkeypatch.setattr("retinue.serve.pages._FEWEST_READ", 1)
    async with Supervisor(store=store, drain_timeout=0) as s, site(s) as (operator, ada, bob):
        s.host("desk", desk)
        s.host("lead", desk)
        await waits(bob, theirs)
        for n, input in enumerate([theirs, other, other, other, theirs]):
            await waits(ada, input, f"desk/{n}")
        await waits(ada, theirs, "lead/0")

        assert await pages(ada, route) == [["desk/0", "desk/4", "lead/0"]]
        assert await pages(ada, route, limit=2) == [["desk/0", "desk/4"], ["lead/0"]]
        assert await pages(ada, route, limit=1, kind="desk") == [["desk/0"], ["desk/4"]]
        assert await pages(ada, route, kind="lead", id="0") == [["lead/0"]]
        assert await pages(ada, route, tool=other) == [[]]
        assert await pages(bob, route, kind="desk", id="0") == [[]]
        assert await pages(bob, route, kind="desk", id="ada/0") == [[]]
        assert list(map(len, await pages(operator, route))) == [7]
        assert list(map(len, await pages(operator, route, limit=3))) == [3, 3, 1]
        assert list(map(len, await pages(operator, route, tool=other, limit=3))) == [3]
        assert await pages(operator, route, kind="lead") == [["lead/ada%2F0"]]
        assert await pages(operator, route, kind="desk", id="bob/1") == [["desk/bob%2F1"]]


async def test_a_users_list_asks_the_store_only_for_what_is_theirs(s, clients, monkeypatch):
    link, asked = hosting_of(s).link, []
    do = type(link).do
    monkeypatch.setattr(type(link), "do", lambda self, op: asked.append(op) or do(self, op))
    await clients[1].get("/waiting", params={"kind": "desk", "tool": "pick", "limit": 5})
    [op] = [op for op in asked if isinstance(op, ops.ListRequests)]
    assert (op.owner, op.kind, op.tool) == ("ada", None, None)


async def test_a_peers_call_is_listed_under_the_peers_kind(s):
    s.host("desk", desk)
    s.host("lead", lambda id: desk(id, peer(s.address("desk", id), name="ask", description="Ask.")))
    async with site(s) as (_, ada, _):
        await waits(ada, "ask pick", "lead/1")
        assert await pages(ada, "/waiting", kind="desk") == [["lead/1"]]
        assert await pages(ada, "/waiting", kind="lead") == [[]]


async def test_a_bad_filter_is_refused_by_name(clients):
    for params, expected in [
        ({"id": "1"}, (400, "id")),
        ({"limit": 1001}, (400, "limit")),
        ({"cursor": "é"}, (400, "cursor")),
        ({"kind": "desk", "id": "x" * 4096}, (400, "id")),
        ({"kind": "payroll"}, (404, "NOT_FOUND")),
    ]:
        assert refusal(await clients[1].get("/waiting", params=params)) == expected


async def test_a_delayed_send_holds_up_no_other(clients):
    _, ada, _ = clients
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    late = await send(ada, "Late.", "desk/1", at=tomorrow)
    soon = await send(ada, "who", "desk/1", delay=0.2)
    assert await response_of(
        ada, await send(ada, "Past.", "desk/1", at="0001-01-01T00:00:00+09:00")
    )
    assert await response_of(ada, soon) == 'Got: {"who":"ada"}'
    assert (await ada.get(late)).json() == {"state": "queued"}
    assert (await ada.post("/agents/desk/1/clear")).json() == {"aborted": 1}


async def test_a_chats_stop_button_leaves_next_weeks_reminder(clients):
    operator, ada, _ = clients
    reminder = await send(operator, "Follow up.", "desk/ada%2F1", delay=7 * 86400)
    waiting = await waits(ada, "sign")
    assert (await ada.post("/ai-sdk/desk/1/stop", json={})).json() == {"stopped": True}
    assert (await settled(ada, waiting))["state"] == "aborted"
    assert (await operator.get(reminder)).json() == {"state": "queued"}


async def test_a_time_that_is_wrong_or_one_delay_too_many_is_refused(clients, monkeypatch):
    _, ada, _ = clients
    monkeypatch.setattr(ops, "INBOX_CAPACITY", 1)
    await send(ada, "Hi", "desk/1", delay=60)
    for fields, expected in [
        ({"delay": -1}, (400, "delay")),
        ({"delay": 1e12}, (400, "delay")),
        ({"at": "2030-01-01T09:00:00"}, (400, "at")),
        ({"at": "9999-12-31T23:59:59-09:00"}, (400, "at")),
        ({"at": "2030-01-01T09:00:00Z", "delay": 1}, (400, "at")),
        ({"delay": 60}, (429, "MAILBOX_FULL")),
    ]:
        response = await ada.post("/agents/desk/1/messages", json={"input": "Hi", **fields})
        assert refusal(response) == expected


async def test_a_users_retry_has_their_rights_and_an_operators_keeps_the_senders(s):
    def script(request):
        if is_down:
            raise RuntimeError("The model is down.")
        results = request.messages[-1].results
        return results[0].content if results else call("who")

    s.host("desk", lambda id: Agent(ScriptedModel(script), tools=[who]))
    async with site(s) as (operator, ada, _), as_user(operator, "poor") as poor:

        async def retried(client, to):
            nonlocal is_down
            is_down, context = True, {"who": "root", "admin": True, "client": {"page": 1}}
            await settled(operator, failed := await send(operator, "Hi", to, context=context))
            is_down = False
            response = await client.post(f"{failed}/retry", json={})
            assert response.status_code == 202, response.text
            outcome = await settled(client, f"/handles/{response.json()['handle']}")
            again = await client.post(f"{failed}/retry", json={})
            assert refusal(again) == (409, "CONFLICT")
            assert ("moved on" if client is operator else "Only a failed send") in again.text
            return outcome

        is_down = False
        hers = await retried(ada, "desk/ada%2F1")
        assert hers["result"]["response"] == '{"client":{"page":1},"who":"ada"}'
        assert "root" in (await retried(operator, "desk/ada%2F2"))["result"]["response"]
        assert "BUDGET" in str(await retried(poor, "desk/poor%2F1")).upper()
        turns = (await ada.get("/agents/desk/1/turns")).json()["turns"]
        assert [turn["messages"][0]["role"] for turn in turns] == ["user", "assistant"]


async def test_a_users_retry_spends_nothing_of_whoever_had_asked(s):
    model = ScriptedModel([RuntimeError("The model is down."), "Hello."])
    s.host("desk", lambda id: Agent(model))
    hers = s.address("desk", "ada/1")
    asker = Agent(
        ScriptedModel([call("desk", task="Hi"), "Done."]),
        tools=[peer(hers, name="desk", description="Her desk.")],
    )
    await s.spawn(asker).ask("Go.", budget=Budget(name="staff"))
    before, [failed] = await s.spent("staff"), await hers.turns()
    async with site(s) as (_, ada, _):
        handle = (await ada.post(f"/handles/{failed.id}/retry", json={})).json()["handle"]
        assert await response_of(ada, f"/handles/{handle}") == "Hello."
    assert await s.spent("staff") == before


async def test_a_turn_that_nobody_watches_is_let_go(tmp_path, quick_parking, monkeypatch):
    monkeypatch.setattr("retinue.durable.handles._QUIET_SECONDS", 0.05)

    def kept():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is RemoteJob and each.id in ids]

    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db", drain_timeout=0) as s:
        s.host("desk", desk)
        async with serving(s) as client:
            handles = [await waits(client, "sign"), await send(client, "Queued.", "desk/1")]
            handles.append(await send(client, "Delayed.", "desk/2", delay=3600))
            ids = {handle.split("/")[-1] for handle in handles}
            with trio.fail_after(30):
                while kept():
                    await trio.sleep(0.3)
            _, path = await only(client, "/waiting")
            await client.post(path, json={"value": {"signed": True}})
            assert await response_of(client, handles[1]) == "Queued."
