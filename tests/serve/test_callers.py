"""What is a caller's own, and what they are shown of it."""

import json
import uuid

import pytest
import trio

from retinue import (
    Agent,
    Budget,
    Deny,
    File,
    Hooks,
    Instruct,
    ModelFailure,
    RefusalFailure,
    RetinueError,
    ToolContext,
    ToolFatalError,
    parallelize,
    peer,
    subagent,
)
from retinue.durable.answering import Answering
from retinue.messages import events
from retinue.serve import Caller
from retinue.serve.callers import view_for
from retinue.testing import ScriptedModel, call
from tests.serve.kit import follow, send, settled, until
from tests.serve.users import SECRET, as_user, desk, site


@pytest.fixture
async def clients(s):
    s.host("desk", desk)
    async with site(s) as clients:
        yield clients


async def answer(client, input, to="desk/1", **fields):
    return (await settled(client, await send(client, input, to, **fields)))["result"]["response"]


async def all_of(client, handle, to):
    """All that the client can read of a turn, as text."""
    status, stream = await settled(client, handle), await follow(client, handle)
    stored = [(await client.get(f"/agents/{to}/{part}")).json() for part in ("messages", "turns")]
    assert stored[1]["turns"]
    return json.dumps([status, stream, stored])


# Names and ids


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        (0, "0"),
        (uuid.UUID(int=7), "00000000-0000-0000-0000-000000000007"),
        ("a/b", "a%2Fb"),
        ("a%2Fb", "a%252Fb"),
        ("zoë@example.com", "zo%C3%AB%40example.com"),
        ("😀" * 256, "%F0%9F%98%80" * 256),
    ],
    ids=range(6),
)
async def test_the_stored_id_begins_with_the_name_and_is_never_shown(s, name, prefix):
    s.host("desk", desk)
    async with site(s, lambda _: Caller(name, kinds=["desk"])) as (_, user, _):
        handle = await send(user, "Hi", to="desk/x%2Fy")
        assert {tuple(e["path"]) for _, e in await follow(user, handle)} == {("desk/x%2Fy",)}
    assert len(await s.address("desk", f"{prefix}/x/y").history()) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": None}, "a str, an int or a UUID"),
        ({"name": True}, "a str, an int or a UUID"),
        ({"name": object()}, "a str, an int or a UUID"),
        ({"name": ""}, "1 to 256"),
        ({"name": "x" * 257}, "1 to 256"),
        ({"kinds": "desk"}, "is a list"),
        ({"kinds": [1]}, "kind"),
        ({"context": {"client": 1}}, "what a body gives"),
        ({"context": {"pool": object()}}, "context"),
        ({"budget": 5}, "budget"),
        ({"operator": "false"}, "operator"),
    ],
)
def test_a_caller_that_could_be_misread_is_refused(options, words):
    with pytest.raises(RetinueError, match=words):
        Caller(**{"name": "ada"} | options)


async def test_an_id_leaves_room_for_the_name(clients):
    _, ada, _ = clients
    assert await answer(ada, "Hi", to="desk/" + "x" * 4092) == "Hi"
    refused = await ada.get(f"/agents/desk/{'x' * 4093}/messages")
    assert refused.status_code == 400
    assert "4,092 characters" in refused.text


async def test_a_name_that_begins_anothers_gives_nothing_of_theirs(clients):
    operator, ada, _ = clients
    async with as_user(operator, "ad") as ad:
        assert (await ad.get(await send(ada, "Hi", "desk/1"))).status_code == 404


async def test_a_key_is_the_callers_own(clients):
    _, ada, bob = clients
    first = await send(ada, "Ada's", "desk/1", key="k")
    assert await answer(bob, "Bob's", key="k") == "Bob's"
    assert await send(ada, "Ada's", "desk/1", key="k") == first
    conflict = await ada.post("/agents/desk/1/messages", json={"input": "Other", "key": "k"})
    assert conflict.status_code == 409
    assert "ada" not in conflict.text


async def test_a_kind_that_is_taken_away_takes_its_handles_and_approvals(s):
    kinds = ["desk"]
    s.host("desk", desk)
    async with site(s, lambda _: Caller("ada", kinds=kinds)) as (operator, ada, _):
        await until(operator, handle := await send(ada, "confirm", "desk/1"), "approval_requested")
        kinds.clear()
        assert (await ada.get(handle)).status_code == 404
        assert (await ada.get("/approvals")).json() == []


