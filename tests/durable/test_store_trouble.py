"""A store that fails, as its users see it."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest
import trio

from retinue import Agent, MailboxFullError, Supervisor, ToolStarted
from retinue.stores import ops
from retinue.stores.sql.batch import _OPERATIONS
from retinue.stores.store import MAX_BATCH, Link
from retinue.testing import ScriptedModel, call
from tests.agents.kit import aborted, assert_sound, echo, guarded, lead_of, outcomes, texts
from tests.durable.kit import Gate, events_of, parrot, raises_code, until
from tests.support.needs import posix_only
from tests.support.valkey import Valkey


async def refusal(url, code, match):
    with raises_code(code, match) as caught:
        async with Supervisor(store=url):
            pytest.fail("It opened.")
    assert "hunter2" not in repr(caught.value.to_dict())


@pytest.fixture
async def file(tmp_path):
    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db"):
        pass
    return tmp_path / "agents.db"


@pytest.mark.parametrize(
    "url",
    ["agents.db", "sqlite://", "mysql://u:hunter2@db/x", "redis://:hunter2@127.0.0.1:port", 7],
)
async def test_a_bad_url_is_refused(url):
    await refusal(url, "INVALID_OPTIONS", "store")


async def test_a_file_that_cannot_be_used_is_refused_and_left_alone(file, tmp_path):
    await refusal(f"sqlite:///{tmp_path}/absent/a.db", "STORE_UNAVAILABLE", "No such file")
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 99")
    newer = file.read_bytes()
    await refusal(f"sqlite:///{file}", "STORE_FORMAT", "format 99")
    assert file.read_bytes() == newer
    file.write_bytes(b"not a database" * 100)
    await refusal(f"sqlite:///{file}", "STORE_CORRUPT", "corrupt")


async def test_a_locked_file_accepts_nothing_until_it_is_free(file):
    async with Supervisor(store=f"sqlite:///{file}?patience=0.1") as s:
        address = s.address("parrot", "1")
        with closing(sqlite3.connect(file, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            with raises_code("STORE_UNAVAILABLE", "locked"):
                await address.send("pay", key="k").accepted()
        s.host("parrot", parrot)
        await address.ask("pay", key="k")
        assert texts(await address.history()) == ["pay"]


async def test_a_read_only_file_accepts_nothing(file):
    with file.open("r+b") as opened:
        opened.seek(18)
        opened.write(b"\x03")  # the header's way to say so, which binds root too
    async with Supervisor(store=f"sqlite:///{file}?patience=0.1") as s:
        with raises_code("STORE_UNAVAILABLE", "readonly"):
            await s.address("parrot", "1").send("pay").accepted()


async def test_a_full_disk_accepts_nothing_that_does_not_fit(file):
    async with Supervisor(store=f"sqlite:///{file}?patience=0.1") as s:
        address = s.address("parrot", "1")
        s._hosting.link.store._db.execute("PRAGMA max_page_count = 1")
        with raises_code("STORE_UNAVAILABLE", "full"):
            await address.send("x" * 100_000).accepted()
        assert await address.clear() == 0


async def test_a_corrupt_record_fails_only_its_own_handle(file):
    async with Supervisor(store=f"sqlite:///{file}") as s:
        s.host("parrot", parrot)
        id = (await s.address("parrot", "1").ask("hi")).turn.id
        with closing(sqlite3.connect(file, timeout=60)) as db, db:
            db.execute("UPDATE handles SET outcome = x'7b'")
        with raises_code("STORE_CORRUPT"):
            await (await s.handle(id)).result()
        assert (await s.address("parrot", "1").ask("hi")).ok


async def test_a_server_that_refuses_or_is_gone_is_named_without_its_password(tmp_path):
    with Valkey(tmp_path, "--requirepass", "other") as server:
        url = server.url.replace("//", "//:hunter2@")
        await refusal(url, "STORE_DENIED", "password")
    await refusal(url, "STORE_UNAVAILABLE", f"127.0.0.1:{server.port}")


async def test_sends_are_buffered_in_order_up_to_capacity_in_an_outage(tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "INBOX_CAPACITY", 3)
    with Valkey(tmp_path) as server:
        async with Supervisor(store=server.url) as s, Supervisor(store=server.url) as worker:
            worker.host("parrot", parrot)
            address = s.address("parrot", "1")
            await address.ask("before")
            server.kill()
            handles = [address.send(text) for text in "abc"]
            with pytest.raises(MailboxFullError):
                address.send("d")
            with trio.move_on_after(0.2):
                await handles[0].accepted()
                pytest.fail("It was accepted.")
            await trio.to_thread.run_sync(server.start)
            assert [(await handle.result()).response for handle in handles] == list("abc")
            assert texts(await address.history()) == ["before", *"abc"]


async def test_a_long_outage_fails_a_send_but_not_a_cancel_or_a_wait(tmp_path):
    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?patience=1") as s:
            address = s.address("parrot", "1")
            kept, cancelled = address.send("kept"), address.send("cancelled")
            await cancelled.accepted()
            server.kill()
            cancelled.cancel()
            with raises_code("STORE_UNAVAILABLE"):
                await address.send("pay", key="k").accepted()
            await trio.to_thread.run_sync(server.start)
            await aborted(cancelled)
            s.host("parrot", parrot)
            await address.ask("pay", key="k")
            assert (await kept.result()).ok
            assert texts(await address.history()) == ["kept", "pay"]


async def test_a_server_with_a_newer_format_is_refused(tmp_path):
    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?prefix=p") as s:
            server.command("HSET", "p:meta", "format", 99)
            with raises_code("STORE_FORMAT", "format 99"):
                await s.address("parrot", "1").send("pay").accepted()
        await refusal(f"{server.url}?prefix=p", "STORE_FORMAT", "format 99")


async def test_a_read_only_server_accepts_nothing(tmp_path):
    with Valkey(tmp_path / "primary") as primary, Valkey(tmp_path / "replica") as server:
        async with Supervisor(store=f"{server.url}?patience=1") as s:
            server.command("REPLICAOF", "127.0.0.1", primary.port)
            with raises_code("STORE_UNAVAILABLE", "(?i)read.?only"):
                await s.address("parrot", "1").send("pay").accepted()


async def test_a_full_server_accepts_nothing_until_it_has_room(tmp_path):
    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?patience=0.5") as s:
            address = s.address("parrot", "1")
            server.command("CONFIG", "SET", "maxmemory", 1)
            with raises_code("STORE_UNAVAILABLE", "(?i)memory|full"):
                await address.send("lost").accepted()
            server.command("CONFIG", "SET", "maxmemory", 0)
        async with Supervisor(store=server.url) as s:
            s.host("parrot", parrot)
            assert texts((await s.address("parrot", "1").ask("kept")).turn.messages) == ["kept"]
            assert texts(await s.address("parrot", "1").history()) == ["kept"]


async def test_no_call_reports_success_while_the_store_is_down(tmp_path):
    async def fails(act, *arguments):
        with raises_code("STORE_UNAVAILABLE"):
            await act(*arguments)

    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?patience=0.3") as s:
            a = s.address("parrot", "1")
            server.kill()
            async with trio.open_nursery() as nursery:
                for act in (a.stop, a.clear, a.history, a.reset, a.delete, s.approvals):
                    nursery.start_soon(fails, act)
                for act in (a.ask, a.steer, s.handle):
                    nursery.start_soon(fails, act, "hi")
                nursery.start_soon(fails, s.decide, "id", True)


async def test_a_sender_that_leaves_during_an_outage_claims_nothing(tmp_path):
    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?patience=0.3") as s:
            server.kill()
            handle = s.address("parrot", "1").send("hi")
    with raises_code("STORE_UNAVAILABLE"):
        await handle.accepted()


async def test_a_send_that_would_stall_valkey_is_refused(valkey):
    async with Supervisor(store=f"{valkey.url}?prefix=large") as s:
        with raises_code("INVALID_OPTIONS", "32 MiB"):
            s.address("parrot", "1").send("x" * 32 * 2**20)


def forget_since(server, folder, size):
    """Restart the server without the writes since its log had this size."""
    server.kill()
    os.truncate(aof_of(folder), size)
    server.start()


def aof_of(folder):
    return max(folder.glob("appendonlydir/*.incr.aof"))


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_live_worker_leaves_no_gap_when_the_server_loses_its_last_writes(tmp_path, depth):
    marks, lost = [], []

    def reply(request):
        done = len(outcomes(request.messages))
        if done == 0 and not marks:
            marks.append(aof_of(tmp_path).stat().st_size)
        if done == 2 and not lost:
            lost.append(forget_since(server, tmp_path, marks[0]))
        return call(echo, text=str(done)) if done < 3 else "done"

    def make(id):
        agent = Agent(ScriptedModel(reply), name="child", tools=[echo])
        return lead_of(agent) if depth else agent

    with Valkey(tmp_path) as server:
        async with Supervisor(store=server.url) as s:
            s.host("a", make)
            result = await s.address("a", "1").ask("go")
        async with Supervisor(store=server.url) as s:
            assert await s.address("a", "1").history() == result.turn.messages
            events = await events_of(await s.handle(result.turn.id))
    started = [event.call.arguments.get("text") for event in events if type(event) is ToolStarted]
    assert started == [None] * depth + ["0", "1", "2"]


async def test_an_agent_in_memory_forgets_the_turns_that_the_server_has_lost(tmp_path):
    with Valkey(tmp_path) as server:
        async with Supervisor(store=server.url) as s:
            s.host("a", lambda id: Agent(ScriptedModel(lambda r: " ".join(texts(r.messages)))))
            address = s.address("a", "1")
            await address.ask("kept")
            size = aof_of(tmp_path).stat().st_size
            await address.ask("lost")
            forget_since(server, tmp_path, size)
            assert (await address.ask("next")).unwrap() == "kept next"
            assert_sound(await address.history())


@pytest.mark.parametrize("patience", [30, 0.3])
async def test_a_call_that_an_outage_kept_from_starting_runs_afterwards(tmp_path, patience):
    paid, killed = [], []

    def reply(request):
        if request.messages[-1].results:
            return "done"
        if not killed:
            killed.append(server.kill())
        return call("pay")

    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?lease=1&patience={patience}") as s:
            s.host("a", lambda id: Agent(ScriptedModel(reply), tools=[guarded(paid, False)]))
            handle = s.address("a", "1").send("go")
            await until(lambda: killed)
            await trio.sleep(1.5)
            await trio.to_thread.run_sync(server.start)
            result = await handle.result()
            assert sum(type(event) is ToolStarted for event in await events_of(handle)) == 1
    assert (outcomes(result.turn.messages), paid) == ([("paid 1", False)], [1])


@posix_only("SIGSTOP")
@pytest.mark.parametrize("workers", [1, 2])
async def test_stalls_of_the_store_are_no_crashes_of_a_turn(tmp_path, workers):
    asked, may_answer = [], trio.Event()

    async def slowly(request):
        asked.append(request)
        await may_answer.wait()
        return "done"

    with Valkey(tmp_path) as server:
        url = f"{server.url}?lease=0.5"
        async with Supervisor(store=url) as one, Supervisor(store=url) as two:
            for s in (one, two)[:workers]:
                s.host("a", lambda id: Agent(ScriptedModel(slowly)))
            handle = one.address("a", "1").send("go")
            for stall in range(8):
                await until(lambda: len(asked) > stall or handle.state == "failed")  # noqa: B023
                server.process.send_signal(signal.SIGSTOP)
                for s in (one, two):  # A look for work is then what the stall catches.
                    s.host(f"other-{stall}", parrot)
                await trio.sleep(0.7)
                server.process.send_signal(signal.SIGCONT)
            may_answer.set()
            assert (await handle.result()).unwrap() == "done"


async def test_a_renewal_passes_a_burst_of_sends(file, monkeypatch):
    batches, execute = [], Link._execute

    async def watched(link, number, calls):
        batches.append([type(each.op) for each in calls])
        return await execute(link, number, calls)

    async with Supervisor(store=f"sqlite:///{file}?lease=3600", drain_timeout=0) as s:
        s.host("gate", (gate := Gate()).agent)
        s.address("gate", "1").send("hold")
        await gate.reached.wait()
        monkeypatch.setattr(Link, "_execute", watched)
        last = [s.address("mail", str(n)).send("hi") for n in range(5 * MAX_BATCH)][-1]
        s._hosting.worker.read_controls(None)
        await last.accepted()
    assert ops.Renew in batches[0] + batches[1]


async def test_a_slow_batch_is_cut_short_for_renewals_and_keeps_its_order(file, monkeypatch):
    posted, post = [], _OPERATIONS[ops.Post]

    def slowly(tables, op):
        time.sleep(0.008)  # as when the store's thread waits for the GIL
        posted.append(op.handle)
        return post(tables, op)

    async with Supervisor(store=f"sqlite:///{file}?lease=4") as s:
        s.host("gate", (gate := Gate()).agent)
        handle = s.address("gate", "1").send("hold")
        await gate.reached.wait()
        monkeypatch.setitem(_OPERATIONS, ops.Post, slowly)
        sends = [s.address("mail", "1").send("hi") for _ in range(MAX_BATCH + 9)]
        await sends[-1].accepted()
        gate.opened.set()
        assert outcomes((await handle.result()).turn.messages) == [("held", False)]
    assert posted == [each.id for each in sends]


@pytest.mark.parametrize("step", [-3600, 3600])
async def test_a_step_of_the_clock_takes_no_turn_from_a_live_worker(file, monkeypatch, step):
    real, gate = time.time, Gate()
    async with Supervisor(store=f"sqlite:///{file}?lease=4") as s:
        s.host("gate", gate.agent)
        handle = s.address("gate", "1").send("hold")
        await gate.reached.wait()
        monkeypatch.setattr(time, "time", lambda: real() + step)
        assert (await s.address("gate", "2").ask("hi")).ok
        gate.opened.set()
        assert outcomes((await handle.result()).turn.messages) == [("held", False)]


async def test_a_dead_workers_turn_does_not_wait_for_a_clock_that_has_stepped_back(file):
    async with Supervisor(store=f"sqlite:///{file}?lease=0.2") as dead:
        handle = dead.address("parrot", "1").send("hi")
        await dead._hosting.link.do(ops.Claim("parrot", 1))
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("UPDATE agents SET due = due + 3600")
    with trio.fail_after(60):
        async with Supervisor(store=f"sqlite:///{file}") as s:
            s.host("parrot", parrot)
            assert (await (await s.handle(handle.id)).result()).ok


@posix_only("SIGSTOP")
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
async def test_drain_timeout_bounds_a_shutdown_whatever_the_stores_patience(tmp_path, fault):
    with Valkey(tmp_path) as server, trio.fail_after(60):
        async with Supervisor(store=f"{server.url}?patience=3600", drain_timeout=0.2) as s:
            s.host("gate", (gate := Gate()).agent)
            s.address("gate", "1").send("hold")
            await gate.reached.wait()
            server.process.send_signal(getattr(signal, fault))
            unsent = s.address("gate", "2").send("hi")
    assert gate.left.is_set()
    with raises_code("STORE_UNAVAILABLE"):
        await unsent.accepted()


async def test_a_worker_outlasts_a_password_that_is_refused_for_a_while(tmp_path, caplog):
    with Valkey(tmp_path, "--user", "shop", "on", ">hunter2", "~*", "&*", "+@all") as server:
        async with Supervisor(store=server.url.replace("//", "//shop:hunter2@")) as s:
            s.host("parrot", parrot)
            server.command("ACL", "SETUSER", "shop", "resetpass", ">other")
            server.command("CLIENT", "KILL", "USER", "shop")
            handle = s.address("parrot", "1").send("hi")
            await until(lambda: "denied access" in caplog.text)
            server.command("ACL", "SETUSER", "shop", ">hunter2")
            assert (await handle.result()).unwrap() == "hi"
    assert "hunter2" not in caplog.text
