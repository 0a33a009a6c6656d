"""The rules for callers, through the official client in both eras of the protocol."""

import httpx2
import pytest
import trio
from mcp import MCPError

from retinue import Agent, ModelFailure
from retinue.serve import Caller, create_app
from retinue.testing import ScriptedModel
from tests.serve.test_mcp import ask, connected, pytestmark, recite, rpc  # noqa: F401
from tests.serve.users import SECRET, as_user, desk, site

ACCEPT = {"Accept": "application/json, text/event-stream"}
CLIENT = {"name": "test", "version": "1"}
HELLO = rpc(
    "initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": CLIENT}
)
PING = rpc("ping", {})

eras = pytest.mark.parametrize("mode", ["auto", "legacy"])


@eras
async def test_only_their_kinds_are_tools_even_within_a_session(s, mode):
    kinds = ["desk"]
    s.host("desk", desk)
    s.host("payroll", desk)
    async with (
        site(s, lambda _: Caller("ada", kinds=kinds)) as (_, ada, _),
        connected(ada, mode) as mcp,
    ):
        assert [tool.name for tool in (await mcp.list_tools()).tools] == ["desk"]
        with pytest.raises(MCPError, match=r"This server has: desk\.$"):
            await ask(mcp, "Hi", "payroll")
        kinds.clear()
        with pytest.raises(MCPError, match=r"This server has: none\.$"):
            await ask(mcp, "Hi", "desk")


@eras
async def test_conversations_and_keys_are_their_own(s, mode):
    s.host("lead", lambda id: Agent(ScriptedModel(recite)))
    async with site(s) as (_, ada, bob), connected(ada, mode) as hers, connected(bob, mode) as his:
        id = (await ask(hers, "One.", key="k"))["conversation"]
        assert (await ask(his, "Two.", key="k"))["response"] == "Two."
        assert (await ask(his, "Three.", conversation=f"ada/{id}"))["response"] == "Three."
        assert (await ask(hers, "Four.", conversation=id))["response"] == "One. Four."
    assert len(await s.address("lead", f"ada/{id}").history()) == 4


@eras
async def test_their_context_and_budget_go_with_a_call_and_no_cause_comes_back(s, mode):
    s.host("desk", desk)
    s.host("lead", lambda id: Agent(ScriptedModel([ModelFailure(SECRET, status=400)])))
    notes = []

    async def note(progress, total, message):
        notes.append(message)

    async with site(s) as (operator, ada, _), as_user(operator, "poor") as poor:
        async with connected(poor, mode) as mcp:
            assert (await ask(mcp, "who", "desk"))["stopped"] == "budget"
        async with connected(ada, mode) as mcp:
            assert (await ask(mcp, "who", "desk"))["response"] == 'Got: {"who":"ada"}'
            arguments = {"message": "explode", "conversation": "1"}
            fatal = await mcp.call_tool("desk", arguments, progress_callback=note)
            failed = await mcp.call_tool("lead", arguments)
    assert notes == ["desk/1 started", "desk/1 is calling explode"]
    assert fatal.content[0].text.startswith("TOOL_FATAL_ERROR: ")
    assert failed.content[0].text.startswith("FAILURE: ")
    for text in (fatal.content[0].text, failed.content[0].text):
        assert text.endswith("\nconversation: 1")
        assert not any(word in text for word in ("It broke", "fuse", SECRET))


async def open_session(client):
    """The headers of a request in a new session."""
    opened = await client.post("/mcp", json=HELLO, headers=ACCEPT)
    return ACCEPT | {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}


async def test_a_session_outlasts_a_client_that_hangs_up_as_soon_as_it_has_its_answer(s):
    app = create_app(s, authorize=lambda _: Caller("ada"))

    async def with_a_hasty_client(scope, receive, send):
        unread, answered = [await receive()], trio.Event()

        async def receive_or_leave():
            if unread:
                return unread.pop() | {"more_body": False}
            await answered.wait()
            return {"type": "http.disconnect"}

        async def send_slowly(message):
            await send(message)
            if message.get("body"):
                answered.set()
                await trio.sleep(0.05)

        await app(scope, receive_or_leave, send_slowly)

    transport = httpx2.ASGITransport(with_a_hasty_client)
    async with httpx2.AsyncClient(transport=transport, base_url="http://app") as client:
        session = await open_session(client)
        assert (await client.post("/mcp", json=PING, headers=session)).status_code == 200


async def test_a_user_with_over_100_sessions_loses_their_own_oldest_idle_one(s):
    async def status(client, session):
        return (await client.post("/mcp", json=PING, headers=session)).status_code

    s.host("desk", desk)
    async with site(s) as (_, ada, bob):
        his = await open_session(bob)
        busy, used, oldest, second, ended = [await open_session(ada) for _ in range(5)]
        await ada.delete("/mcp", headers=ended)
        call = rpc("tools/call", {"name": "desk", "arguments": {"message": "hold"}})
        async with ada.stream("POST", "/mcp", json=call, headers=busy):
            for session in (oldest, second, used):
                assert await status(ada, session) == 200
            for _ in range(98):
                await open_session(ada)
            statuses = [await status(ada, each) for each in (busy, oldest, second, used)]
        assert statuses == [200, 404, 200, 200]
        assert await status(bob, his) == 200


async def test_anothers_session_does_not_exist(s):
    s.host("desk", desk)
    async with site(s) as (operator, ada, bob):
        headers = await open_session(ada)
        for other in (bob, operator):
            assert (await other.post("/mcp", json=PING, headers=headers)).status_code == 404
            assert (await other.delete("/mcp", headers=headers)).status_code == 404
        assert (await ada.post("/mcp", json=PING, headers=headers)).status_code == 200
        del ada.headers["Content-Type"]
        foreign = headers | {"Origin": "https://other.example"}
        assert (await ada.delete("/mcp", headers=foreign)).status_code == 403
        assert (await ada.delete("/mcp", headers=headers)).status_code == 200
