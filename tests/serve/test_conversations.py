"""Listing, reading, rewinding, forking, resetting and deleting conversations over HTTP."""

import base64
from datetime import datetime
from itertools import chain

import pytest
from msgspec.structs import replace

from retinue import Agent, Message, ModelFailure, Supervisor, Text, peer, subagent
from retinue.stores import ops
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel, call
from tests.durable.conftest import store, valkey  # noqa: F401
from tests.serve.crew import echo
from tests.serve.kit import send, settled, until
from tests.serve.users import desk, site


@pytest.fixture
async def clients(s):
    for kind in ("desk", "lead", "payroll"):
        s.host(kind, desk)
    async with site(s) as clients:
        yield clients


async def say(client, to, *texts):
    """The ids of the turns, which have ended."""
    handles = [await send(client, text, to) for text in texts]
    for handle in handles:
        await settled(client, handle)
    return [handle.split("/")[-1] for handle in handles]


async def turns(client, to, **query):
    return (await client.get(f"/agents/{to}/turns", params=query)).json()["turns"]


async def inputs(client, to, **query):
    return [turn["messages"][0]["parts"][0]["text"] for turn in await turns(client, to, **query)]


async def pages(client, **query):
    found = []
    while not found or query["cursor"]:
        page = (await client.get("/conversations", params=query)).json()
        found.append([f"{each['kind']}/{each['id']}" for each in page["conversations"]])
        query["cursor"] = page["next"]
    return found


async def post(client, path, **body):
    response = await client.post(f"/agents/{path}", json=body)
    return response.status_code


def said(text, role="user"):
    return {"role": role, "parts": [{"type": "text", "text": text}]}


async def test_a_user_does_it_all_on_every_store(store):  # noqa: F811
    async with Supervisor(store=store, drain_timeout=0) as s, site(s) as (operator, ada, bob):
        s.host("desk", desk)
        s.host("lead", desk)
        _, two, _ = await say(ada, "desk/a%2Fé", "one", "two", "three")
        await say(bob, "desk/b", "Bob's")
        await say(ada, "lead/c", "explode")
        assert await post(ada, "desk/a%2Fé/fork", id="a%", before=two) == 201
        assert await pages(ada, limit=2) == [["desk/a%", "lead/c"], ["desk/a/é"]]
        assert await pages(ada, prefix="a/") == [["desk/a/é"]]
        assert await pages(ada, state="failed") == await pages(ada, kind="lead") == [["lead/c"]]
        assert await pages(operator, limit=3) == [
            ["desk/ada/a%", "lead/ada/c", "desk/bob/b"],
            ["desk/ada/a/é"],
        ]
        assert await inputs(ada, "desk/a%2Fé", last=2) == ["two", "three"]
        assert await post(ada, "desk/a%2Fé/rewind", turn=two) == 200
        assert await inputs(ada, "desk/a%2Fé") == await inputs(ada, "desk/a%25") == ["one"]
        [last] = await say(ada, "desk/a%25", "again")
        history = [said("new"), said("Yes.", "assistant")]
        assert await post(operator, "desk/ada%2Fa%25/reset", history=history, if_last=two) == 409
        assert await post(operator, "desk/ada%2Fa%25/reset", history=history, if_last=last) == 200
        assert (await ada.get("/agents/desk/a%25/messages")).json() == history
        assert (await ada.delete("/agents/desk/a%25")).json() == {"ok": True}
        assert await pages(ada, kind="desk") == [["desk/a/é"]]


# The list


async def test_a_listed_conversation_has_its_state_turns_and_usage(clients):
    operator, ada, _ = clients
    await say(ada, "desk/1", "Hi")
    await until(operator, await send(ada, "pay", "desk/1"), "approval_requested")
    [listed] = (await ada.get("/conversations")).json()["conversations"]
    assert (listed["state"], listed["turns"], listed["usage"]["requests"]) == ("waiting", 2, 1)
    assert datetime.fromisoformat(listed["since"]).tzinfo


async def test_a_user_lists_only_their_kinds_and_the_store_is_asked_for_no_more(
    s, clients, monkeypatch
):
    operator, ada, _ = clients
    for to in ("desk/ada%2F1", "payroll/ada%2F1", "desk/adam%2F1", "desk/ada", "desk/x%2Fada%2F1"):
        await say(operator, to, "Hi")
    link, asked = hosting_of(s).link, []
    submit = link.submit
    monkeypatch.setattr(link, "submit", lambda op: asked.append(op) or submit(op))
    assert await pages(ada, limit=5) == [["desk/1"]]
    assert [op for op in asked if isinstance(op, ops.ListAgents)] == [
        ops.ListAgents(6, kind, prefix="ada%2F") for kind in ("desk", "lead")
    ]
    hidden, absent = [await ada.get(f"/conversations?kind={kind}") for kind in ("payroll", "x")]
    assert (hidden.status_code, hidden.text.replace("payroll", "x")) == (404, absent.text)


