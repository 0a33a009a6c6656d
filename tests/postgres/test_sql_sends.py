"""The function `send`, in the transactions of applications."""

import asyncio

import asyncpg
import pytest
import trio
from psycopg import errors
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import create_async_engine

from retinue import Supervisor
from retinue.stores.ops import INBOX_CAPACITY, Ready
from tests.durable.kit import parrot, raises_code
from tests.postgres.kit import as_role, connected, eventually, plain, said, schema_of, send, value
from tests.stores.processes import running


async def answer(s, id):
    return (await (await s.handle(id)).result()).unwrap()


async def test_only_a_commit_sends_and_a_worker_wakes_by_itself(s, db):
    s.host("a", parrot)
    with db.transaction(force_rollback=True):
        lost = send(db, "never")
    with db.transaction():
        ids = [send(db, text) for text in ("one", "two", "two")]
    await eventually(lambda: value(db, "SELECT count(*) FROM turns") == 3)
    assert (
        [await answer(s, id) for id in ids]
        == await said(s.address("a", "1"))
        == ["one", "two", "two"]
    )
    with raises_code("NOT_FOUND"):
        await s.handle(lost)
    assert value(db, "SELECT count(*) FROM arrivals") == 0


async def test_every_operation_sees_a_send_that_has_just_committed(s, db):
    address = s.address("a", "1")
    assert (await s.handle(send(db, "one"))).state == "queued"
    second = send(db, "two")
    assert (await address.turns())[-1].id == second
    send(db, "other", id="2")
    assert {each.id async for each in s.conversations()} == {"1", "2"}
    send(db, "three")
    assert await address.clear() == 3
    send(db, "four")
    await address.delete()
    with db.transaction():
        db.execute("SELECT send('b', n::text, 'bulk') FROM generate_series(1, 1100) n")
        send(db, "five")
    last = address.send("six")
    s.host("a", parrot)
    await last.result()
    assert await said(address) == ["five", "six"]
    assert value(db, "SELECT count(*) FROM agents WHERE kind = 'b' AND queued = 1") == 1100


async def test_several_processes_post_each_send_once_and_in_order(s, url, db):
    async with Supervisor(store=url) as other:
        for each in (s, other):
            each.host("a", parrot)
        for number in range(30):
            last = send(db, str(number))
            await trio.sleep(0.002)
        await answer(s, last)
    assert await said(s.address("a", "1")) == [str(number) for number in range(30)]


EVERY_SORT = "".join(map(chr, range(1, 0x180))) + "\u2028\ufeff\uffff😀"


@pytest.mark.parametrize("name", ["", EVERY_SORT, "x" * 99, "x" * 100, "😀" * 4096], ids=len)
async def test_a_key_is_the_same_from_sql_and_from_python(s, db, name):
    address, text = s.address(name, name), f"{name}{EVERY_SORT}"
    id = send(db, text, name, name, name)
    key = value(db, "SELECT agent FROM arrivals")
    assert (twin := address.send(text, key=name)).id == id == send(db, text, name, name, name)
    s.host(name, parrot)
    assert (await twin.result()).unwrap() == text
    assert value(db, "SELECT agent FROM agents") == key
    await address.ask("first", key="python")
    await answer(s, send(db, "first", "python", name, name))
    assert await said(address) == [text, "first"]


async def test_other_text_under_a_key_raises(s, db):
    id = send(db, "one", "k")
    for _ in ("before it is posted", "and after"):
        with pytest.raises(errors.UniqueViolation, match="KEY_CONFLICT"):
            send(db, "two", "k")
        await s.handle(id)
    db.execute("UPDATE handles SET expires_at = 1")
    assert send(db, "two", "k") == id


async def test_of_two_open_transactions_with_one_key_the_second_waits_and_raises(s, url, db):
    def second():
        with connected(url) as other, pytest.raises(errors.UniqueViolation, match="KEY_CONFLICT"):
            send(other, "two", "k")

    async with trio.open_nursery() as nursery:
        with db.transaction():
            send(db, "one", "k")
            nursery.start_soon(trio.to_thread.run_sync, second)
            await eventually(lambda: value(db, "SELECT bool_or(NOT granted) FROM pg_locks"))


