"""Hosted workflows over REST and MCP, for an operator and for a user."""

import re
from typing import Any

import msgspec
import pytest
import trio
from mcp import types

from retinue import ActionError, Agent, Supervisor, Workflow, ask_user
from retinue.stores import ops
from retinue.stores.store import Link
from retinue.testing import ScriptedModel, call
from tests.durable.conftest import store, valkey  # noqa: F401
from tests.serve.kit import follow, send, serving, settled
from tests.serve.test_mcp import connected, pytestmark  # noqa: F401
from tests.serve.test_metrics import scrape
from tests.serve.users import SECRET, site


class Claim(msgspec.Struct):
    dollars: int


async def refund(flow, claim: Claim) -> Claim:
    await flow.run("look up", lambda: SECRET)
    return Claim(claim.dollars + await flow.wait("manager", int, timeout=3600))


async def same(flow, input: Any) -> str:
    return repr(input)


async def count(flow, n: int) -> int:
    for number in range(n):
        await flow.run(f"step {number}", _int, number)
    return await flow.wait("go", int)


async def _int(number) -> int:
    return number


def host(s, function, kind="desk"):
    s.host(kind, lambda id: Workflow(function))


async def signal(client, to="desk/1", **body):
    return await client.post(f"/agents/{to}/signals", json=body)


async def listed(client, handle, **params):
    response = await client.get(f"{handle}/actions", params=params)
    assert response.status_code == 200, response.text
    return response.json()


async def until_waiting(client, handle):
    with trio.fail_after(30):
        while not (found := (await listed(client, handle, state="waiting"))["actions"]):
            await trio.sleep(0.01)
    return found


async def test_any_json_reaches_the_function_as_itself(s, team):
    host(s, same)
    inputs = [None, True, 0, 1.0, -2.5, 2**70, "", "12", "null", '"a"', " é\n", [], [None], ["a"]]
    for input in [*inputs, {}, {"a": [None, {"b": 1e-9}]}, {"type": "text", "text": "a"}]:
        status = await settled(team, await send(team, input, "desk/1"))
        assert status["result"]["response"] == repr(input)
    for input in (None, True, 7):
        refused = await team.post("/agents/echo/1/messages", json={"input": input})
        assert (refused.status_code, refused.json()["error"]["details"]["field"]) == (400, "input")


async def test_a_run_takes_a_signal_once_and_lists_its_actions(store):  # noqa: F811
    async with Supervisor(store=store, drain_timeout=0) as s, serving(s) as client:
        host(s, refund)
        absent = await signal(client, name="manager", value=1)
        assert (absent.status_code, "No run" in absent.text) == (404, True)
        handle = await send(client, {"dollars": 5}, "desk/1")
        [wait] = await until_waiting(client, handle)
        assert (wait["signal"], wait["until"] > wait["started_at"]) == ("manager", True)
        with trio.fail_after(30):
            while (await scrape(client))[0]["desk"] != [0, 0, 1, 0]:
                await trio.sleep(0.01)
        for value, key in (("wrong", "a"), (1, "a"), (2, "b")):
            sent = await signal(client, name="manager", value=value, key=key)
            assert sent.json() == {"delivered": True}
        assert (await settled(client, handle))["result"]["response"] == {"dollars": 7}
        page = await listed(client, handle)
        assert [each["result"] for each in page["actions"]] == [SECRET, 2]
        assert (page["counts"]["done"], page["counts"]["waiting"], page["next"]) == (2, 0, None)
        told = [event["type"] for _, event in await follow(client, handle)]
        assert (told.count("action_finished"), told.count("signal_skipped")) == (2, 1)


async def test_bad_input_is_refused_by_name(s, client):
    host(s, refund)
    handle = await send(client, {"dollars": "5"}, "desk/1")
    error = (await settled(client, handle))["error"]
    assert (error["code"], "dollars" in error["message"]) == ("INVALID_INPUT", True)
    for body in ({}, {"name": ""}, {"name": "x" * 1001}, {"name": "a", "key": 1}):
        details = (await signal(client, **body)).json()["error"]["details"]
        assert details == {"field": "key" if "key" in body else "name"}
    for name, value in (("state", "late"), ("limit", 1001), ("cursor", "x"), ("cursor", "1")):
        response = await client.get(f"{handle}/actions", params={name: value})
        assert response.json()["error"]["details"] == {"field": name}


