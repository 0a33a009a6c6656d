import logging
import re

import pytest

from retinue import Supervisor
from retinue.serve import exchange
from retinue.stores import ops
from tests.serve.crew import echo
from tests.serve.kit import TOKEN, raw_request, send, serving, settled

MESSAGES = "/agents/echo/1/messages"
RUN = b'"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "Hi"}]'


async def test_every_route_but_health_needs_the_token_which_is_never_logged(team, caplog):
    caplog.set_level(logging.DEBUG)
    paths = (await team.get("/openapi.json")).json()["paths"]
    routes = [(m, re.sub("{.*?}", "echo", p)) for p in paths if p != "/healthz" for m in paths[p]]
    routes += [("get", "/openapi.json"), ("get", "/nowhere"), ("get", "/healthz%2F..%2Ftree")]
    assert len(routes) >= 13
    del team.headers["authorization"]
    wrong = [TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", b"Bearer \xff"]
    for method, path in routes:
        for headers in [{}, *({"Authorization": each} for each in wrong)]:
            response = await team.request(method, path, headers=headers, json={"input": "x"})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            assert TOKEN[:-1] not in response.text
    assert TOKEN[:-1] not in caplog.text
    assert (await team.get("/healthz")).json() == {"ok": True}
    assert (await team.get(MESSAGES, headers={"Authorization": f"bearer {TOKEN}"})).json() == []


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (MESSAGES, b"", "input"),
        (MESSAGES, b"{", "body"),
        (MESSAGES, b"[]", "body"),
        (MESSAGES, b'{"input": "\xff"}', "body"),
        (MESSAGES, b'{"input": %b}' % (b"[" * 100_000), "body"),
        (MESSAGES, b'{"input": null}', "input"),
        (MESSAGES, b'{"input": "x", "key": 1}', "key"),
        (MESSAGES, b'{"input": "x", "key": "%b"}' % (b"k" * 4097), "key"),
        (MESSAGES, b'{"input": "x", "context": []}', "context"),
        (MESSAGES, b'{"input": "x", "outptu": {}}', "outptu"),
        (MESSAGES, b'{"input": "x", "output": {"type": "wood"}}', "output"),
        (MESSAGES, b'{"input": "x", "output": {"$schema": []}}', "output"),
        (MESSAGES, b'{"input": "x", "output": {"$schema": "http://["}}', "output"),
        (MESSAGES, b'{"input": "x", "output": {"pattern": "a{99999999999999999999}"}}', "output"),
        ("/agents/echo/%FF/messages", b'{"input": "x"}', "id"),
        (f"/agents/echo/{'i' * 4097}/messages", b'{"input": "x"}', "id"),
        ("/agents/echo/1/steer", b"{}", "text"),
        ("/ag-ui/echo", b'{%b, "state": %b}' % (RUN, b"[" * 100 + b"]" * 100), "body"),
        ("/approvals/1", b'{"allow": "yes"}', "allow"),
    ],
    ids=lambda value: repr(value[-30:]),
)
async def test_a_malformed_request_gets_400_with_the_field(team, path, body, field):
    response = await team.post(path, content=body)
    assert (response.status_code, response.json()["error"]["details"]) == (400, {"field": field})


async def test_a_malformed_parameter_gets_400(team):
    handle = await send(team, "x")
    for wait in ("soon", "-1", "nan", "601"):
        response = await team.get(handle, params={"wait": wait})
        assert response.json()["error"]["details"] == {"field": "wait"}
    response = await team.get(f"{handle}/events", headers={"Last-Event-ID": "x"})
    assert response.json()["error"]["details"] == {"field": "Last-Event-ID"}


async def test_a_byte_order_mark_and_half_a_surrogate_are_no_obstacle(team):
    response = await team.post(MESSAGES, content=b'\xef\xbb\xbf{"input": "a\\ud83d"}')
    status = await settled(team, f"/handles/{response.json()['handle']}")
    assert status["result"]["response"] == "a\ufffd"


async def test_what_is_unknown_gets_404_and_another_method_405(team):
    for method, path in [
        ("POST", "/agents/ecko/1/messages"),
        ("GET", "/agents/ecko/1/messages"),
        ("POST", "/agents/ecko/1/clear"),
        ("POST", "/agents/ecko/1/steer"),
        ("GET", "/agents/echo/a/b/messages"),
        ("GET", "/handles/1"),
        ("DELETE", "/handles/1"),
        ("GET", "/handles/1/events"),
    ]:
        response = await team.request(method, path)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "NOT_FOUND")
    response = await team.put(MESSAGES)
    assert response.status_code == 405
    assert set(response.headers["allow"].split(", ")) == {"GET", "HEAD", "POST"}


async def test_a_body_may_reach_the_limit_and_not_pass_it(team):
    full = b'{"input": "x"}'.ljust(16 * 2**20)

    async def chunked():
        yield full
        yield full

    for content in (full + b" ", chunked()):
        response = await team.post(MESSAGES, content=content)
        assert response.status_code == 413
        assert "16 MiB" in response.json()["error"]["message"]
    assert (await team.post(MESSAGES, content=full)).status_code == 202


@pytest.mark.parametrize("path", [MESSAGES, "/ag-ui/echo", "/mcp"])
async def test_a_body_of_too_many_values_gets_413(team, path):
    response = await team.post(path, content=b'{"input": [%b0]}' % (b"[]," * 500_000))
    assert response.status_code == 413
    assert "1,000,000" in response.json()["error"]["message"]


async def test_a_body_that_never_ends_gets_408(team, monkeypatch):
    monkeypatch.setattr(exchange, "BODY_TIMEOUT", 0.05)
    monkeypatch.setattr(exchange, "_SKIP_TIMEOUT", 0.05)
    async with await raw_request(team, "/tree", "Content-Length: 9") as stream:
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 408")


async def test_a_full_inbox_gets_429(team, monkeypatch):
    monkeypatch.setattr(ops, "INBOX_CAPACITY", 2)
    responses = [await team.post(MESSAGES, json={"input": "hold"}) for _ in range(4)]
    assert (responses[0].status_code, responses[-1].status_code) == (202, 429)
    assert responses[-1].headers["retry-after"] == "1"
    await send(team, "x", to="echo/2")


async def test_a_supervisor_that_has_ended_gives_503():
    s = Supervisor()
    async with serving(s) as client:
        async with s:
            s.host("echo", echo)
        assert (await client.get("/healthz")).status_code == 503
        assert (await client.post(MESSAGES, json={"input": "x"})).status_code == 503


async def test_a_fault_gives_500_and_is_told_only_to_the_log(s, client, monkeypatch, caplog):
    monkeypatch.setattr(s, "tree", lambda: 1 / 0)
    response = await client.get("/tree")
    assert (response.status_code, response.json()["error"]["code"]) == (500, "SERVER_ERROR")
    assert "division" not in response.text
    assert (await client.get("/healthz")).status_code == 200
    assert "division" in caplog.text
