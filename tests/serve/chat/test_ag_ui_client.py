"""npm's `@ag-ui/client` checks every event's shape and order, and builds the messages."""

from functools import partial

import pytest
import trio

from retinue import (
    AbortError,
    Agent,
    Deny,
    File,
    Hooks,
    Limits,
    ModelFailure,
    Text,
    Thinking,
    ToolContext,
    ToolFatalError,
    parallelize,
    subagent,
    tool,
)
from retinue.models import Fallback, ModelResponse
from retinue.testing import ScriptedModel, call
from tests.serve.chat.kit import (
    Streaming,
    decided_meanwhile,
    host,
    host_two_levels_above,
    refunding,
    resolving,
)


def waits(seen):
    """What each activity for an operator's approval said, in order."""
    shown = [e["content"] for e in seen.of("ACTIVITY_SNAPSHOT") if e["activityType"] == "approval"]
    return [(content["tool"], content["waiting"]) for content in shown]


async def test_a_turn_with_tools_and_parallel_subagents_and_a_second_turn(s, new_tab):
    async def weather(city: str, ctx: ToolContext) -> str:
        ctx.emit({"done": 0.5})
        return f"Rain in {city}."

    arrived, both = [], trio.Event()

    async def read(request, stream):
        task = request.messages[0].text
        stream.thinking("Private ")
        stream.thinking("thought.")
        stream.text("On ")
        arrived.append(task)
        if len(arrived) == 2:
            both.set()
        await both.wait()  # so that the two messages are open at once
        stream.text(task)
        return ModelResponse((Thinking("Private thought."), Text(f"On {task}")))

    reader = subagent(Agent(Streaming(read), name="reader"), description="Reads.")
    calls = [call("weather", city="Oslo"), call("reader", task="a"), call("reader", task="b")]
    model = host(s, [["Looking.", *calls], "Done.", "Welcome."], tools=[weather, reader])
    run = new_tab()

    first = await run("Go.")

    assert first.said[:2] == [("user", "Go."), ("assistant", "Looking.")]
    assert first.said[-1] == ("assistant", "Done.")
    assert {said for role, said in first.said if role == "tool"} == {
        "Rain in Oslo.",
        "On a",
        "On b",
    }
    shown = first.messages[1]["toolCalls"]
    assert shown[0]["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert first.of("ACTIVITY_SNAPSHOT")[0]["content"]["progress"] == {"done": 0.5}
    children = {e["parentToolCallId"]: e for e in first.of("SUBAGENT_STARTED")}
    for spawning, task in zip(shown[1:], "ab", strict=True):
        child = children[spawning["id"]]
        own = [m for m in first.messages if m.get("subagentRunId") == child["subagentRunId"]]
        assert child["name"] == "reader"
        assert [m["content"] for m in own] == ["Private thought.", f"On {task}"]
    assert len(first.of("SUBAGENT_FINISHED")) == 2
    assert (first.last["outcome"], first.last["result"]) == ({"type": "success"}, "Done.")
    assert {u["model"]: u["totalTokens"] for u in first.last["usage"]}["scripted"] == 30

    second = await run("Thanks.")

    assert second.said == [*first.said, ("user", "Thanks."), ("assistant", "Welcome.")]
    heard = model.requests[-1].messages
    assert [m.text for m in heard if m.role == "user"] == ["Go.", "Thanks."]
    assert "Private" not in repr(heard)  # though the client posted it back (G4)


async def test_a_repeated_run_runs_and_shows_nothing_twice(s, new_tab):
    model = host(s, [["So.", call("missing")], "Done."])
    run = new_tab()
    first, again = await run("Go."), await run()
    assert len(model.requests) == 2
    assert (again.messages, again.last["result"]) == (first.messages, "Done.")
    assert first.messages[2]["metadata"] == {"isError": True}


async def test_a_run_with_no_messages_loads_the_thread(s, new_tab):
    model = host(s, [["So.", call("missing")], "Done.", "Again."])
    first = await new_tab()("Go.")
    run = new_tab()
    loaded = await run()
    assert loaded.said == first.said
    assert [m["id"] for m in loaded.messages[1:]] == [m["id"] for m in first.messages[1:]]
    assert (await run()).messages == loaded.messages
    assert (await run("More.")).said == [*first.said, ("user", "More."), ("assistant", "Again.")]
    assert len(model.requests) == 3


async def test_approvals_are_interrupts(s, new_tab):
    paid = []
    script = [["Asking.", call("refund", order=1)], call("refund", order=2), "Done."]
    host(s, script, tools=[refunding(paid)], hooks=Hooks(approve="defer"))
    run = new_tab()

    asked = await run("Refund.")
    assert asked.interrupts[0]["toolCallId"] == asked.messages[1]["toolCalls"][0]["id"]
    assert asked.interrupts[0]["metadata"] == {"tool": "refund", "arguments": {"order": 1}}
    assert paid == []
    asked = await run(resume=resolving(asked, {"approved": True}))
    done = await run(resume=resolving(asked, {"approved": False, "reason": "Too late."}))

    assert paid == [1]
    assert done.said[:3] == [("user", "Refund."), ("assistant", "Asking."), ("tool", "Refunded 1.")]
    assert "Too late." in done.said[3][1]
    assert done.said[4:] == [("assistant", "Done.")]


@pytest.mark.parametrize("how", ["subagent", "batch", "peer"])
async def test_an_approval_far_below_suspends_the_agents_above_it(s, new_tab, how):
    paid = []
    clerk = Agent(
        ScriptedModel([call("refund", order=1), "Paid."]), name="clerk", tools=[refunding(paid)]
    )
    host_two_levels_above(s, clerk, how)
    run = new_tab()

    asked = await run("Go.")
    above, below = asked.of("SUBAGENT_STARTED")
    assert (above["name"], below["parentSubagentRunId"]) == ("office", above["subagentRunId"])
    assert [event["outcome"] for event in asked.of("SUBAGENT_FINISHED")] == [
        {"type": "suspended", "interruptIds": [asked.interrupts[0]["id"]]},
        {"type": "suspended"},
    ]
    done = await run(resume=resolving(asked, {"approved": True}))
    assert done.of("SUBAGENT_STARTED") == [above, below]
    assert (paid, done.last["result"]) == ([1], "Done.")


async def test_a_new_tab_finds_the_waiting_approval_and_may_dismiss_it(s, new_tab):
    paid = []
    host(s, [call("refund", order=1), "No."], tools=[refunding(paid)], hooks=Hooks(approve="defer"))
    asked = await new_tab()("Refund.")
    run = new_tab()
    assert (await run()).interrupts == asked.interrupts
    done = await run(resume=[{"interruptId": asked.interrupts[0]["id"], "status": "cancelled"}])
    assert paid == []
    assert [role for role, _ in done.said] == ["user", "tool", "assistant"]


@pytest.mark.parametrize("decision", [True, Deny("Too late.")])
@pytest.mark.parametrize("how", ["call", "batch", "subagent"])
async def test_an_operators_approval_shows_as_waiting_and_the_run_goes_on(
    s, new_tab, how, decision
):
    paid = []
    used, first = refunding(paid, "operator"), call("refund", order=1)
    if how == "batch":
        used, first = parallelize(used), call("refund_batch", items=[1])
    elif how == "subagent":
        clerk = Agent(ScriptedModel([first, "Handled."]), name="clerk", tools=[used])
        used, first = subagent(clerk, description="Pays."), call("clerk", task="Pay.")
    host(s, [first, "Done."], tools=[used], hooks=Hooks(approve="defer"))

    seen = await decided_meanwhile(s, partial(new_tab(), "Refund."), decision)

    assert (seen.interrupts, waits(seen)) == ([], [("refund", True), ("refund", False)])
    assert (paid, seen.last["result"]) == ([1] if decision else [], "Done.")
    [activity] = [message for message in seen.messages if message["role"] == "activity"]
    calls = {e["toolCallId"]: e["toolCallName"] for e in seen.of("TOOL_CALL_START")}
    assert calls[activity["content"]["toolCallId"]] == "refund"


async def test_the_user_decides_only_their_own_call_of_a_step(s, new_tab):
    paid = []
    own = tool(refunding(paid), name="cancel")
    script = [[call("refund", order=1), call("cancel", order=2)], "Done."]
    host(s, script, tools=[refunding(paid, "operator"), own], hooks=Hooks(approve="defer"))
    run = new_tab()
    asked = await run("Go.")
    assert [each["metadata"]["tool"] for each in asked.interrupts] == ["cancel"]
    assert waits(asked) == [("refund", True)]

    yes = {"status": "resolved", "payload": {"approved": True}}
    both = [yes | {"interruptId": request.id} for request in await s.approvals()]
    await run(resume=both, stop_at="TOOL_CALL_RESULT")
    assert (paid, [request.tool for request in await s.approvals()]) == ([2], ["refund"])

    run = new_tab()
    done = await decided_meanwhile(s, run, True)
    assert (paid, done.last["result"]) == ([2, 1], "Done.")


async def test_a_request_to_an_operator_outlasts_its_tab_and_a_reload_shows_it(s, new_tab):
    paid, script = [], [call("refund", order=1), "Done."]
    host(s, script, tools=[refunding(paid, "operator")], hooks=Hooks(approve="defer"))
    await new_tab()("Refund.", stop_at="ACTIVITY_SNAPSHOT")
    run = new_tab()
    assert waits(await run(stop_at="ACTIVITY_SNAPSHOT")) == [("refund", True)]

    [request] = await s.approvals()
    assert await s.decide(request.id, True)
    await (await s.handle(request.id.partition(".")[0])).result()
    assert (await run()).said == [
        ("user", "Refund."),
        ("tool", "Refunded 1."),
        ("assistant", "Done."),
    ]


async def test_the_stop_button_works_again_once_the_operator_has_decided(s, new_tab):
    async def hang() -> None:
        await trio.sleep_forever()

    script = [call("refund", order=1), call("hang")]
    host(s, script, tools=[refunding([], "operator"), hang], hooks=Hooks(approve="defer"))
    run = partial(new_tab(), "Go.", stop_at="TOOL_CALL_RESULT")
    stopped = await decided_meanwhile(s, run, True)
    handle = await s.handle(stopped.of("TOOL_CALL_START")[0]["toolCallId"].partition(".")[0])
    with trio.fail_after(60), pytest.raises(AbortError, match="its client left"):
        await handle.result()


async def test_a_message_that_an_interrupt_cut_in_two_ends_up_whole(s, new_tab):
    begun, go_on, resumed = trio.Event(), trio.Event(), trio.Event()

    @tool(approval=True, approver="user")
    async def refund(order: int) -> None:
        resumed.set()

    async def write(request, stream):
        stream.text("One ")
        begun.set()
        await go_on.wait()
        stream.text("two ")  # between the runs, so that neither hears it
        await resumed.wait()
        stream.text("three.")
        return ModelResponse((Text("One two three."),))

    async def wait_for_writer(ctx, call):
        if call.name == "refund":
            await begun.wait()

    writer = subagent(Agent(Streaming(write), name="writer"), description="Writes.")
    script = [[call("writer", task="Write."), call("refund", order=1)], "Done."]
    hooks = Hooks(approve="defer", before_tool=wait_for_writer)
    host(s, script, tools=[writer, refund], hooks=hooks)
    run = new_tab()
    asked = await run("Go.")
    go_on.set()
    done = await run(resume=resolving(asked, {"approved": True}))
    assert [m["content"] for m in asked.messages if "subagentRunId" in m] == ["One "]
    assert [m["content"] for m in done.messages if "subagentRunId" in m] == ["One two three."]


async def test_text_that_a_fallback_replaced_is_corrected(s, new_tab):
    async def fail(request, stream):
        stream.text("Wro")
        return ModelFailure("Down.")

    host(s, Fallback(Streaming(fail), ScriptedModel(["Right."])))
    assert (await new_tab()("Go.")).said == [("user", "Go."), ("assistant", "Right.")]


async def test_a_failed_subagent_does_not_fail_the_run(s, new_tab):
    child = Agent(ScriptedModel([ModelFailure("Down.")]), name="child")
    host(s, [call("child", task="Try."), "Sorry."], tools=[subagent(child, description="Tries.")])
    seen = await new_tab()("Go.")
    assert [event["code"] for event in seen.of("SUBAGENT_ERROR")] == ["FAILED"]
    assert seen.last["result"] == "Sorry."


async def test_failures_end_the_run_and_the_thread_goes_on(s, new_tab):
    async def explode() -> None:
        raise ToolFatalError("No database.")

    script = [ModelFailure("Down."), [call("explode"), call("explode")], "Fine."]
    host(s, script, tools=[explode], limits=Limits(max_parallel_tools=1))
    run = new_tab()
    failed, fatal = await run("One."), await run("Two.")
    assert [
        (seen.last["type"], seen.last["code"], seen.last["message"]) for seen in (failed, fatal)
    ] == [
        ("RUN_ERROR", "MODEL_FAILURE", "Down."),
        ("RUN_ERROR", "TOOL_FATAL_ERROR", "No database."),
    ]
    assert len(fatal.of("TOOL_CALL_RESULT")) == 2  # the second never started
    assert (await run("Three.")).last["result"] == "Fine."


async def test_a_clear_in_the_middle_of_a_subagents_text_is_a_cancelled_run(s, new_tab):
    async def speak(request, stream):
        stream.text("Hal")
        await s.address("lead", "t").clear("enough")
        await trio.sleep_forever()

    child = subagent(Agent(Streaming(speak), name="child"), description="Speaks.")
    host(s, [call("child", task="Speak.")], tools=[child])
    seen = await new_tab()("Go.")
    assert [event["code"] for event in seen.of("SUBAGENT_ERROR")] == ["ABORTED"]
    assert seen.last["outcome"] == {"type": "cancelled"}
    assert seen.last["metadata"] == {"message": "Aborted: enough"}


async def test_the_stop_button_aborts_the_turn(s, new_tab):
    async def wait(ctx: ToolContext) -> None:
        ctx.emit("waiting")
        await trio.sleep_forever()

    host(s, [call("wait"), "Next."], tools=[wait])
    run = new_tab()
    stopped = await run("Go.", stop_at="ACTIVITY_SNAPSHOT")
    handle = await s.handle(stopped.of("TOOL_CALL_START")[0]["toolCallId"].partition(".")[0])
    with trio.fail_after(60), pytest.raises(AbortError, match="its client left"):
        await handle.result()
    assert (await run("Again.")).last["result"] == "Next."


async def test_files_reach_the_model_and_context_only_the_program(s, new_tab):
    contexts = []
    model = host(s, ["Seen."], system=lambda ctx: contexts.append(ctx.context) or "Be brief.")
    image = {"type": "image", "source": {"type": "data", "value": "AAEC", "mimeType": "image/png"}}
    page = [{"description": "page", "value": "/orders"}]
    await new_tab()(
        [{"type": "text", "text": "What is {{this}}?"}, image],
        context=page,
        forwardedProps={"user": 7},
    )
    [request] = model.requests
    assert request.messages[0].parts == (Text("What is {{this}}?"), File(b"\0\1\2", "image/png"))
    assert contexts == [{"ag_ui": {"context": page, "state": {}, "forwardedProps": {"user": 7}}}]