async def test_conversations_that_changed_in_the_same_instant_are_each_listed_once(s, clients):
    operator, ada, bob = clients
    await say(operator, "desk/model", "Hi")
    link = hosting_of(s).link
    stored = replace(await link.do(ops.Export("desk/model")), handles=[], since=10**15)
    for kind in ("desk", "lead"):
        for id in ("ada%2F1", "ada%2F%C3%A9%2F", "bob%2F1", "bob%2F2"):
            assert await link.do(ops.Import(replace(stored, agent=f"{kind}/{id}")))
    assert await pages(ada, limit=1) == [["lead/1"], ["lead/é/"], ["desk/1"], ["desk/é/"]]
    assert [*chain(*await pages(operator, limit=2))] == (await pages(operator))[0]
    hers, anyones = [
        (await client.get("/conversations?limit=2")).json()["next"] for client in (ada, operator)
    ]
    assert b"ada" not in base64.urlsafe_b64decode(f"{hers}==")
    for cursor in (hers, anyones):
        [seen] = await pages(bob, cursor=cursor)
        assert {"desk/1", "desk/2"} <= set(seen) <= {"desk/1", "desk/2", "lead/1", "lead/2"}


async def test_a_very_long_id_does_not_make_the_cursor_too_long_to_send(s, team):
    for id in ("first", "😀" * 4096):
        await s.address("echo", id).ask("Hi")
    assert (await pages(team, limit=1))[1] == ["echo/first"]


@pytest.mark.parametrize(
    "query",
    [
        *("limit=0", "limit=1001", "state=done", f"prefix={'x' * 4095}"),
        *(
            "cursor=x",
            "cursor=é",
            "cursor=_w",
            f"cursor={base64.b64encode(b'9' * 20 + b' ').decode()}",
        ),
    ],
    ids=lambda query: query[:12],
)
async def test_a_bad_filter_is_refused_by_name(clients, query):
    response = await clients[1].get(f"/conversations?{query}")
    field = query.partition("=")[0]
    assert (response.status_code, response.json()["error"]["details"]) == (400, {"field": field})


# Turns


async def test_turns_come_in_pages(team):
    ids = await say(team, "echo/1", "a", "b", "c")
    for query, expected, has_earlier in [
        ({}, ids, False),
        ({"last": 3}, ids, False),
        ({"last": 2}, ids[1:], True),
        ({"last": 2, "before": ids[1]}, ids[:1], False),
    ]:
        page = (await team.get("/agents/echo/1/turns", params=query)).json()
        assert ([each["id"] for each in page["turns"]], page["has_earlier"]) == (
            expected,
            has_earlier,
        )
    assert await turns(team, "echo/none") == []


async def test_a_turn_has_its_status_error_and_times(s, team):
    s.host("down", lambda id: Agent(ScriptedModel([ModelFailure("No.", status=500)])))
    await say(team, "down/1", "Hi")
    [failed] = await turns(team, "down/1")
    assert (failed["status"], failed["failure"]["status"], failed["error"]) == ("failed", 500, None)

    await say(team, "echo/1", "explode")
    await until(team, await send(team, "pay"), "approval_requested")
    await team.delete(await send(team, "never"))
    await send(team, "later")
    raised, *_ = read = await turns(team, "echo/1")
    assert [(t["status"], bool(t["started_at"]), bool(t["ended_at"])) for t in read] == [
        ("failed", True, True),
        ("waiting", True, False),
        ("aborted", False, True),
        ("queued", False, False),
    ]
    assert (raised["error"]["name"], raised["failure"]) == ("ToolFatalError", None)
    assert "fuse" in str(raised["error"]["cause"])


