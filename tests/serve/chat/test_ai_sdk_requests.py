"""What only a hand-made request can show."""

import pytest

from retinue.testing import call
from tests.serve.chat.kit import DEFER, decided_meanwhile, host, refunding
from tests.serve.kit import events_in


def asking(*parts, id="m", **more):
    parts = list(parts) or [{"type": "text", "text": "Go."}]
    return {"id": "t", "messages": [{"id": id, "role": "user", "parts": parts}]} | more


def approving(request, approved=True, **more):
    part = {"type": "tool-refund", "state": "approval-responded"}
    part["approval"] = {"id": request.id, "approved": approved}
    message = {"id": request.id.partition(".")[0], "role": "assistant", "parts": [part]}
    return {"id": "t", "message": message} | more


async def chunks_of(client, body):
    response = await client.post("/ai-sdk/lead", json=body)
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    assert response.text.endswith("data: [DONE]\n\n")
    return [chunk for _, chunk in events_in(response.text.removesuffix("data: [DONE]\n\n"))]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "id"),
        ({"id": "t"}, "messages"),
        (asking({"type": "data-form", "data": {}}), "messages[0].parts"),
        (asking({"type": "text", "text": 7}), "messages[0].parts[0].text"),
        (asking({"type": "file", "url": "https://example.com/a.png"}), "messages[0].parts[0].url"),
        (asking({"type": "file", "url": "data:image/png;base64,?"}), "messages[0].parts[0].url"),
    ],
)
async def test_a_malformed_body_gets_400_with_the_field(s, client, body, field):
    host(s, [])
    response = await client.post("/ai-sdk/lead", json=body)
    assert (response.status_code, response.json()["error"]["details"]) == (400, {"field": field})
    assert await s.address("lead", "t").history() == ()


async def test_a_repeat_is_the_same_turn_and_then_there_is_nothing_to_resume_or_stop(s, client):
    model = host(s, ["First.", "Second."])
    for _ in range(2):
        assert [c["delta"] for c in await chunks_of(client, asking()) if "delta" in c] == ["First."]
    edited = await client.post("/ai-sdk/lead", json=asking({"type": "text", "text": "Stay."}))
    assert (edited.status_code, len(model.requests)) == (409, 1)
    assert (await client.get("/ai-sdk/lead/t/stream")).status_code == 204
    assert (await client.post("/ai-sdk/lead/t/stop")).json() == {"stopped": False}


async def test_an_approval_is_answered_only_plainly_and_from_its_own_chat(s, client):
    host(s, [call("refund", order=1)], tools=[refunding(paid := [])], hooks=DEFER)
    await chunks_of(client, asking())
    [request] = await s.approvals()
    for body, status in (approving(request, id="other"), 404), (approving(request, "yes"), 400):
        assert (await client.post("/ai-sdk/lead", json=body)).status_code == status
    stop = {"assistantMessage": approving(request)["message"]}
    assert (await client.post("/ai-sdk/lead/other/stop", json=stop)).json() == {"stopped": False}
    assert (await chunks_of(client, asking()))[-1]["finishReason"] == "tool-calls"
    assert (paid, await s.approvals()) == ([], [request])


async def test_the_chat_cannot_decide_an_operators_request(s, client):
    tools = [refunding(paid := [], "operator")]
    host(s, [call("refund", order=1), "Done."], tools=tools, hooks=DEFER)
    async for event in s.address("lead", "t").send("Go.").events():
        if request := getattr(event, "request", None):
            break
    chunks = await decided_meanwhile(s, lambda: chunks_of(client, approving(request)), False)
    assert (paid, chunks[-1]["finishReason"]) == ([], "stop")


async def test_a_steer_and_a_reset_load_as_messages_with_ids_of_their_own(s, client):
    host(s, ["One.", call("refund", order=1), "Two."], tools=[refunding([])], hooks=DEFER)
    address = s.address("lead", "t")
    await address.ask("First.")
    await address.reset(await address.history())
    await chunks_of(client, asking())
    handle = await address.steer("Never mind.", interrupt=True)
    await handle.result()
    messages = (await client.get("/ai-sdk/lead/t/messages")).json()
    said = [each["parts"][-1].get("text") or each["parts"][-1]["state"] for each in messages]
    assert said == ["First.", "One.", "Go.", "output-error", "Never mind.", "Two."]
    assert len({each["id"] for each in messages}) == 6
