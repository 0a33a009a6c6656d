"""Code that blocks the loop's thread for longer than a lease. These pauses are real."""

import sqlite3
import threading
import time
from contextlib import asynccontextmanager, closing, contextmanager

import trio

from retinue import Agent, Hooks, Supervisor, tool
from retinue.durable import runner, worker
from retinue.stores import ops
from retinue.stores.store import Link
from retinue.testing import ScriptedModel, call
from tests.agents.kit import outcomes, results, scripted
from tests.durable.kit import Gate, parrot, raises_code, until
from tests.durable.resuming.kit import is_unknown
from tests.support.valkey import Valkey

LEASE = 0.6
PAUSE = 0.7


@contextmanager
def rival(url, factory, done):
    """A worker with a thread of its own, which runs until `done` is set. This blocks meanwhile."""

    async def work():
        async with Supervisor(store=url, drain_timeout=0) as s:
            s.host("a", factory)
            await until(done.is_set)

    thread = threading.Thread(target=trio.run, args=[work])
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@asynccontextmanager
async def holding(url):
    async with Supervisor(store=url, drain_timeout=0) as s:
        s.host("a", (gate := Gate()).agent)
        handle = s.address("a", "1").send("hold")
        await gate.reached.wait()
        yield s, gate, handle


async def test_a_call_outlasts_a_pause_in_which_nobody_took_its_turn(store, caplog):
    async with holding(store and f"{store}&lease={LEASE}") as (s, gate, handle):
        time.sleep(PAUSE)
        assert (await s.address("a", "2").ask("hi")).ok  # so it has looked for work
        await trio.sleep(LEASE / 4)
        gate.opened.set()
        assert outcomes((await handle.result()).turn.messages) == [("held", False)]
    assert not caplog.records


async def test_a_worker_does_not_take_its_turn_from_itself_after_a_sleep_that_it_missed(
    durable, monkeypatch
):
    """While a laptop sleeps, the store's clock runs and the loop's does not."""
    monkeypatch.setattr(runner.Renewer, "renew_if_due", lambda self: None)
    async with holding(f"{durable}&lease=0.2") as (s, gate, handle):
        await trio.sleep(0.25)
        assert (await s.address("a", "2").ask("hi")).ok
        gate.opened.set()
        assert outcomes((await handle.result()).turn.messages) == [("held", False)]


async def test_a_turn_whose_claim_was_never_answered_is_claimed_again(durable):
    async with Supervisor(store=f"{durable}&lease=0.3") as s:
        handle = s.address("a", "1").send("hi")
        await s._hosting.link.do(ops.Claim("a", 1))
        s.host("a", parrot)
        assert (await handle.result()).unwrap() == "hi"


async def test_a_worker_whose_turn_was_taken_stops_its_call_and_starts_no_other(durable):
    """Both calls are on record as started before the pause, but only one has been entered."""
    url, taken, entered, cancelled = f"{durable}&lease={LEASE}", threading.Event(), [], []

    def answer(request):
        taken.set()
        return "done"

    async def pay(last: bool) -> str:
        entered.append("pay")
        if len(entered) == 1:
            with rival(url, lambda id: Agent(ScriptedModel(answer), tools=[pay]), taken):
                assert taken.wait(30)
        try:
            await trio.sleep_forever()
        finally:
            cancelled.append("pay")

    async def together(ctx, call):
        if call.arguments["last"]:
            await trio.sleep(0.1)  # The step is stored by then, so both starts share a write.
            trio.lowlevel.current_trio_token().run_sync_soon(both.set)
        await both.wait()

    both, calls = trio.Event(), [call(pay, last=False), call(pay, last=True)]
    async with Supervisor(store=url, drain_timeout=0) as s:
        s.host("a", lambda id: scripted(calls, tools=[pay], hooks=Hooks(before_tool=together)))
        result = await s.address("a", "1").ask("go")
        await until(lambda: cancelled)
    assert [is_unknown(each) for each in results(result.turn.messages)] == [True, True]
    assert entered == cancelled == ["pay"]


async def paused_so_often(url, times, monkeypatch):
    """The result of a turn that is taken in a pause so many times, and makes no progress."""
    runs = []

    @tool(idempotent=True)
    async def work() -> str:
        runs.append(None)
        if len(runs) > times:
            return "worked"
        time.sleep(0.25)
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as db, db:
            db.execute("UPDATE agents SET token = -token, owner = 'another', due = due + 0.1")
        return await trio.sleep_forever()

    monkeypatch.setattr(worker, "_POLL_SECONDS", 0.02)
    async with Supervisor(store=f"{url}?lease=0.4") as s:
        s.host("a", lambda id: scripted(call(work), "done", tools=[work]))
        return await s.address("a", "1").ask("go")


async def test_pauses_are_no_crashes_of_a_turn(tmp_path, monkeypatch):
    assert (await paused_so_often(f"sqlite:///{tmp_path}/a.db", 4, monkeypatch)).ok


async def test_a_turn_that_stalls_every_worker_fails_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_EXCUSED_PAUSES", 1)
    with raises_code("RESUME_LIMIT"):
        await paused_so_often(f"sqlite:///{tmp_path}/a.db", 99, monkeypatch)


async def test_a_pause_at_any_step_of_a_call_to_valkey_is_no_outage(valkey, mock_clock, caplog):
    """To a reply that has arrived, a jump of the clock is the same as a pause."""

    async def pause_after(steps):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        mock_clock.jump(100)

    mock_clock.rate = 1
    for steps in range(0, 90, 3):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pause_after, steps)
            async with Supervisor(store=f"{valkey.url}?prefix=paused") as s:
                nursery.start_soon(pause_after, steps // 3)
                await s.address("a", "1").send("hi").accepted()
    assert not caplog.records


async def test_a_pause_does_not_use_up_the_patience_of_a_send(tmp_path):
    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?patience=0.5") as s:
            server.kill()
            handle = s.address("a", "1").send("hi")
            time.sleep(0.6)
            await trio.sleep(0.05)  # so that a try fails
            server.start()
            await handle.accepted()


async def test_no_try_follows_a_pause_in_which_valkey_may_have_forgotten_the_last(
    tmp_path, mock_clock, caplog
):
    mock_clock.rate = 1
    with Valkey(tmp_path) as server:
        async with Supervisor(store=server.url) as s:
            server.kill()
            handle = s.address("a", "1").send("hi")
            await until(lambda: "unavailable" in caplog.text)
            server.start()
            mock_clock.jump(2 * 3600)
            with raises_code("STORE_UNAVAILABLE"):
                await handle.accepted()


async def test_a_pause_in_a_shutdown_does_not_keep_the_turn_from_the_next_worker(
    durable, monkeypatch
):
    monkeypatch.setattr("retinue.stores.store._LAST_SECONDS", 0.4)
    execute = Link._execute

    async def paused(link, number, batch):
        if any(getattr(each.op, "release", False) for each in batch):
            time.sleep(0.5)
        return await execute(link, number, batch)

    async with holding(f"{durable}&lease=3600"):
        monkeypatch.setattr(Link, "_execute", paused)
    async with Supervisor(store=durable) as s:
        assert len(await s._hosting.link.do(ops.Claim("a", 1))) == 1
