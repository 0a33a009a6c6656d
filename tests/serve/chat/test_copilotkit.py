"""CopilotKit's own hooks and core ask the user, and send what the page answers."""

import pytest
import trio
from msgspec.structs import replace

from retinue import Agent, Hooks, ModelFailure, subagent, tool
from retinue.serve.chat import GATHER_TIME
from retinue.testing import ScriptedModel, call
from tests.serve.chat.kit import DEFER, host, refunding, results_in, said

REFUND = call("refund", order=1)


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ("true", "Refunded 1."),
        ('"approved"', "Refunded 1."),
        ("{approved: true}", "Refunded 1."),
        ("false", "The call was denied."),
        ('"REJECTED"', "The call was denied."),
        ('{approved: false, reason: "Too late."}', "The call was denied: Too late."),
        ('"Only half"', 'The call was denied: the user\'s answer was not a plain yes: "Only half"'),
    ],
)
async def test_human_in_the_loop_decides(s, open_page, answer, result):
    host(s, [REFUND, "Done."], tools=[refunding(paid := [])], hooks=DEFER)
    page = await open_page("copilotKit", humanInTheLoop="refund")
    asked = await page("say('Refund.')", until="card")
    assert (asked.card["args"], paid) == ({"order": 1}, [])
    done = await page(f"card.respond({answer})", until="done")
    assert (await results_in(s), done.errors) == ([result], [])
    assert said(done)[-2:] == [result, "Done."]


@pytest.mark.parametrize(
    ("answer", "is_paid"),
    [("resolve({approved: true})", True), ("resolve()", False), ("cancel()", False)],
)
async def test_use_interrupt_decides(s, open_page, answer, is_paid):
    host(s, [REFUND, "Done."], tools=[refunding(paid := [])], hooks=DEFER)
    page = await open_page("copilotKit", interrupts=True)
    await page("say('Refund.')", until="form")
    assert (await page(f"form.{answer}", until="done")).errors == []
    assert paid == [1] * is_paid


async def test_each_call_is_asked_about_however_late_or_deep_with_what_would_run(s, open_page):
    async def before_tool(ctx, call):
        if call.arguments != {"order": 3}:
            return None
        while not paid:
            await trio.sleep(GATHER_TIME)
        return replace(call, arguments={"order": 30})

    refund = refunding(paid := [])
    below = ScriptedModel([call("refund", order=4), "Paid."])
    clerk = subagent(Agent(below, name="clerk", tools=[refund]), description="Pays.")
    script = [[call("refund", order=n) for n in (1, 2, 3)], call("clerk", task="Pay."), "Done."]
    host(s, script, tools=[refund, clerk], hooks=Hooks(approve="defer", before_tool=before_tool))
    page = await open_page("copilotKit", humanInTheLoop="refund")
    seen, orders = await page("say('Refund.')", until="card"), []
    while seen.card:
        orders.append(order := seen.card["args"]["order"])
        next_card = f"done || (card && card.args.order != {order})"
        seen = await page("card.respond(card.args.order != 2)", until=next_card)
    assert (sorted(orders), paid, seen.errors) == ([1, 2, 4, 30], [1, 30, 4], [])


async def test_both_hooks_share_a_step(s, open_page):
    refund = refunding(paid := [])
    script = [[REFUND, call("cancel", order=2)], "Done."]
    host(s, script, tools=[refund, tool(refund, name="cancel")], hooks=DEFER)
    page = await open_page("copilotKit", humanInTheLoop="refund", interrupts=True)
    await page("say('Go.')", until="card")
    await page("card.respond(true)", until="form")
    assert (await page("form.resolve(true)", until="done")).errors == []
    assert paid == [1, 2]


async def test_a_page_cannot_answer_for_an_operator_and_goes_on_when_one_does(s, open_page):
    host(s, [REFUND, "Done."], tools=[refunding(paid := [], "operator")], hooks=DEFER)
    page = await open_page("copilotKit", humanInTheLoop="refund")
    waiting = await page("say('Refund.')", until="agent.messages.at(-1).role == 'activity'")
    assert (waiting.card, paid) == (None, [])
    await s.decide((await s.approvals())[0].id, True)
    assert said(await page(until="done"))[1] == "Refunded 1."


async def test_a_new_message_declines_what_was_asked(s, open_page):
    host(s, [REFUND, "Done."], tools=[refunding(paid := [])], hooks=DEFER)
    await (await open_page("copilotKit", humanInTheLoop="refund"))("say('Go.')", until="card")
    reloaded = await open_page("copilotKit", humanInTheLoop="refund")
    assert (await reloaded("say('Never mind.')", until="done")).errors == []
    assert (paid, await s.approvals()) == ([], [])


REGENERATE = "agent.setMessages(agent.messages.slice(0, 1)); await run()"


async def test_regenerate_tries_again_if_the_model_was_down(s, open_page):
    host(s, [ModelFailure("Down.", retryable=True), "Done."])
    page = await open_page("copilotKit")
    assert (await page("await say('Go.')")).errors == ["Down."]
    assert said(await page(REGENERATE)) == ["Go.", "Done."]
