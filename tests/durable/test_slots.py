"""`max_running` for turns that come back from a wait, and one agent for each conversation."""

import functools
import sqlite3
from contextlib import closing

import pytest
import trio

from retinue import Agent, ApprovalRequested, Hooks, Supervisor, peer, subagent, tool
from retinue.testing import ScriptedModel, call
from tests.agents.kit import aborted, lead_of, outcomes, scripted
from tests.durable.kit import Gate, first, parrot, raises_code, until

DEFER = Hooks(approve="defer")


class Load:
    """A tool, `export`, that knows how many of its calls ran at once."""

    def __init__(self, approval=True):
        self.now = self.most = self.done = 0

        @tool(approval=approval)
        async def export() -> str:
            self.now += 1
            self.most = max(self.most, self.now)
            await trio.sleep(1)
            self.now, self.done = self.now - 1, self.done + 1
            return "exported"

        self.tool = export


@pytest.mark.parametrize("depth", [0, 1])
async def test_turns_that_are_approved_together_wait_for_room(autojump_clock, depth):
    load = Load()

    def make(id):
        agent = scripted(call("export"), "done", name="child", tools=[load.tool], hooks=DEFER)
        return lead_of(agent) if depth else agent

    async with Supervisor() as s:
        s.host("a", make, max_running=3)
        handles = [s.address("a", str(n)).send("go") for n in range(40)]
        await trio.sleep(1)
        for request in await s.approvals():
            await s.decide(request.id, True)
        await trio.sleep(0.5)
        handles[-1].cancel()  # while it stands in line
        await aborted(handles.pop())
        assert all([(await handle.result()).ok for handle in handles])
    assert (load.most, load.done) == (3, 39)


async def test_a_turn_that_waits_for_one_approval_counts_while_another_call_runs(autojump_clock):
    load = Load()
    steps = [call("export"), call("export")], "done"
    async with Supervisor(drain_timeout=0) as s:
        s.host("a", lambda id: scripted(*steps, tools=[load.tool], hooks=DEFER), max_running=3)
        for n in range(12):
            s.address("a", str(n)).send("go")
        await trio.sleep(1)
        for request in await s.approvals():
            if request.id.endswith(".1-approval"):
                await s.decide(request.id, True)
        await trio.sleep(5)
        assert (load.most, load.done, len(await s.approvals())) == (3, 12, 12)


async def test_turns_that_an_address_answers_together_wait_for_room(autojump_clock):
    load = Load(approval=False)

    async def slowly(request):
        await trio.sleep(5)
        return "ready"

    def make(id):
        tools = [peer(s.address("b", id), description="Ask."), load.tool]
        return scripted(call("b", task="go"), call("export"), "done", tools=tools)

    async with Supervisor() as s:
        s.host("a", make, max_running=2)
        s.host("b", lambda id: Agent(ScriptedModel(slowly)))
        for n in range(20):
            s.address("a", str(n)).send("go")
    assert (load.most, load.done) == (2, 20)


async def test_a_waiting_turn_that_is_claimed_as_the_room_fills_takes_none_of_it(tmp_path):
    """The locked file holds up its claim, and meanwhile a busy turn takes its slot back."""
    path, gate, events = tmp_path / "agents.db", Gate(), []
    has_glanced = trio.Event()

    async def glance() -> str:
        await (unanswered := s.address("nobody", "1").send("go")).accepted()
        with closing(sqlite3.connect(path)) as db:
            db.execute("BEGIN IMMEDIATE")
            with trio.move_on_after(0.1):
                await unanswered.result()
            has_glanced.set()
            await trio.sleep(0.1)
        return "nothing yet"

    async def after_the_glance(ctx, asked):
        if asked.name == "hold":
            await has_glanced.wait()

    def make(id):
        if id != "busy":
            return scripted(call("export"), "done", tools=[Load().tool], hooks=DEFER)
        calls, hooks = [call("glance"), call("hold")], Hooks(before_tool=after_the_glance)
        return scripted(calls, "done", tools=[glance, gate.hold], hooks=hooks)

    async with Supervisor(store=f"sqlite:///{path}") as old:
        old.host("a", make)
        await first(ApprovalRequested, old.address("a", "waits").send("go"))
    async with Supervisor(store=f"sqlite:///{path}", on_event=events.append) as s:
        await (busy := s.address("a", "busy").send("go")).accepted()
        with closing(sqlite3.connect(path)) as db, db:  # It goes to the front of the queue.
            db.execute("UPDATE agents SET due = 0 WHERE agent = 'a/busy'")
            db.execute("UPDATE agents SET due = 1 WHERE agent = 'a/waits'")  # It is woken.
        s.host("a", make, max_running=1)
        await until(lambda: any(each.path == ("a/waits",) for each in events))
        await trio.sleep(0.1)
        gate.opened.set()
        assert (await busy.result()).ok
        with trio.fail_after(60):
            await first(ApprovalRequested, s.address("a", "new").send("go"))
        assert len(await s.approvals()) == 2


async def test_a_factory_that_gives_every_id_one_agent_is_refused(s):
    shared = parrot()
    s.host("a", lambda id: shared)
    assert (await s.address("a", "1").ask("private")).ok
    with raises_code("INVALID_OPTIONS", "Make a new one in each call"):
        await s.address("a", "2").ask("hello")
    assert await s.address("a", "2").history() == ()
    assert (await s.address("a", "1").ask("again")).ok


async def test_so_is_one_that_gives_a_spawned_agent(s):
    spawned = s.spawn(parrot())
    s.host("a", lambda id: spawned)
    with raises_code("INVALID_OPTIONS", "another conversation"):
        await s.address("a", "1").ask("hello")


async def test_a_factory_may_keep_an_agent_for_each_id(durable):
    factory = functools.cache(parrot)
    for text in ("one", "two"):
        async with Supervisor(store=durable) as s:
            s.host("a", factory)
            assert [(await s.address("a", id).ask(text)).unwrap() for id in "12"] == [text] * 2


async def test_a_subagents_factory_must_make_a_new_agent_too(s):
    shared = scripted("ok", name="child")
    tools = [subagent(lambda: shared, description="Ask.")]
    s.host("a", lambda id: scripted(call("child", task="go"), "done", tools=tools))
    told = [outcomes((await s.address("a", id).ask("go")).turn.messages)[0] for id in "12"]
    assert told[0] == ("ok", False) and "Make a new one in each call" in told[1][0]
