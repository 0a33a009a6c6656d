"""Leases, eviction, and what the store does and does not hold."""

import gc
import sqlite3
import time
import weakref
from contextlib import closing

import pytest
import trio

from retinue import (
    Agent,
    Compacted,
    Hooks,
    Limits,
    Message,
    ModelFailure,
    RetinueError,
    Supervisor,
    Text,
    ToolContext,
    ToolFatalError,
    handoff,
)
from retinue.durable import residents
from retinue.models import Anthropic
from retinue.testing import ScriptedModel, call
from tests.agents.kit import guarded, lead_of, results, scripted, texts
from tests.durable.kit import Gate, events_of, parrot, raises_code, until
from tests.durable.resuming.kit import Site, Stall, is_unknown


def sql(site, statement):
    with closing(sqlite3.connect(site.path, timeout=30)) as db, db:
        return db.execute(statement).fetchall()


def dump(site):
    with closing(sqlite3.connect(site.path)) as db:
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return repr([db.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables])


async def test_an_idle_agent_leaves_memory_and_comes_back_as_it_was(durable, monkeypatch):
    monkeypatch.setattr(residents, "IDLE_SECONDS", 0)
    made = []

    def make(id):
        back = Agent(ScriptedModel(lambda r: " ".join(texts(r.messages))), name="back")
        agent = scripted(call("transfer_to_back"), tools=[handoff(back, description="Pass on.")])
        made.append(weakref.ref(agent))
        return agent

    async with Supervisor(store=f"{durable}&lease=3") as s:
        s.host("agent", make)
        assert not made
        await s.address("agent", "1").ask("one")
        await until(lambda: not s.tree().children[0].children)
        await until(lambda: gc.collect() >= 0 and made[0]() is None)
        assert (await s.address("agent", "1").ask("two")).unwrap() == "one two"
    assert len(made) == 2


async def test_an_agent_in_memory_learns_what_other_workers_did(durable):
    """Two workers have room for one turn each, so a held turn sends the next to the other."""
    gates = [Gate(), Gate()]

    def recite(gate):
        def reply(request):
            is_held = request.messages[-1].text == "hold"
            return call("hold") if is_held else " ".join(texts(request.messages))

        return lambda id: Agent(ScriptedModel(reply), tools=[gate.hold])

    async with Supervisor(store=durable) as a, Supervisor(store=durable) as b:
        address = a.address("agent", "1")
        a.host("agent", recite(gates[0]), max_running=1)
        await address.ask("a1")
        a.address("agent", "blocks a").send("hold")
        await gates[0].reached.wait()
        b.host("agent", recite(gates[1]), max_running=1)
        await address.reset([Message("user", (Text("new"),))])
        assert (await address.ask("b1")).unwrap() == "new b1"
        b.address("agent", "blocks b").send("hold")
        await gates[1].reached.wait()
        gates[0].opened.set()
        assert (await address.ask("a2")).unwrap() == "new b1 a2"
        gates[1].opened.set()


async def test_max_running_bounds_turns_but_not_those_that_wait_for_a_person(durable):
    stall = Stall(times=3)
    model = ScriptedModel(lambda request: call(request.messages[0].text))
    options = {"tools": [stall.tool, guarded([])], "hooks": Hooks(approve="defer")}
    async with Supervisor(store=durable, drain_timeout=0) as s:
        s.host("agent", lambda id: Agent(model, **options), max_running=2)
        tools = ["pay", "pay", "stall", "stall", "stall"]
        handles = [s.address("agent", str(n)).send(name) for n, name in enumerate(tools)]
        await stall.reached(times=2)
        await until(lambda: sum(handle.state == "running" for handle in handles) == 4)
        assert (len(await s.approvals()), len(stall.call_ids)) == (2, 2)
        next(handle for handle in handles[2:] if handle.state == "running").cancel()
        await stall.reached(times=3)


async def test_a_worker_that_lost_its_lease_starts_and_stores_nothing_more(crashes):
    gate, paid = Gate(), []
    agent = scripted(call("hold"), call("pay"), tools=[gate.hold, guarded(paid, approval=False)])
    async with crashes.worker(agent) as s:
        s.address("agent", "1").send("go")
        await gate.reached.wait()
        sql(crashes, "UPDATE agents SET token = token + 1, owner = 'another', due = due + 3600")
        before = sql(crashes, "SELECT * FROM journal")
        gate.opened.set()
        await until(lambda: not s.tree().children[0].children)
        assert (paid, sql(crashes, "SELECT * FROM journal")) == ([], before)


async def test_a_long_call_keeps_its_lease(durable):
    async def slow() -> str:
        await trio.sleep(2.6)  # the lease, and the time that it takes others to look
        return "finished"

    site, agent = Site(f"{durable}&lease=2"), scripted(call(slow), "done", tools=[slow])
    async with site.worker(agent) as s, site.worker(agent):
        result = await s.address("agent", "1").ask("go")
    assert results(result.turn.messages)[0].content == "finished"


