"""A turn is parked only if a new agent from its factory would lack nothing."""

import anyio
import pytest

from retinue import MCP, Agent, Supervisor, ToolRegistry, ToolWaiting, ask_user, subagent
from retinue.testing import ScriptedModel, call
from tests.agents.kit import results
from tests.durable.kit import first, running_here, until
from tests.support.hosts import on_both_hosts
from tests.support.server import Response, json_response, serve
from tests.tools.mcp.kit import Stub
from tests.tools.mcp.test_http import RESULTS

pytestmark = [
    pytest.mark.usefixtures("quick_parking"),
    pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning"),
]

ASK = call("ask_user", question="Go on?")


def stepping(*steps):
    """A model that takes these steps, whichever agent it is in, and then repeats the results."""

    def reply(request):
        done = [result.content for result in results(request.messages)]
        return steps[len(done)] if len(done) < len(steps) else " ".join(done)

    return ScriptedModel(reply)


async def answer(tmp_path, factory, *, is_parked):
    """The words of the turn's response, after a question that waited long enough for parking."""
    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db", drain_timeout=0) as s:
        s.host("desk", factory)
        waiting = await first(ToolWaiting, handle := s.address("desk", "a").send("go"))
        if is_parked:
            await until(lambda: not running_here(s))
        else:
            await anyio.sleep(0.3)
            assert running_here(s)
        await s.resolve(waiting.call_id, "yes")
        return (await handle.result()).unwrap().split()


@on_both_hosts
@pytest.mark.parametrize("is_below", [False, True])
async def test_a_server_that_a_factory_made_outlasts_a_wait(tmp_path, is_below):
    stub = Stub(tmp_path)

    def browser(id=None):
        return Agent(stepping(call("pid"), ASK, call("pid")), tools=[stub(), ask_user()])

    def lead(id):
        child = subagent(browser, name="browser", description="Browse.")
        return Agent(stepping(call("browser", task="go")), tools=[child])

    said = await answer(tmp_path, lead if is_below else browser, is_parked=False)
    [pid] = map(str, stub.pids())
    assert said == [pid, "yes", pid]


@pytest.mark.parametrize(
    ("has_session", "is_shared", "is_called", "is_parked"),
    [
        (True, False, True, False),
        (False, False, True, True),
        (True, True, True, True),
        (True, False, False, True),
    ],
)
async def test_only_a_server_with_state_to_lose_keeps_a_turn(
    tmp_path, has_session, is_shared, is_called, is_parked
):
    known = RESULTS | {"tools/call": {"content": [{"type": "text", "text": "paid"}]}}

    def reply(request):
        if not request.json:
            return Response(status=405)
        body = {"jsonrpc": "2.0", "id": request.json.get("id")}
        if body["id"] is None:
            return Response(status=202)
        if result := known.get(request.json["method"]):
            response = json_response(200, body | {"result": result})
            response.headers.update({"mcp-session-id": "1"} if has_session else {})
            return response
        return json_response(200, body | {"error": {"code": -32601, "message": "No such method"}})

    async with serve(reply) as site:
        shared, model = MCP(url=site.url), stepping(*[call("pay")] * is_called, ASK)

        def desk(id):
            return Agent(model, tools=[shared if is_shared else MCP(url=site.url), ask_user()])

        assert await answer(tmp_path, desk, is_parked=is_parked) == ["paid"] * is_called + ["yes"]


@on_both_hosts
@pytest.mark.parametrize("is_changed", [False, True])
async def test_a_tool_that_the_turn_added_is_there_after_a_wait(tmp_path, is_changed):
    async def pay() -> str:
        return "paid"

    def shop(id):
        def log_in() -> str:
            registry.remove("unknown")
            if is_changed:
                registry.add(pay)
            return "in"

        registry = ToolRegistry([log_in, ask_user()])
        if not is_changed:
            registry.add(pay)
        return Agent(stepping(call("log_in"), ASK, call("pay")), registry=registry)

    assert await answer(tmp_path, shop, is_parked=not is_changed) == ["in", "yes", "paid"]
