"""A hosted workflow behind the real chat clients."""

import pytest

from retinue import Agent, Supervisor, Workflow, ask_user
from retinue.testing import ScriptedModel, call
from tests.serve.chat.kit import DEFER, host, refunding, resolving, said, screen
from tests.serve.chat.test_ai_sdk_requests import asking, chunks_of
from tests.serve.kit import serving

COLOUR = call("ask_user", question="Which colour?")
RESULT = '{"order":"Go.","clerk":"Aside."}'


def host_order(s, how):
    """An agent speaks, and then another asks a question and needs an approval."""
    paid = []
    model = ScriptedModel([COLOUR, call("refund", order=1), "Aside."])
    options = {"tools": [ask_user(), refunding(paid)], "hooks": DEFER}
    host(s, model, "clerk", **options)
    clerk = s.address("clerk", "t") if how == "address" else Agent(model, name="clerk", **options)
    greeter = Agent(ScriptedModel(["Greeting."]), name="greeter")

    async def work(flow) -> str:
        await flow.ask("greet", greeter, "Hi")
        return (await flow.ask("clerk", clerk, "Pay.")).unwrap()

    async def order(flow, text: str) -> dict:
        await flow.run("log", paid.append, "log")
        if how == "nested":
            return {"order": text, "clerk": (await flow.ask("work", Workflow(work), None)).unwrap()}
        return {"order": text, "clerk": await work(flow)}

    s.host("lead", lambda id: Workflow(order, hooks=DEFER))
    return paid


@pytest.mark.parametrize("how", ["agent", "address", "nested"])
async def test_ag_ui_answers_within_an_action_and_shows_only_the_result(s, new_tab, how):
    paid, run = host_order(s, how), new_tab()
    asked = await run("Go.")
    assert [each["message"] for each in asked.interrupts] == ["Which colour?"]
    asked = await run(resume=resolving(asked, "Blue"))
    done = await run(resume=resolving(asked, {"approved": True}))
    assert done.last["result"] == {"order": "Go.", "clerk": "Aside."}
    assert (said(done), paid) == (["Go.", RESULT], ["log", 1])
    assert [each.get("content") for each in done.messages].count("Greeting.") == 1


@pytest.mark.parametrize("how", ["agent", "address"])
async def test_so_does_use_chat(s, open_page, how):
    paid, page = host_order(s, how), await open_page("useChat")
    await page("chat.sendMessage({text: 'Go.'})", until="idle && open.length")
    await page("await give(open[0], 'Blue')", until="idle && asked.length")
    done = await page("answer(asked[0], true)", until="idle && shows('order') && shows('Aside')")
    assert screen(done) == [["Go."], ["Blue", "Refunded 1.", RESULT]]
    assert (paid, done.error) == (["log", 1], None)


async def test_a_run_that_waits_for_a_signal_says_so_and_outlasts_its_tab(s, new_tab, open_page):
    async def refund(flow) -> str:
        return await flow.wait("manager", str, timeout=3600)

    s.host("lead", lambda id: Workflow(refund))
    [shown] = (await new_tab()("Go.", stop_at="ACTIVITY_SNAPSHOT")).of("ACTIVITY_SNAPSHOT")
    assert (shown["content"]["action"], shown["content"]["waiting"]) == ("manager", True)
    page = await open_page("useChat")
    await page("void chat.resumeStream()", until="shows('manager')")
    assert await s.address("lead", "t").signal("manager", "Granted.")
    [answer] = (await page(until="idle && shows('Granted.')")).messages
    assert [part["data"]["waiting"] for part in answer["parts"] if "data" in part] == [False]
    assert (await new_tab()()).said == [("user", "Go."), ("assistant", "Granted.")]


async def test_a_request_that_may_be_a_repeat_runs_no_action_again(tmp_path):
    paid = []

    async def pay(flow, text: str) -> str:
        await flow.run("pay", paid.append, text)
        return "Paid."

    for trigger in ("submit-message", "regenerate-message"):
        async with Supervisor(store=f"sqlite:///{tmp_path}/a.db") as s, serving(s) as client:
            s.host("lead", lambda id: Workflow(pay))
            chunks = await chunks_of(client, asking(trigger=trigger))
        assert [each["delta"] for each in chunks if "delta" in each] == ["Paid."]
    assert paid == ["Go."]