async def test_an_operator_by_cookie_has_every_kind_and_the_stored_ids(s, clients):
    operator, ada, _ = clients
    s.host("payroll", desk)
    await until(operator, handle := await send(ada, "pay", "desk/1"), "approval_requested")
    async with as_user(operator, "staff") as staff:
        assert (await staff.get("/tree")).status_code == 200
        got = await answer(staff, "who", "payroll/1", context={"who": "x", "ticket": 7})
        assert json.loads(got.removeprefix("Got: ")) == {"who": "staff", "ticket": 7}
        [request] = (await staff.get("/approvals")).json()
        assert (request["path"], request["context"]["who"]) == (["desk/ada%2F1"], "ada")
        await staff.post(f"/approvals/{request['id']}", json={"allow": True})
        assert (await settled(staff, handle))["result"]["response"] == "Got: paid"
        assert len((await staff.get("/agents/desk/ada%2F1/messages")).json()) == 4


# Context and budget


async def test_a_body_cannot_pass_for_the_callers_context(clients):
    _, ada, _ = clients
    assert await answer(ada, "who") == 'Got: {"who":"ada"}'
    got = await answer(ada, "who", context={"who": "bob"})
    assert json.loads(got.removeprefix("Got: ")) == {"who": "ada", "client": {"who": "bob"}}


async def test_a_steer_that_becomes_a_send_has_their_context(clients):
    _, ada, _ = clients
    steered = (await ada.post("/agents/desk/1/steer", json={"text": "who"})).json()
    result = (await settled(ada, f"/handles/{steered['handle']}"))["result"]
    assert result["response"] == 'Got: {"who":"ada"}'


async def test_their_budget_bounds_each_send_and_no_body_lifts_it(clients):
    async with as_user(clients[0], "poor") as poor:
        for route, field in ("messages", "input"), ("steer", "text"):
            sent = (await poor.post(f"/agents/desk/1/{route}", json={field: "who"})).json()
            result = (await settled(poor, f"/handles/{sent['handle']}"))["result"]
            assert (result["stopped"], result["usage"]["requests"]) == ("budget", 1)
            for more in ("budget", "options", "history"):
                refused = await poor.post(f"/agents/desk/1/{route}", json={field: "x", more: {}})
                assert refused.json()["error"]["details"] == {"field": more}


async def test_their_budget_covers_a_peer(s):
    s.host("desk", desk)
    s.host("lead", lambda id: desk(id, peer(s.address("desk", "shared"), description="Ask.")))
    caller = Caller("ada", kinds=["lead"], budget=Budget(requests=2))
    async with site(s, lambda _: caller) as (_, ada, _):
        result = (await settled(ada, await send(ada, "desk who", "lead/1")))["result"]
    assert (result["stopped"], result["usage"]["requests"]) == ("budget", 2)


# Approvals, subagents and peers


async def test_an_operators_approval_is_not_the_users_to_give(clients):
    operator, ada, _ = clients
    await until(operator, handle := await send(ada, "pay", "desk/1"), "approval_requested")
    [request] = (await operator.get("/approvals")).json()
    assert (await ada.get("/approvals")).json() == []
    for allow in (True, False):
        decided = await ada.post(f"/approvals/{request['id']}", json={"allow": allow})
        assert decided.status_code == 404
    await operator.post(f"/approvals/{request['id']}", json={"allow": False, "reason": SECRET})
    seen = await all_of(ada, handle, "desk/1")
    assert "The call was denied." in seen
    assert SECRET not in seen  # It is in the request's context too.


@pytest.mark.parametrize("beneath", ["subagent", "shared peer", "own peer"])
async def test_a_request_beneath_their_turn_is_theirs_and_a_peers_handle_is_not(
    s, clients, beneath
):
    operator, ada, bob = clients

    def lead(id):
        if beneath == "subagent":
            return desk(id, subagent(desk(), name="helper", description="Ask."))
        address = s.address("vault", id if beneath == "own peer" else SECRET)
        return desk(id, peer(address, name="helper", description="Ask."))

    s.host("lead", lead)
    s.host("vault", desk)
    await until(
        operator, handle := await send(ada, "helper confirm", "lead/1"), "approval_requested"
    )
    [request] = (await ada.get("/approvals")).json()
    assert (request["path"][0], len(request["path"]), request["context"]) == ("lead/1", 2, {})
    assert (await bob.get("/approvals")).json() == []
    assert (await bob.post(f"/approvals/{request['id']}", json={"allow": True})).status_code == 404
    assert (await ada.post(f"/approvals/{request['id']}", json={"allow": True})).is_success
    seen = await all_of(ada, handle, "lead/1")
    assert "Got: Got: confirmed" in seen
    assert SECRET not in seen
    assert "ada%2F" not in seen
    _, child = [e["turn_id"] for _, e in await follow(ada, handle) if e["type"] == "turn_started"]
    assert (await ada.get(f"/handles/{child}")).status_code == 404
    assert (await operator.get(f"/handles/{child}")).is_success is (beneath != "subagent")


