"""Requests that only look like a regenerate or an edit, and those that race or are refused."""

from hashlib import sha256

import pytest
import trio

from retinue import Message, PromptCompactor, Supervisor, Text
from retinue.stores import ops
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel
from tests.serve.chat.kit import DEFER, host, numbering, paying, refunding, stored_texts
from tests.serve.kit import events_in, serving
from tests.serve.users import site


def said(text, id=None):
    return {"id": id or text, "role": "user", "parts": [{"type": "text", "text": text}]}


async def post(client, *messages, **fields):
    """The chunks of the AI SDK's response, or the code of its refusal."""
    response = await client.post("/ai-sdk/lead", json={"id": "t", "messages": messages} | fields)
    if response.is_error:
        return response.json()["error"]["code"]
    return [chunk for _, chunk in events_in(response.text.removesuffix("data: [DONE]\n\n"))]


async def regenerate(client, *messages, **fields):
    return await post(client, *messages, trigger="regenerate-message", **fields)


def text_in(events):
    return "".join(e["delta"] for e in events if isinstance(e.get("delta"), str))


async def run(client, *texts, **fields):
    messages = [{"id": text, "role": "user", "content": text} for text in texts]
    body = {"threadId": "t", "runId": "r", "messages": messages} | fields
    return [event for _, event in events_in((await client.post("/ag-ui/lead", json=body)).text)]


def state_after(events):
    [patch] = [event["delta"] for event in events if event["type"] == "STATE_DELTA"][-1]
    return {patch["path"][1:]: patch["value"]}


async def load(client):
    return (await client.get("/ai-sdk/lead/t/messages")).json()


async def test_one_regenerate_on_two_servers_at_once_runs_once(tmp_path):
    paid, answers, store = [], [], f"sqlite:///{tmp_path}/agents.db"

    async def click(client, id):
        answers.append(text_in(await regenerate(client, said("Pay"), messageId=id)))

    async with Supervisor(store=store) as s, Supervisor(store=store) as other:
        script = numbering()
        for each in s, other:
            host(each, script, tools=[paying(paid)])
        async with serving(s) as one, serving(other) as two:
            id = (await post(one, said("Pay")))[0]["messageId"]
            async with trio.open_nursery() as nursery:
                for client in one, two, one, two:
                    nursery.start_soon(click, client, id)
            await post(two, said("Pay"), said("B"))
            await click(one, id)
            assert await stored_texts(s.address("lead", "t")) == ["Pay", "Pay 4", "B", "B 5"]
    assert (paid, answers) == ([1, 3], ["Pay 4"] * 5)


async def test_of_two_edits_at_once_one_is_refused(s, client):
    async def edit(text):
        results[text] = await post(client, said(text, first["id"]), messageId=first["id"])

    host(s, numbering())
    await s.address("lead", "t").ask("A")
    [first, _], results = await load(client), {}
    link = hosting_of(s).link
    both_have_read, readers = trio.Event(), []

    async def do(op, do=link.do):
        answer = await do(op)
        if isinstance(op, ops.ReadTurns):
            readers.append(op)
            if len(readers) == 2:
                both_have_read.set()
            await both_have_read.wait()
        return answer

    link.do = do
    async with trio.open_nursery() as nursery:
        for text in "BC":
            nursery.start_soon(edit, text)
    [winner] = [text for text, result in results.items() if result != "CONFLICT"]
    assert await stored_texts(s.address("lead", "t")) == [winner, text_in(results[winner])]


async def test_an_ag_ui_request_that_comes_again_replaces_nothing(s, client):
    host(s, numbering(), tools=[paying(paid := [])])
    for _ in range(2):
        first = await run(client, "Pay", state={})
    for _ in range(2):
        again = await run(client, "Pay", state=state_after(first))
    await run(client, "Pay", "B", state=state_after(again))
    for state in {}, state_after(first), None:
        assert text_in(await run(client, "Pay", state=state)).endswith("Pay 4")
    assert await stored_texts(s.address("lead", "t")) == ["Pay", "Pay 4", "B", "B 5"]
    assert paid == [1, 3]


async def test_messages_that_come_alone_remove_nothing_unless_they_say_so(s, client):
    host(s, numbering())
    for text in "ABAB":
        await post(client, said(text))
        await run(client, text)
    assert await post(client, said("C", id="A")) == "KEY_CONFLICT"
    assert await regenerate(client, said("A")) == "CONFLICT"
    assert await regenerate(client, said("D"), messageId="gone") == "CONFLICT"
    assert await stored_texts(s.address("lead", "t")) == ["A", "A 1", "B", "B 2"]


