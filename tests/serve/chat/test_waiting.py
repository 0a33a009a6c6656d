"""Questions, results from outside, deadlines, retries and parked turns, in the real clients."""

import gc
from functools import partial

import msgspec
import pytest
import trio

from retinue import (
    Agent,
    ApprovalDecided,
    Later,
    ModelFailure,
    Supervisor,
    ToolStarted,
    ask_user,
    tool,
)
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel, call
from tests.durable.kit import first, parked, until
from tests.serve.chat.kit import (
    DEFER,
    host,
    host_two_levels_above,
    paying,
    refunding,
    resolving,
    results_in,
    said,
    screen,
)
from tests.serve.kit import events_in, serving
from tests.serve.users import site

COLOUR = call("ask_user", question="Which colour?", choices=["Red", "Blue"])
SIZE = call("ask_user", question="Which size?")
REFUND = call("refund", order=1)
GO, OPEN, DONE = "chat.sendMessage({text: 'Go.'})", "idle && open.length", "idle && shows('Done.')"
ADA = {"Cookie": "user=ada"}


class Place(msgspec.Struct):
    city: str


async def locate() -> Later:
    return Later({"precision": "city"}, output=Place, resolver="user")


async def sign() -> Later:
    return Later()


async def hang() -> None:
    await trio.sleep_forever()


def host_asker(s, how, script):
    """The model that asks, which is the lead's or one two levels below it."""
    if how == "lead":
        return host(s, [*script, "Done."], tools=[ask_user()])
    model = ScriptedModel([*script, "Paid."])
    host_two_levels_above(s, Agent(model, name="clerk", tools=[ask_user()]), how)
    return model


def heard(model):
    return [r.content for message in model.requests[-1].messages for r in message.results]


async def waiting_call(s):
    while not (calls := await s.waiting()):
        await trio.sleep(0.01)
    return calls[0]


# Questions


@pytest.mark.parametrize("how", ["lead", "subagent", "peer"])
async def test_use_chat_answers_by_a_typed_message_or_a_tools_output(s, open_page, how):
    model = host_asker(s, how, [COLOUR, SIZE, COLOUR])
    page = await open_page("useChat")
    asked = await page(GO, until=OPEN)
    assert asked.messages[1]["parts"][-1]["input"] == COLOUR.arguments
    await page("await chat.sendMessage({text: 'Green'})", until=f"{OPEN} && shows('size')")
    await page("await give(open[0], '42')", until=f"{OPEN} && open[0].input.choices")
    done = await page("await chat.sendMessage({text: 'Green'})", until=DONE)

    assert (heard(model), done.error) == (["Green", "42", "Green"], None)
    assert screen(done)[2:] == [["Green"], ["42", "input-available"], ["Green"], ["Done."]]
    assert len(await s.address("lead", "t").turns()) == 1


async def test_a_typed_answer_can_be_sent_again_but_not_replaced_alone(s, open_page):
    model = host_asker(s, "lead", [COLOUR, SIZE])
    page = await open_page("useChat")
    await page(GO, until=OPEN)
    await page("await chat.sendMessage({text: 'Green'})")
    again = await page("await chat.regenerate()")
    assert (screen(again)[2:], heard(model)) == ([["Green"], ["input-available"]], ["Green"])
    edit = "await chat.sendMessage({text: 'Red', messageId: chat.messages[2].id})"
    assert "only replaced whole" in (await page(edit)).error
    assert len(await s.address("lead", "t").turns()) == len(await s.waiting()) == 1


@pytest.mark.parametrize("why", ["answered", "two", "unseen"])
async def test_a_message_that_can_be_no_answer_is_a_turn_of_its_own(s, open_page, why):
    script = {"answered": [COLOUR, "Red it is."], "two": [[COLOUR, SIZE]], "unseen": [COLOUR]}
    model = host_asker(s, "lead", script[why])
    page = await open_page("useChat")
    await page(GO, until=f"idle && open.length == {1 + (why == 'two')}")
    if why == "answered":
        await s.resolve((await waiting_call(s)).call_id, "Red")
    elif why == "unseen":
        page = await open_page("useChat")
    assert screen(await page("await chat.sendMessage({text: 'Green'})"))[-1] == ["Done."]
    assert (model.requests[-1].messages[-1].text, await s.waiting()) == ("Green", [])
    assert "Green" not in heard(model)