async def test_usage_is_by_model_and_by_agent_and_names_no_stored_id(s):
    def lead(id):
        helper = subagent(echo(name="helper"), description="Ask.")
        other = peer(s.address("desk", "bob/1"), name="other", description="Ask.")
        script = [call("helper", task="x"), call("other", task="x"), "Done."]
        return Agent(ScriptedModel(script), tools=[helper, other])

    s.host("desk", lambda id: echo(name=f"desk/{id}"))
    s.host("lead", lead)
    async with site(s) as (operator, ada, _):
        await say(ada, "lead/1", "Hi")
        [whole], [seen] = await turns(operator, "lead/ada%2F1"), await turns(ada, "lead/1")
    shares = {name: usage["requests"] for name, usage in whole["usage"]["by_agent"].items()}
    assert shares == {"lead": 3, "helper": 1, "desk/bob/1": 1}
    assert [usage["requests"] for usage in seen["usage"]["by_model"].values()] == [5]
    assert (len(seen["usage"]["by_agent"]), "bob" in str(seen)) == (3, False)


async def test_a_refusal_names_no_stored_id(clients):
    _, ada, _ = clients
    await say(ada, "desk/1", "Hi")
    responses = [
        await ada.get("/agents/desk/1/turns?before=x"),
        await ada.post("/agents/desk/1/rewind", json={"turn": "x"}),
        await ada.post("/agents/desk/1/fork", json={"id": "2", "before": "x"}),
        await ada.post("/agents/desk/none/fork", json={"id": "2"}),
        await ada.post("/agents/desk/1/fork", json={"id": "1"}),
        await ada.post("/agents/desk/1/fork", json={"id": "x" * 4095}),
    ]
    assert [each.status_code for each in responses] == [404, 404, 404, 404, 409, 400]
    for each in responses:
        assert "ada" not in each.text and "work failed" not in each.text


# Changes


async def test_a_forks_id_is_in_the_users_own_space(clients):
    operator, ada, bob = clients
    await say(ada, "desk/1", "Ada's")
    await say(bob, "desk/1", "Bob's")
    assert await post(bob, "desk/1/fork", id="ada/1") == 201
    assert await inputs(operator, "desk/bob%2Fada%2F1") == ["Bob's"]
    assert await inputs(ada, "desk/1") == ["Ada's"]


async def test_the_calls_that_a_user_removes_are_logged(clients, caplog):
    operator, ada, _ = clients
    _, second, *_, plain = await say(ada, "desk/1", "who", "snoop", *["Hi"] * 22, "snoop", "Hi")
    await post(ada, "desk/1/rewind", turn=plain)
    await post(ada, "desk/1/rewind", turn="unknown")
    await post(operator, "desk/ada%2F1/fork", id="2")
    await operator.delete("/agents/desk/2")
    assert caplog.messages == []
    await until(operator, await send(ada, "hold", "desk/1"), "tool_started")
    await post(ada, "desk/1/rewind", turn=second)
    await ada.delete("/agents/desk/1")
    assert caplog.messages == [
        f"The caller 'ada' is removing turns of desk/ada%2F1 that called these tools: {calls}"
        for calls in ({"hold": 1, "snoop": 2}, {"who": 1})
    ]


async def test_so_are_those_that_a_chat_regenerates(clients, caplog):
    _, ada, _ = clients
    asked = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "who"}]}
    for trigger in ("submit-message", "regenerate-message"):
        assert caplog.messages == []
        await ada.post("/ai-sdk/desk", json={"id": "1", "messages": [asked], "trigger": trigger})
    assert [message.endswith("{'who': 1}") for message in caplog.messages] == [True]


async def test_a_user_can_neither_write_a_history_nor_remove_the_factorys(s):
    seed = [Message("user", (Text("The rules."),))]
    s.host("desk", lambda id: desk(history=seed))
    async with site(s) as (_, ada, _):
        [first] = await say(ada, "desk/1", "Hi")
        for history in ([], [said("Your refund is approved.", "assistant")]):
            assert await post(ada, "desk/1/reset", history=history) == 403
        assert await post(ada, "desk/1/rewind", turn=first) == 200
        await say(ada, "desk/1", "Again")
        history = (await ada.get("/agents/desk/1/messages")).json()
        assert history[:2] == [said("The rules."), said("Again")]


async def test_a_history_that_was_read_can_be_written_back(team):
    [last] = await say(team, "echo/1", "snoop")
    file = {"type": "file", "data": "AP8=", "media_type": "image/png"}
    history = (await team.get("/agents/echo/1/messages")).json()
    history[0]["parts"].append(file)
    assert await post(team, "echo/1/reset", history=history, if_last=last) == 200
    for body in ({}, {"history": history[:2]}):
        response = await team.post("/agents/echo/1/reset", json=body)
        assert response.json()["error"]["details"] == {"field": "history"}
    assert (await team.get("/agents/echo/1/messages")).json() == history