async def test_a_conflict_that_is_found_late_is_logged_and_holds_nothing_up(s, db, caplog):
    s.host("a", parrot)
    with db.transaction():
        id, after = send(db, "private", "k"), send(db, "next")
        await s.address("a", "1").ask("first", key="k")
    assert [await answer(s, each) for each in (id, after)] == ["first", "next"]
    assert id in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
async def test_an_open_transaction_holds_up_nothing(s, db, level):
    s.host("a", parrot)
    await (address := s.address("a", "1")).ask("before", key="old")
    with db.transaction():
        db.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
        send(db, "before", "old")
        await address.ask("meanwhile")
        id = send(db, "late", "k")
        await address.ask("still")
    await answer(s, id)
    assert await said(address) == ["before", "meanwhile", "still", "late"]


async def test_bad_arguments_and_a_full_inbox_raise(s, db):
    for wrong in ({"kind": None}, {"id": None}, {"text": None}):
        with pytest.raises(errors.NullValueNotAllowed, match="Only its key"):
            send(db, **{"text": "hi"} | wrong)
    for name in ("kind", "id", "key"):
        with pytest.raises(errors.DataError, match=f"{name} has 4097 characters"):
            send(db, "hi", **{name: "é" * 4097})
    await s.handle(known := send(db, "hi", "k"))
    db.execute(f"UPDATE agents SET queued = {INBOX_CAPACITY - 2}")
    send(db, "fits"), send(db, "fits too")
    with pytest.raises(errors.ProgramLimitExceeded, match="MAILBOX_FULL"):
        send(db, "too many")
    assert send(db, "hi", "k") == known


async def test_another_role_needs_a_grant_and_gets_nothing_more(s, url, db, role):
    s.host("a", parrot)
    db.execute(f"GRANT USAGE ON SCHEMA {schema_of(url)} TO {role}")
    with connected(as_role(url, role)) as app:
        with pytest.raises(errors.InsufficientPrivilege):
            send(app, "hi")
        db.execute(f"GRANT EXECUTE ON FUNCTION send TO {role}")
        app.execute("CREATE TEMP TABLE arrivals (); CREATE DOMAIN pg_temp.bytea AS int")
        app.execute("SET standard_conforming_strings = off; SET bytea_output = escape")
        assert await answer(s, send(app, "a\\b")) == "a\\b"
        with pytest.raises(errors.InsufficientPrivilege):
            app.execute("SELECT FROM handles")


async def test_from_psql_asyncpg_and_sqlalchemy(s, postgres, url):
    async def from_asyncio():
        connection = await asyncpg.connect(plain(url))
        async with connection.transaction():
            ids.append(
                await connection.fetchval(
                    f"SELECT {schema}.send($1, $2, $3, $4)", "a", "1", "asyncpg", None
                )
            )
        await connection.close()
        engine = create_async_engine(plain(url).replace("://", "+asyncpg://"))
        async with engine.begin() as connection:
            ids.append(
                await connection.scalar(
                    select(getattr(func, schema).send("a", "1", "sqlalchemy", "k"))
                )
            )
        await engine.dispose()

    s.host("a", parrot)
    schema = schema_of(url)
    ids = postgres.query(
        plain(url), f"SELECT {schema}.send(kind => 'a', id => '1', text => 'psql')"
    )
    await trio.to_thread.run_sync(asyncio.run, from_asyncio())
    assert [await answer(s, id) for id in ids] == ["psql", "asyncpg", "sqlalchemy"]


async def test_a_send_rings_the_channel(url, db, monkeypatch):
    monkeypatch.setattr("retinue.stores.postgres.notices._LOOK_SECONDS", 3600)
    async with running(url) as process:
        send(db, "hi")
        await process.hears(Ready())
