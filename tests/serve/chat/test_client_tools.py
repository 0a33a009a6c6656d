"""A front end's own tools are offered to the model, and the real clients run their calls."""

import json

import pytest

from retinue import (
    Agent,
    Budget,
    Deny,
    File,
    Hooks,
    Limits,
    ModelFailure,
    Supervisor,
    ToolFinished,
    handoff,
    parallelize,
    peer,
    subagent,
)
from retinue.agents.client_tools import MAX_CHARS, MAX_REFERENCES, MAX_TOOLS
from retinue.claude_code import ClaudeCode
from retinue.testing import ScriptedModel, call
from tests.claude_code.conftest import fake  # noqa: F401
from tests.claude_code.scripts import END, OPENING, hears, writes
from tests.claude_code.scripts import result as ends
from tests.durable.kit import first, parked
from tests.serve.chat.kit import DEFER, host, paying, refunding, results_in, said, screen
from tests.serve.kit import events_in, serving
from tests.serve.users import site

SCHEMA = {"type": "object", "properties": {"colour": {"type": "string"}}}
PAINT = {"description": "Paints.", "parameters": SCHEMA}
RED, BLUE, NONE = (call("paint", colour=colour) for colour in ("red", "blue", ""))
GO, DONE = "chat.sendMessage({text: 'Go.'})", "idle && shows('Done.')"


def running(*messages, tools=({"name": "paint"} | PAINT,), thread="t"):
    question = {"id": "m", "role": "user", "content": "Go."}
    return {"threadId": thread, "runId": "r", "messages": [question, *messages], "tools": tools}


def result(call_id, content, **more):
    return {"id": "own", "role": "tool", "toolCallId": call_id, "content": content} | more


async def last_of(client, body):
    return events_in((await client.post("/ag-ui/lead", json=body)).text)[-1][1]


async def pending(client, body):
    [call_id] = (await last_of(client, body))["outcome"]["pendingToolCallIds"]
    return call_id


async def look_up(word: str) -> None: ...


async def look() -> str:
    return "Grey."


async def test_use_chat_runs_calls_beside_the_servers_and_an_approval(s, open_page):
    script = [[RED, call("look"), call("refund", order=1), NONE], BLUE, "Done."]
    model = host(s, script, tools=[look, refunding(paid := [])], hooks=DEFER)
    page = await open_page("useChat", tools={"paint": PAINT})
    asked = await page(GO, until="idle && asked.length")
    assert (asked.localCalls, asked.posts, paid) == (2, 2, [])
    done = await page("answer(asked[0], true)", until=DONE)

    heard = ["Now red.", "Grey.", "Refunded 1.", "No such colour.", "Now blue."]
    assert await results_in(s) == heard
    assert [r.is_error for r in model.requests[1].messages[-1].results] == [0, 0, 0, 1]
    assert sorted(screen(done)[1]) == sorted({*heard, "output-error", "Done."} - {heard[3]})
    assert (done.localCalls, done.posts, done.error) == (3, 4, None)
    offered = model.requests[-1].tools[-1]
    assert (offered.name, offered.description, offered.parameters) == ("paint", "Paints.", SCHEMA)


async def test_use_chat_sends_a_result_once_though_the_turn_ends_with_it(s, open_page):
    host(s, [RED], limits=Limits(max_steps=1))
    page = await open_page("useChat", tools={"paint": PAINT})
    done = await page(GO, until="idle && shows('max-steps')")
    assert (screen(done)[1], done.posts) == (["Now red."], 2)


async def test_use_chat_runs_a_waiting_call_after_a_reload_and_the_first_result_stands(
    s, open_page
):
    host(s, [RED, "Done."])
    one = await open_page("useChat", tools={"paint": PAINT}, manual=True)
    await one(GO, until="idle && open.length")
    second = await open_page("useChat", tools={"paint": PAINT}, load=True)
    assert screen(await second(until=DONE)) == [["Go."], ["Now red.", "Done."]]
    late = await one("give(open[0], 'Late.')", until=DONE)
    assert (screen(late)[1], await results_in(s)) == (["Now red.", "Done."], ["Now red."])


async def test_use_chats_new_message_withdraws_the_wait_and_keeps_what_has_run(s, open_page):
    model = host(s, [[RED, BLUE], "Done."])
    page = await open_page("useChat", tools={"paint": PAINT}, manual=True)
    await page(GO, until="idle && open.length == 2")
    done = await page("await give(open[0], 'Red.'); await chat.sendMessage({text: 'Enough.'})")
    assert (screen(done)[2:], await s.waiting()) == ([["Enough."], ["Done."]], [])
    red, blue = await results_in(s)
    assert (red, "had not come" in blue, len(model.requests)) == ("Red.", True, 2)


