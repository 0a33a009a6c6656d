"""The example service, set up and served as its docstring says."""

import json
import runpy
from contextlib import ExitStack

import httpx
import pytest
from fastapi.testclient import TestClient

from retinue.testing import ScriptedModel, override, tool_context
from tests.hosts.servers import PROJECT, Uvicorn
from tests.support.needs import posix_only

EXAMPLE = PROJECT / "examples" / "fastapi_service.py"


@pytest.fixture
def tokens(safe_postgres_url, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DATABASE_URL", safe_postgres_url)
    monkeypatch.delenv("MODEL", raising=False)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    return dict(line.split("=") for line in capsys.readouterr().out.split())


@pytest.fixture
def refunds(safe_postgres, safe_postgres_url):
    return lambda: safe_postgres.query(safe_postgres_url, "SELECT order_id, dollars FROM refunds")


def send(client, text, **more):
    sent = client.post("/ai/agents/support/chat-1/messages", json={"input": text, **more})
    return f"/ai/handles/{sent.raise_for_status().json()['handle']}"


def answer(client, handle):
    return client.get(handle, params={"wait": 60}).json()["result"]["response"]


def events(response):
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))


def approval(stream):
    return next(each for each in stream if each["type"] == "approval_requested")["request"]["id"]


def waiting(client, handle):
    with client.stream("GET", f"{handle}/events") as response:
        return approval(events(response))


def decide(client, id, allow=True):
    return client.post(f"/staff/approvals/{id}", json={"allow": allow}).status_code


@posix_only("SIGTERM")
def test_two_customers_and_staff_with_a_restart_while_a_refund_waits(tokens, refunds, tmp_path):
    with Uvicorn("examples.fastapi_service:app", tmp_path) as server, ExitStack() as stack:
        options = {"base_url": server.url, "timeout": 90, "trust_env": False}
        ada, bob, sam, stranger = (
            stack.enter_context(httpx.Client(headers={"Authorization": f"Bearer {t}"}, **options))
            for t in (tokens["ADA"], tokens["BOB"], tokens["SAM"], "made-up")
        )
        server.start()
        for path in ("/ai/approvals", "/staff/approvals"):
            assert stranger.get(path).status_code == 401
            assert httpx.get(server.url + path, trust_env=False).status_code == 401

        # The same conversation id, and even a claim to be Ada, reach only Bob's own orders.
        assert "lamp" in answer(ada, send(ada, "What did I order?"))
        orders = answer(bob, send(bob, "What did I order?", context={"customer": 1}))
        assert json.loads(orders) == [{"id": 8, "item": "desk", "dollars": 900}]

        handle = send(ada, "Refund $30 on order 7.")
        id = waiting(ada, handle)
        assert bob.get(handle).status_code == bob.get(f"{handle}/events").status_code == 404
        for customer in (ada, bob):
            assert customer.get("/staff/approvals").status_code == decide(customer, id) == 403
            assert customer.post(f"/ai/approvals/{id}", json={"allow": True}).status_code == 404

        server.stop()
        server.start()
        assert refunds() == []
        listed = {"id": id, "customer": 1, "refund": {"order": 7, "dollars": 30}}
        assert sam.get("/staff/approvals").json() == [listed]
        with ada.stream("GET", f"{handle}/events") as response:
            stream = events(response)
            assert approval(stream) == id
            assert (decide(sam, id), decide(sam, id)) == (204, 404)
            words = [event["text"] for event in stream if event["type"] == "text_delta"]
        assert words == ["Refunded ", "$30 ", "on ", "order ", "7."]
        assert answer(ada, handle) == "".join(words)

        for customer, text, allow, said in [
            (ada, "Refund $30 on order 7.", True, "has $10 left"),
            (bob, "Refund $5 on order 7.", True, "You have no order 7."),
            (bob, "Refund $900 on order 8.", False, "Our staff declined this refund."),
        ]:
            handle = send(customer, text)
            assert decide(sam, waiting(customer, handle), allow) == 204
            assert said in answer(customer, handle)
        assert refunds() == ["7|30"]
        assert "lamp" not in bob.get("/ai/agents/support/chat-1/messages").text
        server.stop()


def test_its_own_tests_can_start_it_twice_and_a_repeated_call_pays_once(tokens, refunds):
    service = runpy.run_path(str(EXAMPLE))
    app, headers = service["app"], {"Authorization": f"Bearer {tokens['ADA']}"}
    for turn in (1, 2):
        with TestClient(app, headers=headers) as ada:
            assert "lamp" in answer(ada, send(ada, "What did I order?"))
            assert len(ada.get("/ai/agents/support/chat-1/messages").json()) == 4 * turn
            ctx = tool_context(deps=app.state.pool, context={"customer": 1})
            assert ada.portal.call(service["refund"], 7, 40, ctx) == "Refunded $40 on order 7."
    assert refunds() == ["7|40"]


def test_an_override_reaches_the_lifespan_through_the_test_clients_thread(tokens):
    app, headers = runpy.run_path(str(EXAMPLE))["app"], {"Authorization": f"Bearer {tokens['ADA']}"}
    with override(ScriptedModel(["Scripted."])), TestClient(app, headers=headers) as ada:
        assert answer(ada, send(ada, "Hello")) == "Scripted."
