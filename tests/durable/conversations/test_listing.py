"""`s.conversations()` and `forget_after`."""

import asyncio

import pytest
import trio

from retinue import ApprovalRequested, Hooks, Supervisor
from retinue.bridge import Bridge
from retinue.testing import call
from tests.agents.kit import guarded, scripted
from tests.durable.conversations.kit import counting, listed
from tests.durable.kit import Gate, first, raises_code


async def test_each_state_is_listed_with_the_latest_change_first(s, client):
    gate = Gate()
    s.host("a", lambda id: counting(gate=gate), max_running=1)
    s.host("b", lambda id: scripted(call("pay"), tools=[guarded([])], hooks=Hooks(approve="defer")))
    result = await client.address("a", "idle").ask("one")
    await client.address("a", "failed").ask("fail")
    await first(ApprovalRequested, client.address("b", "waiting").send("go"))
    client.address("a", "running").send("hold")
    await gate.reached.wait()
    await client.address("a", "queued").send("one").accepted()
    found = [each async for each in client.conversations()]
    states = ["queued", "running", "waiting", "failed", "idle"]
    assert [(each.id, each.state, each.turns) for each in found] == [(x, x, 1) for x in states]
    assert [each.since for each in found] == sorted({each.since for each in found}, reverse=True)
    assert (found[-1].kind, found[-1].usage) == ("a", result.usage)
    for state in states:
        assert await listed(client, state=state) == [state]
    assert await listed(client, "b") == ["waiting"]
    assert await listed(client, "b", state="idle") == await listed(client, "c") == []
    gate.opened.set()


async def test_a_prefix_is_matched_letter_for_letter(s):
    long = "é" * 300
    ids = ["ana/1", "ana/2", "Ana/3", "anabel/1", "an%", "an_", "x/ana/", f"{long}1", f"{long}2"]
    s.host("a", counting)
    for id in ids:
        await s.address("a", id).ask("one")
    for prefix in ["", "ana", "ana/", "A", "an%", "an_", "é", long, f"{long}2", "none"]:
        expected = [id for id in reversed(ids) if id.startswith(prefix)]
        assert await listed(s, prefix=prefix) == await listed(s, "a", prefix=prefix) == expected


async def test_one_that_changes_while_the_pages_are_read_comes_once(s):
    s.host("a", counting)
    await (original := s.address("a", "0")).ask("one")
    async with trio.open_nursery() as nursery:
        for id in range(1, 450):
            nursery.start_soon(original.fork, f"{id}")
    seen = []
    async for each in s.conversations():
        seen.append(each.id)
        if len(seen) == 1:
            await original.ask("it has yet to be listed")
            await s.address("a", each.id).ask("it has been listed")
    assert sorted(map(int, seen)) == list(range(450))


async def test_bad_filters_are_refused_at_once():
    async with Supervisor() as s:
        with raises_code("INVALID_OPTIONS", "state must be one of idle, queued"):
            s.conversations(state="done")
        with raises_code("INVALID_OPTIONS", "prefix"):
            s.conversations(prefix=7)
    with raises_code("INVALID_OPTIONS", "forget_after"):
        Supervisor(forget_after=0)


@pytest.mark.parametrize("opener", [Supervisor, Bridge])
def test_the_list_is_read_from_asyncio(opener):
    async def main():
        async with opener() as s:
            s.host("a", counting)
            await s.address("a", "1").ask("one")
            await (await s.address("a", "1").fork("2")).ask("two")
            return [(each.id, each.turns) async for each in s.conversations()]

    assert asyncio.run(main()) == [("2", 2), ("1", 1)]


async def test_a_conversation_is_forgotten_after_so_long_without_work(autojump_clock):
    gate, day = Gate(), 86400
    async with Supervisor(forget_after=day, drain_timeout=0) as s:
        s.host("a", lambda id: counting(gate=gate))
        s.address("a", "busy").send("hold")
        for id in ("idle", "fail", "used"):
            await s.address("a", id).ask(id)
        await trio.sleep(day - 100)
        assert len(await listed(s)) == 4
        await s.address("a", "used").ask("again")
        await trio.sleep(200)
        assert await listed(s) == ["used", "busy"]
        assert (await s.address("a", "idle").ask("anew")).unwrap() == "saw 1"


async def test_any_process_may_do_the_forgetting(durable):
    async with Supervisor(store=durable) as s, Supervisor(store=durable, forget_after=0.2):
        s.host("a", counting)
        await s.address("b", "queued").send("one").accepted()
        result = await s.address("a", "1").ask("one")
        with trio.fail_after(20):
            while await listed(s) != ["queued"]:
                await trio.sleep(0.02)
        with raises_code("NOT_FOUND"):
            await s.handle(result.turn.id)
