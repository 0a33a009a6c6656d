"""Both protocols keep the rules for a caller who is no operator."""

import json
import re

import pytest

from retinue import Agent, Deny, Hooks, ModelFailure
from retinue.stores.ops import ListRequests
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel
from tests.serve.users import SECRET, desk, site


@pytest.fixture(params=["useChat", "copilotKit"])
async def visit(request, s, open_page):
    """Opens a user's page. It says something, and gives all that it shows as text."""
    is_use_chat = request.param == "useChat"
    async with site(s) as (server, _, _):

        async def visit(user):
            headers = {"Cookie": f"user={user}"}
            page = await open_page(
                request.param, server=server, headers=headers, humanInTheLoop="confirm"
            )

            async def say(text=None, *, until=None, approve=False):
                code = f"chat.sendMessage({{text: '{text}'}})" if is_use_chat else f"say('{text}')"
                if approve:
                    code = "answer(asked[0], true)" if is_use_chat else "card.respond(true)"
                if until is None:
                    return json.dumps(vars(await page(f"await {code}")))
                shown = f"JSON.stringify(state()).includes('{until}')"
                if until == "asked":
                    shown = "idle && asked.length" if is_use_chat else "card"
                return json.dumps(vars(await page(code if text or approve else "", until=shown)))

            return say

        yield visit


async def test_each_user_has_their_own_conversation_context_and_budget(s, visit):
    contexts = []
    s.host("lead", lambda id: desk(system=lambda ctx: contexts.append(ctx.context) or "Help."))
    await (await visit("ada"))("who")
    assert not re.search(r"\bada\b", await (await visit("bob"))("who"))
    await (await visit("poor"))("who")
    lengths = [len(await s.address("lead", f"{n}/t").history()) for n in ("ada", "bob", "poor")]
    assert lengths == [4, 4, 3]
    assert (contexts[0]["who"], contexts[0].keys()) == ("ada", {"who", "plan", "client"})
    assert contexts[0]["client"].keys() <= {"ag_ui", "ai_sdk"}


async def test_a_user_approves_their_own_call_and_waits_for_staff_on_another(s, visit):
    s.host("lead", desk)
    ada, bob = await visit("ada"), await visit("bob")
    await ada("confirm", until="asked")
    assert "Got: paid" not in await bob("pay", until="waiting")
    assert SECRET not in await ada(approve=True, until="Got: confirmed")
    [request] = await s.approvals()
    await s.decide(request.id, True)
    assert SECRET not in await bob(until="Got: paid")


async def test_a_user_is_told_that_something_failed_and_not_why(s, visit):
    async def crash() -> None:
        raise KeyError(SECRET)

    def fail(ctx):
        raise KeyError(SECRET)

    def agent(id):
        if id == "down/t":
            return Agent(ScriptedModel([ModelFailure(SECRET)]))
        return desk(id, crash, hooks=Hooks(), **({"system": fail} if id == "broken/t" else {}))

    s.host("lead", agent)
    for user, text, told in [
        ("down", "Hi", "provider gave an error"),
        ("broken", "Hi", "An operator can see why"),
        ("ada", "crash", "The call failed."),
        ("bob", "explode", "An operator can see why"),
    ]:
        shown = await (await visit(user))(text)
        assert told in shown and SECRET not in shown and "It broke" not in shown


async def test_a_loaded_conversation_tells_no_more_than_its_stream_did(s):
    async def crash() -> None:
        raise KeyError(SECRET)

    s.host("lead", lambda id: desk(id, crash))
    await s.address("lead", "ada/t").ask("crash")
    async with site(s) as (operator, ada, _):
        assert SECRET in (await operator.get("/ai-sdk/lead/ada%2Ft/messages")).text
        run = {"threadId": "t", "runId": "r", "messages": []}
        for got in (
            await ada.get("/ai-sdk/lead/t/messages"),
            await ada.post("/ag-ui/lead", json=run),
        ):
            assert "The call failed." in got.text and SECRET not in got.text


async def test_a_user_reads_none_of_anothers_requests_from_the_store(s, monkeypatch):
    s.host("lead", desk)
    link, queries = hosting_of(s).link, []

    async def do(op, do=link.do):
        answer = await do(op)
        if isinstance(op, ListRequests):
            queries.append(op)
            assert b"bob" not in b"".join(each.data for each in answer)
        return answer

    async def say(client, id):
        message = {"id": id, "role": "user", "parts": [{"type": "text", "text": "confirm"}]}
        got = await client.post("/ai-sdk/lead", json={"id": "t", "message": message})
        assert "tool-approval-request" in got.text

    async with site(s) as (_, ada, bob):
        await say(bob, "first")
        monkeypatch.setattr(link, "do", do)
        await say(ada, "first")
        await say(ada, "second")
        [request] = (await ada.get("/approvals")).json()
        assert (await ada.post(f"/approvals/{request['id']}", json={"allow": True})).is_success
    assert [op.ids for op in queries].count(None) == 1  # Only the list is a search.


async def test_a_loaded_chat_puts_no_words_in_the_users_mouth(s):
    hooks = Hooks(check_output=lambda _, text: Deny(SECRET) if text == "Bad." else None)
    s.host("lead", lambda id: Agent(ScriptedModel(["Bad.", "Good."]), hooks=hooks))
    await s.address("lead", "ada/t").ask("Hi")
    async with site(s) as (operator, ada, _):
        for client, id in (ada, "t"), (operator, "ada%2Ft"):
            messages = (await client.get(f"/ai-sdk/lead/{id}/messages")).json()
            assert [each["role"] for each in messages] == ["user", "assistant"]
        run = await ada.post("/ag-ui/lead", json={"threadId": "t", "runId": "r", "messages": []})
        assert (run.text.count('"role":"user"'), "Good." in run.text) == (1, True)