async def test_a_result_that_is_too_long_is_refused_and_another_is_taken(s, open_page):
    host(s, [RED, "Done."], limits=Limits(max_result_chars=100))
    page = await open_page("useChat", tools={"paint": PAINT}, manual=True)
    await page(GO, until="idle && open.length")
    refused = await page("give(open[0], 'x'.repeat(101))", until="chat.error")
    assert refused.error.startswith("INVALID_RESULT: The result has 101 characters")
    assert screen(await page("give(parts.at(-1), 'Red.')", until=DONE))[1] == ["Red.", "Done."]


async def test_copilotkit_runs_calls_beside_the_servers_and_an_approval(s, open_page):
    script = [[RED, call("look"), call("refund", order=1), NONE], BLUE, "Done."]
    host(s, script, tools=[look, refunding([])], hooks=DEFER)
    page = await open_page("copilotKit", paint={}, interrupts=True)
    await page("say('Go.')", until="form")
    done = await page("form.resolve(true)", until="done")
    assert await results_in(s) == [
        "Now red.",
        "Grey.",
        "Refunded 1.",
        "No such colour.",
        "Now blue.",
    ]
    assert (done.painted, done.errors) == (["red", "", "blue"], ["No such colour."])
    assert [said(done).count(text) for text in ("Now red.", "Now blue.")] == [1, 1]


async def test_a_result_that_copilotkit_sends_with_the_next_message_is_kept(s, open_page):
    model = host(s, [RED, "Done."])
    page = await open_page("copilotKit", paint={"followUp": False})
    await page("await say('Go.')")
    done = await page("await say('Thanks.')")
    assert (said(done), done.errors) == (["Go.", "Now red.", "Thanks.", "Done."], [])
    assert (await results_in(s), len(model.requests)) == (["Now red."], 2)


async def test_copilotkit_runs_a_waiting_call_when_it_loads_the_thread(s, client, open_page):
    host(s, [RED, "Done."])
    await pending(client, running())
    done = await (await open_page("copilotKit", paint={}))("run()", until="done")
    assert (said(done), done.painted, done.errors) == (["Go.", "Now red.", "Done."], ["red"], [])


async def test_ag_uis_client_gives_a_file_and_a_repeated_run_changes_nothing(s, new_tab):
    model = host(s, [RED, "Done."])
    run, tools = new_tab(), [{"name": "paint"} | PAINT]
    [call_id] = (await run("Go.", tools=tools)).last["outcome"]["pendingToolCallIds"]
    image = {"type": "image", "source": {"type": "data", "value": "AAEC", "mimeType": "image/png"}}
    message = result(call_id, [{"type": "text", "text": "See."}, image])
    done = await run(code=f"agent.addMessage({json.dumps(message)})", tools=tools)
    assert (await run(tools=tools)).messages == done.messages
    [given] = model.requests[1].messages[-1].results
    assert ("See." in given.content, given.files) == (True, (File(b"\0\1\2", "image/png"),))


async def test_calls_are_left_to_the_page_in_the_models_order(s, client):
    host(s, [[RED] * 8])
    ids = (await last_of(client, running()))["outcome"]["pendingToolCallIds"]
    assert [id.rpartition(".")[2] for id in ids] == list("12345678")


async def test_a_new_message_needs_no_resume_to_withdraw_a_call(s, new_tab):
    host(s, [RED, "Done."])
    run = new_tab()
    await run("Go.", tools=[{"name": "paint"} | PAINT])
    assert ((await run("Enough.")).last["result"], await s.waiting()) == ("Done.", [])


@pytest.mark.usefixtures("quick_parking")
async def test_the_tools_outlast_parking_a_deploy_and_a_retry(tmp_path):
    store = f"sqlite:///{tmp_path}/agents.db"
    async with Supervisor(store=store) as s, serving(s) as client:
        host(s, [RED])
        call_id = await pending(client, running())
        await parked(s)
    async with Supervisor(store=store) as s, serving(s) as client:
        model = ScriptedModel(lambda request: replies.pop(0))
        replies = [ModelFailure("Down."), BLUE, "Done."]
        host(s, model)
        failed = await last_of(client, running(result(call_id, "Red."), tools=[]))
        assert failed["code"] == "MODEL_FAILURE"
        await s.retry((await s.address("lead", "t").turns())[0].id)
        call_id = await pending(client, running(tools=[]))
        assert (await last_of(client, running(result(call_id, "Blue."))))["result"] == "Done."
        assert await results_in(s) == ["Red.", "Blue."]
    assert [[tool.name for tool in r.tools] for r in model.requests] == [["paint"]] * 3


async def test_they_replace_no_tool_of_the_team_and_reach_no_other_agent_or_turn(s, client):
    below, far = ScriptedModel(["Paid."]), host(s, ["Here."], "office")
    clerk = subagent(Agent(below, name="clerk", tools=[paying([])]), description="Pays.")
    office = peer(s.address("office", "t"), description="Works.")
    expert = Agent(ScriptedModel([]), name="expert", tools=[parallelize(look_up)])
    script = [
        [call("look"), call("clerk", task="Pay."), call("office", task="Do.")],
        "Done.",
        "Hi.",
    ]
    model = host(s, script, tools=[look, clerk, office, handoff(expert, description="Knows.")])
    tools = [{"name": name} for name in ("look", "refund", "look_up", "paint")]
    assert (await last_of(client, running(tools=tools)))["result"] == "Done."
    await s.address("lead", "t").ask("Again.")

    own = ["look", "clerk", "office", "transfer_to_expert"]
    offered = [[tool.name for tool in request.tools] for request in model.requests]
    assert offered == [[*own, "paint"], [*own, "paint"], own]
    assert ([tool.name for tool in below.requests[0].tools], far.requests[0].tools) == (
        ["refund"],
        (),
    )
    assert (await results_in(s))[0] == "Grey."


