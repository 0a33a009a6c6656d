"""`rewind`, `fork` and `reset`."""

import random

import pytest
import trio

from retinue import Agent, ApprovalRequested, Budget, Hooks, Supervisor, handoff
from retinue.bridge import Bridge
from retinue.testing import ScriptedModel, call
from tests.agents.kit import aborted, guarded, scripted
from tests.durable.conversations.kit import LONG, counting, listed, said, texts, transcript
from tests.durable.kit import Gate, first, raises_code, until


async def test_to_regenerate_is_to_rewind_and_send_with_the_same_key(s, client):
    model = ScriptedModel(["hello", "first try", "later", "second try"])
    s.host("a", lambda id: Agent(model))
    chat = client.address("a", "1")
    await chat.ask("hi")
    removed = [await chat.ask("why?", key="k"), await chat.ask("and?")]
    await chat.rewind(removed[0].turn.id)
    for result in removed:
        with raises_code("NOT_FOUND"):
            await client.handle(result.turn.id)
    assert (await chat.ask("why not?", key="k")).unwrap() == "second try"
    assert texts(model.requests[-1].messages) == ["hi", "hello", "why not?"]
    [info] = [each async for each in client.conversations()]
    assert (info.turns, info.usage.requests) == (2, 4)


async def test_an_approval_from_before_a_rewind_decides_nothing_after_it(s):
    s.host("a", lambda id: scripted(call("pay"), tools=[guarded([])], hooks=Hooks(approve="defer")))
    chat = s.address("a", "1")
    old = await first(ApprovalRequested, handle := chat.send("Pay Ana.", key="k"))
    await chat.rewind(handle.id)
    await first(ApprovalRequested, chat.send("Pay Ben.", key="k"))
    assert not await s.decide(old.request.id, True)
    assert len(await s.approvals()) == 1


async def test_a_rewind_aborts_the_turns_that_it_removes_and_waits_for_them(s, client):
    s.host("a", lambda id: counting(gate=gate))
    gate, chat = Gate(), client.address("a", "1")
    await chat.ask("one")
    running, queued = chat.send("hold"), chat.send("queued")
    await gate.reached.wait()
    await chat.rewind(running.id)
    assert gate.left.is_set()
    for handle in (running, queued):
        assert (await aborted(handle)).reason == "the conversation was rewound"
    assert (await chat.ask("two")).unwrap() == "saw 3"


async def test_a_rewind_to_a_queued_send_leaves_the_running_turn_alone(s):
    s.host("a", lambda id: counting(gate=gate))
    gate, chat = Gate(), s.address("a", "1")
    running, queued = chat.send("hold"), chat.send("queued")
    await gate.reached.wait()
    await chat.rewind(queued.id)
    gate.opened.set()
    assert (await running.result()).ok
    assert await transcript(chat) == [("done", "hold", "saw 3")]


async def test_a_rewind_needs_no_worker(durable):
    gate = Gate()
    async with Supervisor(store=durable, drain_timeout=0) as s:
        s.host("a", lambda id: counting(gate=gate))
        await s.address("a", "1").ask("one")
        suspended = s.address("a", "1").send("hold")
        await gate.reached.wait()
    async with Supervisor(store=f"{durable}&lease=0.2") as s:
        await s.address("a", "1").rewind(suspended.id)
        assert texts(await s.address("a", "1").history()) == ["one", "saw 1"]
        assert await listed(s, state="idle") == ["1"]


async def test_a_rewind_takes_back_a_handoff_and_keeps_the_agents_own_history(s):
    sales = Agent(ScriptedModel(lambda _: "sales here"), name="sales")

    def reply(request):
        wants_sales = request.messages[-1].text == "buy"
        return call("transfer_to_sales") if wants_sales else f"desk saw {len(request.messages)}"

    options = {"tools": [handoff(sales, description="Sell.")], "history": said("example", "ok")}
    s.host("a", lambda id: Agent(ScriptedModel(reply), **options))
    chat = s.address("a", "1")
    bought = await chat.ask("buy")
    assert (await (await chat.fork("2")).ask("hi")).unwrap() == "sales here"
    await chat.rewind(bought.turn.id)
    assert (await chat.ask("hi")).unwrap() == "desk saw 3"
    assert await transcript(chat) == [("done", "hi", "desk saw 3")]