@pytest.mark.parametrize("how", ["lead", "subagent", "peer"])
async def test_ag_ui_asks_by_an_interrupt_that_a_reload_shows_again(s, new_tab, how):
    model = host_asker(s, how, [COLOUR, SIZE])
    asked = await new_tab()("Go.")
    [interrupt] = asked.interrupts
    assert (interrupt["reason"], interrupt["message"]) == ("input_required", "Which colour?")
    assert interrupt["responseSchema"] == {"type": "string"}
    assert interrupt["metadata"]["info"]["choices"] == ["Red", "Blue"]
    run = new_tab()
    assert (await run()).interrupts == [interrupt]
    assert (await run(resume=resolving(asked, 7))).last["code"] == "INVALID_RESULT"
    asked = await run(resume=resolving(asked, "Blue"))
    done = await run(resume=[{"interruptId": asked.interrupts[0]["id"], "status": "cancelled"}])
    assert heard(model) == ["Blue", "The user dismissed the request, and gave no answer."]
    assert done.last["result"] == "Done."


@pytest.mark.parametrize("how", ["lead", "subagent"])
async def test_copilotkit_answers_by_a_typed_message_or_a_card(s, open_page, how):
    model = host_asker(s, how, [COLOUR, SIZE])
    page = await open_page("copilotKit", humanInTheLoop="ask_user")
    await page("say('Go.')", until="card")
    await page("cards = {}; say('Green')", until="card?.args.question == 'Which size?'")
    done = await page("card.respond('42')", until="done")
    assert (heard(model), done.errors) == (["Green", "42"], [])
    assert len(await s.address("lead", "t").turns()) == 1


async def test_copilotkit_answers_by_an_interrupt_even_after_its_deadline(s, open_page):
    model = host(s, [COLOUR, "Done."], tools=[ask_user(timeout=1)])
    page = await open_page("copilotKit", interrupts=True)
    await page("say('Go.')", until="form")
    await until(lambda: len(model.requests) == 2)
    done = await page("form.resolve('Blue')", until="done")
    assert said(done) == ["Go.", "The call ran, but no result came within 1 seconds.", "Done."]


# Other results from outside


async def test_a_servers_tool_gets_its_result_from_use_chat_after_its_approval(s, open_page):
    host(
        s,
        [call("locate"), "Done."],
        tools=[tool(locate, approval=True, approver="user")],
        hooks=DEFER,
    )
    page = await open_page("useChat")
    await page(GO, until="idle && asked.length")
    seen = await page("answer(asked[0], true)", until=OPEN)
    info = seen.messages[1]["parts"][-1]["callProviderMetadata"]["retinue"]["info"]
    assert (info, seen.localCalls) == ({"precision": "city"}, 1)
    done = await page("give(open[0], {city: 'Oslo'})", until=DONE)
    assert screen(done)[1] == [{"city": "Oslo"}, "Done."]


@pytest.mark.parametrize("approval", [False, True])
async def test_copilotkits_card_gives_a_result_but_its_approval_is_none(s, open_page, approval):
    used = tool(locate, approval=True, approver="user") if approval else locate
    host(s, [call("locate"), "Done."], tools=[used], hooks=DEFER)
    page = await open_page("copilotKit", humanInTheLoop="locate", interrupts=True)
    await page("say('Go.')", until="card")
    if approval:
        await page("card.respond(true)", until="form")
    done = await page(
        f"{'form.resolve' if approval else 'card.respond'}({{city: 'Oslo'}})", until="done"
    )
    assert (await results_in(s), done.errors) == (['{"city":"Oslo"}'], [])