@pytest.mark.parametrize("id", ["a%2Fb", "a%252Fb", "%25FF", "ada%2F1"])
async def test_a_subagent_whose_name_looks_like_an_address_is_none(s, clients, id):
    operator, ada, _ = clients

    def lead(id):
        return desk(id, subagent(desk(name=id), name="helper", description="Ask."))

    s.host("lead", lead)
    async with as_user(operator, "desk") as user:
        handle = await send(user, "helper confirm", f"lead/{id}")
        await until(operator, handle, "approval_requested")
        assert (await ada.get("/approvals")).json() == []
        [request] = (await user.get("/approvals")).json()
        assert (await user.post(f"/approvals/{request['id']}", json={"allow": True})).is_success
        assert len({tuple(event["path"]) for _, event in await follow(user, handle)}) == 2


async def test_what_anothers_agent_does_for_their_turn_stays_the_others(s, clients):
    operator, ada, bob = clients
    s.host("lead", lambda id: desk(id, peer(s.address("desk", "ada/1"), description="Ask Ada.")))
    await until(operator, handle := await send(bob, "desk confirm", "lead/1"), "approval_requested")
    assert (await bob.get("/approvals")).json() == []
    [request] = (await ada.get("/approvals")).json()
    assert "bob" not in str(request)
    assert (await bob.post(f"/approvals/{request['id']}", json={"allow": True})).status_code == 404
    await ada.post(f"/approvals/{request['id']}", json={"allow": True})
    stream = await follow(bob, handle)
    assert {tuple(event["path"]) for _, event in stream} == {("lead/1",)}
    last = [number for number, _ in stream if number][-2]
    assert [event["type"] for _, event in await follow(bob, handle, after=last)] == ["turn_ended"]


# What went wrong


async def query() -> str:
    """Fail in the ordinary way."""
    raise ConnectionError(f"postgres://app:{SECRET}@db")


async def halt() -> str:
    """End the turn."""
    raise ToolFatalError(SECRET, code="NO_CREDIT", id=SECRET, details=SECRET) from KeyError(SECRET)