async def test_a_worker_that_cannot_renew_ends_its_calls_and_resumes_later(crashes):
    gate = Gate()
    async with Site(f"{crashes.url}?lease=1").worker(gate.agent()) as s:
        handle = s.address("agent", "1").send("hold")
        await gate.reached.wait()
        with closing(sqlite3.connect(crashes.path, timeout=30)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            await gate.left.wait()
        assert is_unknown(*results((await handle.result()).turn.messages))


async def test_a_dead_workers_turn_resumes_within_15_seconds_by_default(crashes, monkeypatch):
    stall = Stall()
    agent = scripted(call("stall"), "done", tools=[stall.tool])
    crashes.leases_lapse = False
    handle_id = await crashes.begin(agent, stall.reached)
    [(due,)] = sql(crashes, "SELECT due FROM agents")
    assert due <= time.time() + 14
    async with crashes.worker(agent) as s:
        monkeypatch.setattr(time, "time", lambda: due - 1)
        await s.address("agent", "other").ask("go")  # so it has looked for work
        assert (handle := await s.handle(handle_id)).state == "running"
        monkeypatch.setattr(time, "time", lambda: due)
        assert (await handle.result()).ok


async def test_a_crash_never_escalates_and_the_history_stays(store):
    def reply(request):
        return 1 / 0 if request.messages[-1].text == "crash" else "fine"

    async with Supervisor(store=store) as s:
        bystander, address = s.spawn(parrot()), s.address("agent", "1")
        s.host("agent", lambda id: Agent(ScriptedModel(reply)))
        for handle in [address.send("crash") for _ in range(10)]:
            with raises_code("REMOTE_ERROR"):
                await handle.result()
        assert (await address.ask("hello")).ok and (await bystander.ask("hello")).ok
        assert len(await address.history()) == 12


async def test_a_settled_turn_leaves_only_its_history_result_and_events(crashes):
    stall = Stall()
    agent = lead_of(scripted(["private", call("stall")], "ok", name="child", tools=[stall.tool]))
    await crashes.finish(agent, await crashes.begin(agent, stall.reached))
    assert sql(crashes, "SELECT * FROM items") == sql(crashes, "SELECT * FROM journal") == []
    assert "private" not in repr(sql(crashes, "SELECT * FROM turns, handles"))
    assert "private" in dump(crashes)  # in the events
    sql(crashes, "UPDATE handles SET expires_at = 0")
    assert len(await crashes.history()) == 4
    assert "private" not in dump(crashes)


async def test_what_a_compaction_replaced_is_not_loaded_again_even_after_a_resume(crashes):
    stall = Stall()

    async def forget(messages):
        return [Message("user", (Text("summary"),))]

    model = ScriptedModel([call("stall"), "done"])
    limits = Limits(max_context_tokens=1000)
    agent = Agent(model, tools=[stall.tool], compactor=forget, limits=limits)
    handle_id = await crashes.begin(agent, stall.reached, "ancient " * 1000)
    async with crashes.worker(agent) as s:
        assert Compacted in map(type, await events_of(await s.handle(handle_id)))
    [(context,)] = sql(crashes, "SELECT context FROM turns")
    assert b"summary" in context and b"ancient" not in context
    assert texts(await crashes.history()) == ["summary"]


KEY = "sk-ant-a-key-for-this-test"


@pytest.mark.parametrize("way", ["result", "error", "fatal", "progress", "hook", "model", "abort"])
async def test_keys_deps_and_system_prompts_stay_out_of_the_store(crashes, way):
    keeper = Anthropic("claude", api_key=KEY, base_url="http://127.0.0.1:1")  # never asked
    leak = f"said {KEY}"

    async def careless(ctx: ToolContext) -> dict:
        if way in ("error", "fatal"):
            cause = ValueError(leak)
            raise (
                ToolFatalError(leak, details={KEY: leak}, cause=cause) if way == "fatal" else cause
            )
        if way == "progress":
            ctx.emit({"text": leak})
        if way == "abort":
            handle.cancel(leak)
            await trio.sleep_forever()
        return {"text": leak if way == "result" else ""}

    def check(ctx, response):
        if way == "hook":
            raise ValueError(leak)

    last = ModelFailure(leak, raw=ValueError(leak)) if way == "model" else "done"
    options = {"deps": "hidden deps", "system": "hidden system", "hooks": Hooks(check_output=check)}
    agent = scripted(call(careless), last, tools=[careless], **options)
    async with crashes.worker(agent) as s:
        s.spawn(Agent(keeper))
        await events_of(handle := s.address("agent", "1").send("go"))
    assert "said [redacted]" in dump(crashes)
    assert KEY not in dump(crashes) and "hidden" not in dump(crashes)


async def test_a_worker_leaves_a_newer_format_untouched(crashes):
    gate = Gate()
    with pytest.raises(RetinueError, match="Upgrade Retinue") as caught:
        async with Site(crashes.url).worker(gate.agent()) as s:
            s.address("agent", "1").send("hold")
            await gate.reached.wait()
            sql(crashes, "PRAGMA user_version = 3")
            before = dump(crashes)
            gate.opened.set()
            await trio.sleep_forever()
    assert (caught.value.code, dump(crashes)) == ("STORE_FORMAT", before)