async def test_a_rewind_refunds_no_budget(store):
    async with Supervisor(store=store, budget=Budget(requests=1)) as s:
        s.host("a", counting)
        await (chat := s.address("a", "1")).rewind((await chat.ask("one")).turn.id)
        assert (await chat.ask("one")).stopped == "budget"


async def test_a_tool_may_rewind_its_own_turn(s):
    async def regret() -> str:
        await chat.rewind(handle.id)
        return "never seen"

    s.host("a", lambda id: scripted(call(regret), tools=[regret]))
    await aborted(handle := (chat := s.address("a", "1")).send("go"))
    with trio.fail_after(20):
        while await chat.turns():
            await trio.sleep(0.01)


async def test_what_is_unknown_or_in_use_is_refused(s):
    s.host("a", counting)
    chat, other = s.address("a", "1"), s.address("a", "2")
    await chat.ask("one")
    theirs = (await other.ask("theirs")).turn.id
    for attempt in (lambda: chat.rewind(theirs), lambda: chat.fork("3", before=theirs)):
        with raises_code("NOT_FOUND", "a/1 has no turn"):
            await attempt()
    with raises_code("NOT_FOUND", "no conversation a/4"):
        await s.address("a", "4").fork("3")
    for id in ("1", "2"):
        with raises_code("CONFLICT", f"a/{id} is in use"):
            await chat.fork(id)
    assert await transcript(other) == [("done", "theirs", "saw 1")]
    assert await listed(s) == ["2", "1"]


async def test_a_fork_has_the_ended_turns_and_shares_nothing(s):
    s.host("a", lambda id: counting(gate=gate))
    gate, chat = Gate(), s.address("a", "1")
    one = await chat.ask("one", key="k")
    chat.send("hold")
    await gate.reached.wait()
    copy = await chat.fork("2")
    assert await copy.turns() == (await chat.turns())[:1]
    await copy.rewind(one.turn.id)
    assert await (await s.handle(one.turn.id)).result() == one
    await chat.delete()
    assert (await copy.ask("anew", key="k")).unwrap() == "saw 1"


async def test_a_reset_with_if_last_loses_nothing(s, client):
    s.host("a", lambda id: counting(gate=gate))
    gate, chat = Gate(), client.address("a", "1")
    read = (await chat.ask("one")).turn.id
    meanwhile = chat.send("hold")
    for last in (read, meanwhile.id):
        with raises_code("CONFLICT", "Read the conversation again"):
            await chat.reset(said("edited", "ok"), if_last=last)
    gate.opened.set()
    await meanwhile.result()
    outcomes = []

    async def edit(text):
        try:
            outcomes.append(await chat.reset(said(text, "ok"), if_last=meanwhile.id) or text)
        except Exception as error:
            outcomes.append(error.code)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(edit, "mine")
        nursery.start_soon(edit, "theirs")
    outcomes.remove("CONFLICT")
    assert await transcript(chat) == [("done", *outcomes, "ok")]


async def test_a_reset_removes_outcomes_and_keeps_their_keys_taken(s):
    model = ScriptedModel(["paid"])
    s.host("a", lambda id: Agent(model))
    await (chat := s.address("a", "1")).ask("pay", key="k")
    await chat.reset()
    with raises_code("NOT_FOUND", "has been reset"):
        await chat.ask("pay", key="k")
    assert (len(model.requests), await chat.turns()) == (1, [])


async def test_a_rewind_after_a_reset_frees_no_key_from_before_it(s):
    model = ScriptedModel(["paid"])
    s.host("a", lambda id: Agent(model))
    await (chat := s.address("a", "1")).ask("pay", key="k")
    await chat.reset(said(*"abcd"))
    for turn in reversed(await chat.turns()):
        await chat.rewind(turn.id)
        with raises_code("NOT_FOUND", "has been reset"):
            await chat.ask("pay", key="k")


class SlowNews:
    """Holds back the notices of a supervisor's handles, as a slow connection would."""

    def __init__(self, s):
        self.held, self._tracker = [], s._hosting.tracker
        self.deliver, self._tracker.changed = self._tracker.changed, self.held.append

    async def end(self):
        await until(lambda: any(notice.outcome is not None for notice in self.held))
        return self.held[-1]

    def let_through(self):
        self._tracker.changed = self.deliver
        for notice in self.held:
            self.deliver(notice)