@pytest.mark.usefixtures("quick_parking")
async def test_a_stream_waits_for_an_operators_result_and_goes_on_from_any_worker(
    open_page, tmp_path
):
    store = f"sqlite:///{tmp_path}/agents.db"
    async with Supervisor(store=store, drain_timeout=0) as s, serving(s) as server:
        busy = ScriptedModel([call("sign"), call("hang")])
        s.host("lead", lambda id: Agent(busy, tools=[sign, hang]), max_running=1)
        page = await open_page("useChat", server=server)
        await page(GO, until="shows('waiting')")
        other = await open_page("useChat", server=server, load=True)
        await other(until="shows('waiting')")
        forge = "await chat.stop(); await give(parts[1], 'Forged.'); chat.sendMessage()"
        await other(forge, until="!idle")
        refused = await other("await chat.stop(); await chat.sendMessage({text: 'Well?'})")
        assert "waits for an operator" in refused.error
        await parked(s)
        await first(ToolStarted, s.address("lead", "other").send("Take the only slot."))
        async with Supervisor(store=store) as worker:
            model = host(worker, lambda request: "Done.", tools=[sign])
            assert await worker.resolve((await waiting_call(worker)).call_id, "Signed.")
            done = await page(until=DONE)
    assert (screen(done)[1], len(model.requests), done.posts) == (["Signed.", "Done."], 1, 1)


async def test_an_operators_result_outlasts_an_ag_ui_tab(s, new_tab):
    host(s, [call("sign"), "Done."], tools=[sign])
    left = await new_tab()("Go.", stop_at="ACTIVITY_SNAPSHOT")
    assert left.of("ACTIVITY_SNAPSHOT")[0]["content"]["waiting"] is True
    await new_tab()(stop_at="ACTIVITY_SNAPSHOT")
    assert await s.resolve((await waiting_call(s)).call_id, "Signed.")
    assert said(await new_tab()())[-2:] == ["Signed.", "Done."]


@pytest.mark.usefixtures("quick_parking")
@pytest.mark.parametrize("wait", [COLOUR, REFUND], ids=["question", "approval"])
async def test_the_server_keeps_nothing_of_a_parked_turn_that_nobody_watches(tmp_path, wait):
    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db") as s, serving(s) as client:
        host(s, lambda request: wait, tools=[ask_user(), refunding([])], hooks=DEFER)
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go."}]}
        await client.post("/ai-sdk/lead", json={"id": "a", "message": message})
        message = {"id": "m", "role": "user", "content": "Go."}
        await client.post(
            "/ag-ui/lead", json={"threadId": "b", "runId": "r", "messages": [message]}
        )
        await parked(s)
        assert len([*await s.waiting(), *await s.approvals()]) == 2
        gc.collect()
        assert hosting_of(s).tracker.jobs() == []


# Approvals


async def test_an_operator_may_edit_the_arguments(s, new_tab):
    host(s, [REFUND, "Done."], tools=[refunding(paid := [])], hooks=DEFER)
    run = new_tab()
    asked = await run("Go.")
    assert "editedArgs" in asked.interrupts[0]["responseSchema"]["properties"]
    done = await run(resume=resolving(asked, {"approved": True, "editedArgs": {"order": 2}}))
    assert (paid, "changed the arguments" in said(done)[1]) == ([2], True)


async def test_a_user_may_not_edit_them_and_is_on_record_as_who_decided(s):
    async def run(**more):
        body = {
            "threadId": "t",
            "runId": "r",
            "messages": [{"id": "m", "role": "user", "content": "Go."}],
        }
        return events_in((await ada.post("/ag-ui/lead", json=body | more)).text)[-1][1]

    host(s, [REFUND, "Done."], tools=[refunding(paid := [])], hooks=DEFER)
    async with site(s) as (_, ada, _):
        [interrupt] = (await run())["outcome"]["interrupts"]
        assert "editedArgs" not in interrupt["responseSchema"]["properties"]
        entry = {"interruptId": interrupt["id"], "status": "resolved"}
        edit = {"approved": True, "editedArgs": {"order": 2}}
        assert ((await run(resume=[entry | {"payload": edit}]))["code"], paid) == ("FORBIDDEN", [])
        assert ((await run(resume=[entry | {"payload": True}]))["result"], paid) == ("Done.", [1])
    [turn] = await s.address("lead", "ada/t").turns()
    assert (await first(ApprovalDecided, await s.handle(turn.id))).by == "ada"


