"""A store that fails, as its users see it."""

import sqlite3
from contextlib import closing

import pytest
import trio

from retinue import MailboxFullError, Supervisor
from retinue.stores import ops
from tests.agents.kit import aborted, texts
from tests.hosted.kit import parrot, raises_code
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
    ["agents.db", "sqlite://", "postgres://u:hunter2@db/x", "redis://:hunter2@127.0.0.1:port", 7],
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
    async def fails(call, *arguments):
        with raises_code("STORE_UNAVAILABLE"):
            await call(*arguments)

    with Valkey(tmp_path) as server:
        async with Supervisor(store=f"{server.url}?patience=0.3") as s:
            a = s.address("parrot", "1")
            server.kill()
            async with trio.open_nursery() as nursery:
                for call in (a.stop, a.clear, a.history, a.reset, a.delete, s.approvals):
                    nursery.start_soon(fails, call)
                for call in (a.ask, a.steer, s.handle):
                    nursery.start_soon(fails, call, "hi")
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