async def test_claude_code_calls_them_too(s, client, fake):  # noqa: F811
    message = {"id": 1, "method": "tools/call", "params": {"name": "paint", "arguments": {}}}
    asks = writes("control_request", request={"subtype": "mcp_message", "message": message})
    options = fake([*OPENING, asks, hears("control_response"), ends(), END])
    s.host("lead", lambda id: ClaudeCode(**options))
    last = await last_of(client, running(result(await pending(client, running()), "Red.")))
    [turn] = await s.address("lead", "t").turns()
    finished = await first(ToolFinished, await s.handle(turn.id))
    assert (finished.result.content, last["result"]) == ("Red.", "Hi.")
    await s.address("lead", "t").delete()


async def test_hooks_and_budgets_apply(s, client):
    hooks = Hooks(
        before_tool=lambda ctx, c: Deny("Too loud.") if c.arguments["colour"] == "red" else None,
        after_tool=lambda ctx, c, r: type(r)(r.call_id, r.name, r.content.upper()),
    )
    host(s, [RED, BLUE, BLUE], hooks=hooks, budget=Budget(tool_calls=1))
    last = await last_of(client, running(result(await pending(client, running()), "Blue.")))
    denied, given, spent = await results_in(s)
    assert (denied, given) == ("The call was denied: Too loud.", "BLUE.")
    assert "budget" in spent and last["metadata"] == {"stopped": "budget"}


async def test_a_result_counts_only_in_its_own_conversation(s):
    host(s, lambda request: "Done." if request.messages[1:] else RED)
    async with site(s) as (_, ada, bob):
        hers = await pending(ada, running())
        for client, thread in (bob, "t"), (ada, "other"):
            own = await pending(client, running(thread=thread))
            assert await pending(client, running(result(hers, "Mine."), thread=thread)) == own
        assert len(await s.waiting()) == 3
        assert (await last_of(ada, running(result(hers, "Red."))))["result"] == "Done."


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ({"two words": PAINT}, "letters, digits"),
        ({"": PAINT}, "letters, digits"),
        ({"paint": {"parameters": {"type": "string"}}}, "JSON Schema of an object"),
        ({"paint": {"parameters": {"properties": {"a": "string"}}}}, "JSON Schema of an object"),
        ({"paint": {"parameters": "{}"}}, "JSON Schema of an object"),
        ({"paint": {"description": "x" * MAX_CHARS}}, "250,000 characters"),
        ({"paint": {"parameters": {"anyOf": [{"$ref": "#"}] * (MAX_REFERENCES + 1)}}}, "$ref"),
        ({f"tool{n}": PAINT for n in range(MAX_TOOLS + 1)}, "100 tools"),
    ],
)
async def test_bad_tools_are_refused_with_the_cause(s, client, tools, cause):
    host(s, [])
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go."}]}
    for path, body in [
        ("/ag-ui/lead", running(tools=[{"name": name} | tool for name, tool in tools.items()])),
        ("/ai-sdk/lead", {"id": "t", "message": message, "tools": tools}),
    ]:
        error = (await client.post(path, json=body)).json()["error"]
        assert (error["details"], cause in error["message"]) == ({"field": "tools"}, True)
    assert await s.address("lead", "t").turns() == []


async def test_tools_at_the_limits_are_offered(s, client):
    model = host(s, ["Done."])
    schema = SCHEMA | {"anyOf": [{"$ref": "#/properties/colour"}] * (MAX_REFERENCES // MAX_TOOLS)}
    tool = {"description": "x" * (MAX_CHARS // MAX_TOOLS - 160), "parameters": schema}
    await last_of(client, running(tools=[{"name": f"t{n}"} | tool for n in range(MAX_TOOLS)]))
    assert len(model.requests[0].tools) == MAX_TOOLS


async def test_a_name_may_not_come_twice_and_a_list_in_use_chats_body_is_only_data(s, client):
    contexts = []
    model = host(s, ["Done."], system=lambda ctx: contexts.append(ctx.context) or "Help.")
    twice = await client.post("/ag-ui/lead", json=running(tools=[{"name": "paint"}] * 2))
    assert "two tools named paint" in twice.text
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go."}]}
    await client.post("/ai-sdk/lead", json={"id": "t", "message": message, "tools": ["search"]})
    assert (contexts[0]["ai_sdk"]["body"], model.requests[0].tools) == ({"tools": ["search"]}, ())
