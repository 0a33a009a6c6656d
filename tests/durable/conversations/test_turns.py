"""`address.turns()`: what a transcript holds, and what leaves it alone."""

from datetime import UTC, datetime, timedelta

import trio

from retinue import (
    Agent,
    AgentAbortError,
    ApprovalRequested,
    Hooks,
    ModelFailure,
    Supervisor,
    ToolContext,
    Usage,
    handoff,
    peer,
)
from retinue.stores import ops
from retinue.stores.store import Link
from retinue.testing import ScriptedModel, call
from tests.agents.kit import aborted, delegate, guarded, scripted
from tests.durable.conversations.kit import LONG, counting, said, texts, transcript
from tests.durable.kit import Gate, first, raises_code


async def test_each_turn_has_its_messages_usage_error_and_times(s, client):
    s.host("a", counting)
    began, chat = datetime.now(UTC), client.address("a", "1")
    assert await chat.turns() == []
    results = [await chat.ask("one"), await chat.ask("fail")]
    done, failed = turns = await chat.turns()
    assert [(t.id, t.status, t.messages, t.usage) for t in turns] == [
        (r.turn.id, r.turn.status, r.turn.messages, r.usage) for r in results
    ]
    assert (done.error, failed.error) == (None, results[1].error)
    times = [done.started_at, done.ended_at, failed.started_at, failed.ended_at]
    assert times == sorted(times) and abs(times[0] - began) < timedelta(seconds=30)


async def test_sends_that_have_not_begun_or_never_will_are_there_with_their_input(s, client):
    s.host("a", lambda id: counting(gate=gate))
    gate, chat = Gate(), client.address("a", "1")
    running, dropped, queued = chat.send("hold"), chat.send("dropped"), chat.send("queued")
    await gate.reached.wait()
    dropped.cancel("not needed")
    await aborted(dropped)
    turns = await chat.turns()
    assert [turn.id for turn in turns] == [running.id, dropped.id, queued.id]
    assert await transcript(chat) == [
        ("running", "hold"),
        ("aborted", "dropped"),
        ("queued", "queued"),
    ]
    assert [(bool(t.started_at), bool(t.ended_at)) for t in turns] == [(1, 0), (0, 1), (0, 0)]
    assert (type(turns[1].error), turns[1].error.reason) == (AgentAbortError, "not needed")
    assert turns[0].usage.requests == 1
    gate.opened.set()
    await queued.result()
    assert [turn.status for turn in await chat.turns()] == ["done", "aborted", "done"]
    assert "dropped" not in texts(await chat.history())


async def test_a_turn_whose_agent_could_not_be_made_has_its_input_and_error(s):
    s.host("a", lambda id: 1 / 0)
    with raises_code("REMOTE_ERROR"):
        await s.address("a", "1").ask("hello")
    [turn] = await s.address("a", "1").turns()
    assert (turn.status, texts(turn.messages)) == ("failed", ["hello"])
    assert "ZeroDivisionError" in turn.error.message


async def test_a_turn_that_needs_an_approval_is_waiting(s):
    s.host("a", lambda id: scripted(call("pay"), tools=[guarded([])], hooks=Hooks(approve="defer")))
    await first(ApprovalRequested, s.address("a", "1").send("go"))
    assert await transcript(s.address("a", "1")) == [("waiting", "go")]


async def test_a_steer_that_a_turn_took_is_in_that_turn_alone(s):
    s.host("a", lambda id: counting(gate=gate))
    gate, chat = Gate(), s.address("a", "1")
    handle = chat.send("hold")
    await gate.reached.wait()
    await chat.steer("and this")
    gate.opened.set()
    await handle.result()
    assert await transcript(chat) == [("done", "hold", "and this", "saw 4")]
    assert [each.turns async for each in s.conversations()] == [1]


async def test_a_key_that_ran_again_is_one_turn(s):
    model = ScriptedModel([ModelFailure("busy", status=503), "between", "paid"])
    s.host("a", lambda id: Agent(model))
    chat = s.address("a", "1")
    await chat.ask("pay", key="k")
    await chat.ask("other")
    retried = await chat.ask("pay", key="k")
    assert await transcript(chat) == [("done", "other", "between"), ("done", "pay", "paid")]
    await chat.rewind(retried.turn.id)
    assert texts(await chat.history()) == ["other", "between"]