async def test_pages_and_a_handles_state_read_no_event_again(s, client, monkeypatch):
    host(s, count)
    await until_waiting(client, handle := await send(client, 250, "desk/1"))
    reads, submit = [], Link.submit

    def noting(link, op, *more):
        if isinstance(op, ops.Read):
            reads.append(op.since)
        return submit(link, op, *more)

    monkeypatch.setattr(Link, "submit", noting)
    pages = [await listed(client, handle, state="done")]
    while pages[-1]["next"]:
        pages.append(await listed(client, handle, state="done", cursor=pages[-1]["next"]))
    assert [each["result"] for page in pages for each in page["actions"]] == list(range(250))
    assert len(pages) == 3
    assert (await client.get(handle)).json() == {"state": "running"}
    assert (await client.delete(handle)).json()["cancelled"]
    assert min(reads) > 500


async def test_a_key_that_is_used_again_lists_the_new_run(s, client):
    host(s, count)
    for n in (3, 1, 5):
        await until_waiting(client, handle := await send(client, n, "desk/1", key="k"))
        assert len((await listed(client, handle))["actions"]) == n + 1
        await client.delete("/agents/desk/1")
        assert (await client.get(f"{handle}/actions")).status_code == 404


@pytest.mark.parametrize("who", ["operator", "user"])
async def test_a_retry_runs_only_what_failed_and_a_user_is_not_told_why(s, who, caplog):
    calls = []

    async def attempt(name):
        calls.append(name)
        if calls.count(name) == 1 and name != "pay":
            raise ConnectionError(SECRET)
        return SECRET

    async def each(flow, item):
        await flow.run("mail", attempt, item)

    async def inner(flow):
        await flow.map("all", each, ["mail"])

    async def order(flow) -> str:
        await flow.run("pay", attempt, "pay")
        with pytest.raises(ActionError, match=SECRET):
            await flow.run("optional", int, SECRET)
        await flow.wait("code", dict[str, str], signal=SECRET)
        return (await flow.ask("tell", Workflow(inner), None)).ok and "Ordered."

    host(s, order)
    async with site(s) as (operator, ada, _):
        client, to = (ada, "desk/1") if who == "user" else (operator, "desk/ada%2F1")
        handle = await send(client, None, to)
        assert (await signal(ada, name=SECRET)).status_code == 403
        for value in ([SECRET], {"code": SECRET}):
            assert (await signal(operator, "desk/ada%2F1", name=SECRET, value=value)).is_success
        failed = await settled(client, handle)
        assert failed["error"]["code"] == "ACTION_FAILED"
        again = "/handles/" + (await client.post(f"{handle}/retry", json={})).json()["handle"]
        assert (await settled(client, again))["result"]["response"] == "Ordered."
        assert calls == ["pay", "mail", "mail"]

        page = await listed(client, handle)
        assert [each["name"] for each in page["actions"]] == ["pay", "optional", "code", "tell"]
        assert page["actions"][-1]["error"]["code"] == "ACTION_FAILED"
        turns = (await client.get(f"/agents/{to}/turns")).text
        events = [await follow(client, each) for each in (handle, again)]
        for seen in (failed, page, await listed(client, again), turns, *events):
            assert (SECRET in str(seen), "action" in str(seen).lower()) == (who != "user", True)
        assert ("signal_skipped" in str(events)) == (who != "user")

        await ada.delete("/agents/desk/1")
        assert caplog.messages[-1].endswith("{'(actions of workflows)': 8}")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_client_gets_the_result_and_the_questions_of_an_action(s, mode):
    def script(request):
        results = request.messages[-1].results
        return results[0].content if results else call("ask_user", question="How much?")

    async def quote(flow, claim: Claim) -> Claim:
        clerk = Agent(ScriptedModel(script), tools=[ask_user()])
        return Claim(claim.dollars + int((await flow.ask("ask", clerk, "Ask.")).unwrap()))

    async def fill(context, form):
        return types.ElicitResult(action="accept", content={"answer": "2"})

    async def note(progress, total, message):
        news.append(message)

    host(s, quote)
    news = []
    async with site(s) as (_, ada, _), connected(ada, mode, elicitation_callback=fill) as mcp:
        done = await mcp.call_tool("desk", {"message": '{"dollars": 1}'}, progress_callback=note)
        wrong = await mcp.call_tool("desk", {"message": "One dollar."})
    assert done.structured_content["response"] == {"dollars": 3}
    assert any(each.endswith("began the action ask") for each in news)
    assert re.match("INVALID_INPUT: .*not of the type", wrong.content[0].text)