@pytest.mark.parametrize("way", ["reset", "rewind", "delete"])
async def test_a_sender_that_has_heard_of_the_end_keeps_its_result(durable, way):
    async with Supervisor(store=durable) as s, Supervisor(store=durable) as client:
        s.host("a", lambda id: counting(gate=gate))
        gate, news = Gate(), SlowNews(client)
        handle = client.address("a", "1").send("hold")
        await gate.reached.wait()
        await until(lambda: news.held)
        gate.opened.set()
        end = await news.end()
        await getattr(s.address("a", "1"), way)(*[handle.id] * (way == "rewind"))
        news.deliver(end)  # It has missed events, so it reads the store.
        assert (await handle.result()).unwrap() == "saw 3"


async def test_late_news_of_a_removed_send_does_not_reach_the_next_with_its_key(durable):
    async with Supervisor(store=durable) as s, Supervisor(store=durable) as client:
        chat, news = client.address("a", "1"), SlowNews(client)
        await (old := chat.send("old", key="k")).accepted()
        await s.address("a", "1").rewind(old.id)
        await news.end()
        await (new := chat.send("new", key="k")).accepted()
        news.let_through()
        s.host("a", counting)
        assert texts((await new.result()).turn.messages) == ["new", "saw 1"]
        await aborted(old)


@pytest.mark.parametrize("way", ["reset", "rewind", "delete"])
async def test_removed_text_leaves_a_sqlite_file(tmp_path, way):
    url = f"sqlite:///{tmp_path}/agents.db"
    async with Supervisor(store=url) as s, Supervisor(store=url) as client:
        s.host("a", counting)
        chat = client.address("a", "1")
        secret = await chat.ask("a secret")
        await chat.ask(LONG + "a secret")
        await getattr(chat, way)(*[secret.turn.id] * (way == "rewind"))
        found = await trio.run_process(["grep", "-rlE", "secret|summary of", tmp_path], check=False)
    assert found.returncode == 1


@pytest.mark.parametrize("seed", range(2))
async def test_random_edits_give_the_history_that_stood_before_each_turn(s, seed):
    """Each conversation is modelled as its turns, each with the history that it left."""
    s.host("a", counting)
    chance, chats = random.Random(seed), {"0": []}
    for step in range(1, 50):
        turns = chats[id := chance.choice(list(chats))]
        chat, cut = s.address("a", id), chance.randrange(len(turns) + 1)
        before = turns[cut][0] if cut < len(turns) else None
        match chance.choice(["ask"] * 6 + ["rewind", "fork"] * 2 + ["reset"]) if turns else "ask":
            case "ask":
                shown = texts(await chat.history())
                result = await chat.ask(text := chance.choice([f"{step}", f"{step}", "fail", LONG]))
                after = texts(await chat.history())
                assert text == LONG or after == shown + texts(result.turn.messages)
                assert not result.ok or text == LONG or result.response == f"saw {len(shown) + 1}"
                turns.append((result.turn.id, texts(result.turn.messages), after))
            case "rewind" if before:
                await chat.rewind(before)
                del turns[cut:]
            case "fork":
                chats[(await chat.fork(f"{step}", before=before)).id] = turns[:cut]
            case "reset":
                await chat.reset(said(*"abcd"), if_last=turns[-1][0])
                one, two = await chat.turns()
                turns[:] = (one.id, [*"ab"], [*"ab"]), (two.id, [*"cd"], [*"abcd"])
    for id, turns in chats.items():
        chat = s.address("a", id)
        assert [(t.id, texts(t.messages)) for t in await chat.turns()] == [t[:2] for t in turns]
        assert texts(await chat.history()) == (turns[-1][2] if turns else [])
    assert {c.id: c.turns async for c in s.conversations()} == {i: len(t) for i, t in chats.items()}


def test_all_of_it_works_through_a_bridge():
    with Bridge() as s:
        s.host("a", counting)
        chat = s.address("a", "1")
        ids = [chat.ask(text).turn.id for text in ("one", "two")]
        copy = chat.fork("2", before=ids[1])
        chat.rewind(ids[0])
        assert (chat.turns(), [turn.id for turn in copy.turns()]) == ([], ids[:1])
        copy.reset(said("a", "b"), if_last=ids[0])
        assert [(each.id, each.turns) for each in s.conversations("a")] == [("2", 1), ("1", 0)]