async def test_a_late_approval_is_shown_as_too_late(s, open_page, new_tab):
    refund = tool(paying(paid := []), approval=True, approver="user", approval_timeout=1)
    model = host(s, lambda r: "Done." if r.messages[1:] else REFUND, tools=[refund], hooks=DEFER)
    assert "expiresAt" in (await new_tab()("Go.")).interrupts[0]
    async with site(s) as (server, _, _):
        open_page = partial(open_page, "useChat", server=server, headers=ADA)
        page = await open_page()
        await page(GO, until="idle && asked.length")
        await until(lambda: len(model.requests) == 4)
        late = await page("answer(asked[0], true)", until=DONE)
        for seen in late, await (await open_page(load=True))():
            text = seen.messages[1]["parts"][1]["errorText"]
            assert (text, paid) == ("The call was denied: nobody decided within 1 seconds.", [])


# Turns that no page began


async def retried(s, *replies, **options):
    replies = list(replies)
    host(s, lambda request: replies.pop(0), **options)
    failed = s.address("lead", "t").send("Go.")
    assert not (await failed.result()).ok
    return await s.retry(failed.id)


@pytest.mark.parametrize("before", [[], [REFUND]], ids=["at once", "after a call"])
async def test_use_chat_loads_a_retry_as_one_answer_and_regenerates_it(s, open_page, before):
    replies = [*before, ModelFailure("Down."), "One.", "Two."]
    await (await retried(s, *replies, tools=[paying([])])).result()
    page = await open_page("useChat", load=True)
    assert screen(await page(until="idle")) == [["Go."], [*["null"] * len(before), "One."]]
    done = await page("await chat.regenerate({messageId: chat.messages[1].id})")
    assert (screen(done), done.error) == ([["Go."], ["Two."]], None)
    assert len(await s.address("lead", "t").turns()) == 1


async def test_a_retry_asks_its_question_in_both_protocols(s, open_page, new_tab):
    await retried(s, ModelFailure("Down."), COLOUR, SIZE, "Done.", "Again.", tools=[ask_user()])
    await waiting_call(s)
    page = await open_page("useChat", load=True)
    await page(until=OPEN)
    await page("await give(open[0], 'Red')", until=f"{OPEN} && shows('size')")
    run = new_tab()
    done = await run(resume=resolving(await run(), "42"))
    assert said(done) == ["Go.", "Red", "42", "Done."]
    assert said(await run(code="agent.setMessages(agent.messages.slice(0, 1))")) == [
        "Go.",
        "Again.",
    ]


async def test_a_delayed_send_holds_up_no_page_and_shows_once_it_has_run(s, open_page, new_tab):
    host(s, lambda request: f"{request.messages[-1].text} Done.")
    address, run = s.address("lead", "t"), new_tab()
    await address.send("Next week.", delay=7 * 86400).accepted()
    page = await open_page("useChat", load=True)
    assert screen(await page("await chat.resumeStream()")) == said(await run()) == []
    await page(f"await {GO}")
    await address.send("Follow up.", delay=0.01).result()
    stale = await page("await chat.regenerate({messageId: chat.messages[1].id})")
    assert "CONFLICT" in stale.error
    assert said(await run()) == ["Go.", "Go. Done.", "Follow up.", "Follow up. Done."]
    page = await open_page("useChat", load=True)
    again = await page("await chat.regenerate({messageId: chat.messages[3].id})", until="idle")
    assert (screen(again)[2:], again.error) == ([["Follow up."], ["Follow up. Done."]], None)