async def test_a_page_that_comes_back_from_a_cache_removes_nothing(s, client):
    host(s, numbering())
    await post(client, said("A"))
    cached = await load(client)
    await post(client, *cached, said("B"))
    assert await post(client, *cached, said("C")) == "CONFLICT"
    assert await stored_texts(s.address("lead", "t")) == ["A", "A 1", "B", "B 2"]


async def test_a_retry_after_the_handle_expired_is_answered_from_the_transcript():
    async with Supervisor(retention=0.01) as s, serving(s) as client:
        host(s, numbering(), tools=[paying(paid := [])])
        first = await post(client, said("Pay"))
        await trio.sleep(0.02)
        again = await post(client, said("Pay"))
    assert (again[:-1], again[-1]["finishReason"], paid) == (first[:-1], "stop", [1])


async def test_a_turn_of_the_first_release_is_found_by_its_messages_id(s, client):
    host(s, numbering())
    await s.address("lead", "t").ask("A", key=f"ag-ui:{sha256(b'A').hexdigest()}")
    assert text_in(await run(client, "A")) == "A 1"


async def test_a_refused_edit_removes_nothing(s, client, monkeypatch):
    host(s, numbering())
    await post(client, said("A"))
    await post(client, said("A"), said("B"))
    linked = said("A") | {"parts": [{"type": "file", "url": "https://example.com/a.png"}]}
    assert await post(client, linked, messageId="A") == "INVALID_REQUEST"
    monkeypatch.setattr(hosting_of(s).link.store, "max_send_mib", 1)
    assert await post(client, said("x" * 2**20, id="A"), messageId="A") == "INVALID_REQUEST"
    assert await stored_texts(s.address("lead", "t")) == ["A", "A 1", "B", "B 2"]
    monkeypatch.setattr(ops, "INBOX_CAPACITY", 0)
    assert text_in(await post(client, said("C", id="A"), messageId="A")) == "C 3"


async def test_a_chat_loads_and_rewinds_past_a_compaction(s, client):
    summaries = PromptCompactor(ScriptedModel(lambda _: "Summary."), threshold_tokens=500)
    model = host(s, numbering(), compactor=summaries)
    for text in "A", "B", "Long. " * 400, "D":
        await post(client, said(text))
    assert "A 1" not in [message.text for message in await s.address("lead", "t").history()]
    messages = await load(client)
    assert [m["parts"][-1]["text"] for m in messages[:4]] == ["A", "A 1", "B", "B 2"]
    await regenerate(client, *messages[:3], messageId=messages[3]["id"])
    assert [message.text for message in model.requests[-1].messages] == ["A", "A 1", "B"]


async def test_a_wait_for_an_operator_is_withdrawn_only_with_its_turn(s):
    host(s, numbering(), tools=[refunding(paid := [], "operator")], hooks=DEFER)
    address = s.address("lead", "ada/t")
    async for event in address.send("Pay").events():
        if hasattr(event, "request"):
            break
    await address.send("B").accepted()
    async with site(s) as (_, ada, bob):
        waiting, queued = await load(ada)
        assert queued["parts"] == said("B")["parts"]
        for client, messages, code in [
            (ada, [waiting, said("C", queued["id"])], "INVALID_REQUEST"),
            (bob, [said("C", waiting["id"])], "CONFLICT"),
        ]:
            assert await post(client, *messages, messageId=messages[-1]["id"]) == code
        assert len(await address.turns()) == 2
        await post(ada, said("D", waiting["id"]), messageId=waiting["id"])
    assert (await stored_texts(address), paid, await s.approvals()) == (["D", "D 2"], [], [])


async def test_a_message_that_joined_a_turn_is_not_replaced_alone(s, client):
    host(s, numbering(), tools=[refunding([])], hooks=DEFER)
    await post(client, said("Pay"))
    await (await s.address("lead", "t").steer("No", interrupt=True)).result()
    messages = await load(client)
    assert await regenerate(client, *messages[:3]) == "CONFLICT"
    await regenerate(client, messages[0], messageId=messages[1]["id"])
    assert await stored_texts(s.address("lead", "t")) == ["Pay"]


@pytest.mark.parametrize(("is_alone", "most"), [(False, 2), (True, 32)])
async def test_a_new_message_reads_only_the_last_turns(s, client, monkeypatch, is_alone, most):
    host(s, numbering())
    pair = Message("user", (Text("A"),)), Message("assistant", (Text("B"),))
    await s.address("lead", "t").reset(pair * 200)
    messages, link, counts = await load(client), hosting_of(s).link, []

    async def do(op, do=link.do):
        counts.append(op.count if isinstance(op, ops.ReadTurns) else 0)
        return await do(op)

    monkeypatch.setattr(link, "do", do)
    assert text_in(await post(client, *([] if is_alone else messages), said("C"))) == "C 1"
    assert sum(counts) == most