async def test_pages_go_back_from_any_turn(s):
    s.host("a", counting)
    chat = s.address("a", "1")
    await chat.reset(said(*map(str, range(500))))
    turns = await chat.turns()
    assert [texts(turn.messages) for turn in turns] == [
        [f"{n}", f"{n + 1}"] for n in range(0, 500, 2)
    ]
    for last in (0, 1, 100, 101, 200, 999):
        assert await chat.turns(last=last) == turns[len(turns) - min(last, 250) :]
    assert await chat.turns(last=3, before=turns[120].id) == turns[117:120]
    assert await chat.turns(before=turns[0].id) == []
    with raises_code("NOT_FOUND", "no turn 'nothing'"):
        await chat.turns(before="nothing")
    with raises_code("INVALID_OPTIONS", "last"):
        await chat.turns(last=-1)


async def test_usage_is_given_by_agent(s):
    async def look(ctx: ToolContext) -> str:
        ctx.report_usage(Usage(usd=0.25))
        return "seen"

    clerk = scripted(call(look), "ok", name="clerk", tools=[look])
    sales = Agent(ScriptedModel(["bye"]), name="sales")
    tools = [
        delegate(clerk),
        peer(s.address("billing", "1"), name="billing", description="Ask."),
        handoff(sales, description="Pass on."),
    ]
    asks = [call("clerk", task="a"), call("clerk", task="b"), call("billing", task="c")]
    s.host("billing", lambda id: Agent(ScriptedModel(["paid"])))
    s.host("a", lambda id: scripted(asks, call("transfer_to_sales"), name="desk", tools=tools))
    result = await s.address("a", "1").ask("go")
    [turn] = await s.address("a", "1").turns()
    shares = {name: (usage.requests, usage.usd) for name, usage in turn.usage.by_agent.items()}
    assert shares == {
        "desk": (2, None),
        "clerk": (4, 0.5),
        "billing": (1, None),
        "sales": (1, None),
    }
    assert sum(turn.usage.by_agent.values(), Usage()) == turn.usage == result.usage
    assert turn.usage.by_model == result.usage.by_model


async def test_compaction_changes_the_history_and_not_the_transcript(s):
    s.host("a", counting)
    chat = s.address("a", "1")
    for text in ("one", LONG, "three"):
        await chat.ask(text)
    assert texts(await chat.history()) == ["summary of 3", "saw 1", "three", "saw 3"]
    assert await transcript(chat) == [
        ("done", "one", "saw 1"),
        ("done", LONG, "saw 1"),
        ("done", "three", "saw 3"),
    ]


async def test_a_worker_reads_only_what_the_model_will_see(durable, monkeypatch):
    async with Supervisor(store=durable) as s:
        s.host("a", counting)
        for text in ("ancient", LONG, "recent"):
            await s.address("a", "1").ask(text)
    answers, attempt = [], Link._attempt

    async def recording(link, number, batch):
        answers.extend(found := await attempt(link, number, batch))
        return found

    monkeypatch.setattr(Link, "_attempt", recording)
    async with Supervisor(store=durable) as s:
        s.host("a", counting)
        assert (await s.address("a", "1").ask("now")).unwrap() == "saw 5"
    [read] = [repr(each) for each in answers if isinstance(each, ops.Entries)]
    assert "recent" in read and "ancient" not in repr(answers) and "long long" not in repr(answers)


async def test_the_transcript_outlasts_its_handles(store):
    async with Supervisor(store=store, retention=0.05) as s:
        s.host("a", counting)
        result = await (chat := s.address("a", "1")).ask("fail", key="k")
        await trio.sleep(0.1)
        with raises_code("NOT_FOUND"):
            await s.handle(result.turn.id)
        await chat.ask("fail", key="k")
        earlier, later = await chat.turns()
        assert (earlier.error, later.error) == (result.error, result.error)
        assert earlier.id != later.id == result.turn.id
        assert [await chat.turns(before=turn.id) for turn in (earlier, later)] == [[], [earlier]]
        await chat.rewind(later.id)
        assert await transcript(chat) == [("failed", "fail")]
        await chat.rewind(earlier.id)
        assert await chat.turns() == []