async def half(n: int) -> dict:
    """Fail for an odd number."""
    if n % 2:
        raise ValueError(SECRET)
    return {"half": n // 2}


def crash(*_):
    raise RuntimeError(SECRET)


async def scan() -> File:
    """Give a file."""
    return File(b"...", "image/png")


async def survey(ctx: ToolContext) -> list:
    """Collect other agents' results."""
    return [await ctx.spawn(Agent(ScriptedModel([ModelFailure(f'"{SECRET}"')]))).ask("Hi"), "next"]


def posing(_):
    raise RetinueError(SECRET, code="NOT_FOUND")


def scripted(*replies, **options):
    return lambda id: Agent(ScriptedModel(replies), **options)


FAULTS = {
    "a tool's error": (scripted(call(query), "Sorry.", tools=[query]), "The call failed."),
    "a fatal error": (scripted(call(halt), tools=[halt]), "NO_CREDIT"),
    "a batch's item": (
        scripted(call("half_batch", items=[{"n": 1}, {"n": 4}]), "Ok.", tools=[parallelize(half)]),
        r"{\"ok\":true,\"result\":{\"half\":2}}",
    ),
    "an item of a batch that was cut short": (
        scripted(
            call("half_batch", items=[{"n": 1}] * 50),
            ModelFailure("The payload is too large.", status=413),
            "Ok.",
            tools=[parallelize(half)],
        ),
        "The call failed.",
    ),
    "a child's failure among a tool's results": (
        scripted(call(survey), "Ok.", tools=[survey]),
        r"[\"The agent failed.\",\"next\"]",
    ),
    "a provider's reason to refuse a file": (
        scripted(call(scan), ModelFailure(f"No image: {SECRET}", status=400), "Ok.", tools=[scan]),
        "was left out",
    ),
    "a factory's crash": (crash, '"state": "failed"'),
    "a model's crash": (lambda id: Agent(ScriptedModel(crash)), '"state": "failed"'),
    "an error with a refusal's code": (lambda id: Agent(ScriptedModel(posing)), "NOT_FOUND"),
    "a subagent's crash": (
        scripted(
            call("helper", task="x"),
            "Sorry.",
            tools=[subagent(Agent(ScriptedModel(crash)), name="helper", description="Ask.")],
        ),
        "The call failed.",
    ),
    "a provider's error": (
        scripted(ModelFailure(SECRET, SECRET, 400, raw={"org": SECRET})),
        '"kind": "model"',
    ),
    "a refusal": (scripted(RefusalFailure(SECRET, SECRET, SECRET)), '"kind": "refusal"'),
    "a denied answer": (
        scripted(SECRET, SECRET, hooks=Hooks(check_output=lambda _, text: Deny(f"No {text}."))),
        '"kind": "parse"',
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_only_an_operator_reads_why_a_turn_went_wrong(s, fault):
    factory, sign = FAULTS[fault]
    s.host("desk", factory)
    async with site(s) as (operator, ada, _):
        handle = await send(ada, "Hi", "desk/1")
        seen = await all_of(ada, handle, "desk/1")
        assert SECRET in await all_of(operator, handle, "desk/ada%2F1")
    assert SECRET not in seen
    assert sign in seen


async def test_the_providers_reason_to_refuse_their_own_file_is_not_shown(s):
    refusal = ModelFailure(f"No image: {SECRET}", status=400)
    s.host("desk", lambda id: Agent(ScriptedModel([refusal, refusal, "Ok."])))
    address = s.address("desk", "ada/1")
    await address.ask(Instruct("Look.", files=[await scan()]))
    await address.ask("Never mind.")
    assert SECRET in repr(await address.history())
    async with site(s) as (_, ada, _):
        seen = (await ada.get("/agents/desk/1/messages")).text
        assert ("was left out" in seen, SECRET in seen) == (True, False)
        # The transcript keeps the file, and so has no notice of it.
        for path in ("/agents/desk/1/turns", "/ai-sdk/desk/1/messages"):
            seen = (await ada.get(path)).text
            assert ("image/png" in seen, SECRET in seen) == (True, False)


async def test_a_result_holds_no_rejected_text(clients):
    operator, ada, _ = clients
    handle = await send(ada, "Hi", "desk/1", output={"type": "integer"})
    assert (await settled(operator, handle))["result"]["error"]["text"]
    result = (await settled(ada, handle))["result"]
    assert (result["error"]["text"], result["error"]["cause"]) == ("", "")
    assert result["turn"]["messages"] == []


@pytest.mark.parametrize(
    "guard",
    [
        {"hooks": Hooks(check_output=lambda _, text: Deny() if SECRET in text else None)},
        {"output": bool},
    ],
)
async def test_only_an_operators_output_replaces_the_agents_own_checks(s, guard):
    s.host("desk", lambda id: Agent(ScriptedModel([json.dumps({"text": SECRET})]), **guard))
    async with site(s) as (operator, ada, _):
        handle = await send(ada, "Hi", "desk/1", output={"type": "object"})
        seen = await all_of(ada, handle, "desk/1")
        assert ("OUTPUT_NOT_ALLOWED" in seen, SECRET in seen) == (True, False)
        handle = await send(operator, "Hi", "desk/2", output={"type": "object"})
        assert (await settled(operator, handle))["result"]["response"] == {"text": SECRET}


async def test_an_operators_reason_to_clear_is_not_shown(clients):
    operator, ada, _ = clients
    handle = await send(ada, "hold", "desk/1")
    await operator.post("/agents/desk/ada%2F1/clear", json={"reason": SECRET})
    seen = await all_of(ada, handle, "desk/1")
    assert '"name": "AbortError", "message": "Aborted", "code": "ABORTED"' in seen
    assert SECRET not in seen


async def test_a_stores_error_does_not_name_the_store(s, clients, monkeypatch):
    async def fail(*_):
        await trio.lowlevel.checkpoint()
        raise RetinueError(f"Cannot reach {SECRET}:6379.", code="STORE_UNAVAILABLE")

    operator, ada, _ = clients
    monkeypatch.setattr(Answering, "approvals", fail)
    assert SECRET in (await operator.get("/approvals")).text
    response = await ada.get("/approvals")
    assert (response.status_code, SECRET in response.text) == (503, False)


def test_an_event_that_holds_an_error_is_emptied_or_left_out():
    view, where = view_for(Caller("ada", kinds=["desk"])), (("desk/ada%2F1",), None)
    retried = view.event(events.RequestRetried(*where, ModelFailure(SECRET, status=529), 2.0))
    assert (retried.delay, retried.failure.retryable, SECRET in repr(retried)) == (2, True, False)
    for kind in (events.CompactionFailed, events.ActorCrashed, events.ResultMessage):
        assert view.event(kind(*where, {"message": SECRET})) is None
    assert view.event(events.ActorStopped(*where, SECRET)) is None
