"""Processes that need the same rows at the same time."""

import enum

import trio

from retinue.stores import ops
from retinue.stores.ops import Edge, Write
from tests.postgres import crowd
from tests.postgres.kit import connected, eventually, value
from tests.stores.processes import DONE, A, B, post, running


async def test_a_batch_holds_no_lock_while_it_waits_for_one_out_of_order(url, db):
    """Ending B's turn aborts its send to A, which the batch finds only once it has locked B."""
    async with running(url) as process:
        lease = await process.start("asks", B)
        await process.do(post("asked", A, waiter=Edge("1", lease)))
        with connected(url) as other:
            async with trio.open_nursery() as nursery:
                with other.transaction():
                    other.execute("SELECT FROM agents WHERE agent = %s FOR UPDATE", [A])
                    nursery.start_soon(process.do, Write(lease, settlement=DONE))
                    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
                    await eventually(lambda: value(db, waiting))
                    other.execute("SELECT FROM agents WHERE agent = %s FOR UPDATE NOWAIT", [B])
        assert (await process.do(ops.Read("asked"))).state == "aborted"


async def test_a_reader_announces_the_work_that_its_lock_may_have_hidden(url, db):
    async with running(url) as worker, running(url) as web:
        await web.do(post("h"))
        await worker.hears(ops.Ready())
        await web.transcript()
        await worker.hears(ops.Ready())


async def test_a_subclass_of_str_is_sent_as_text(s):
    names = enum.StrEnum("names", {"queued": "queued", "empty": ""})
    await s.address("a", "1").send("hi").accepted()
    assert [each.id async for each in s.conversations(state=names.queued)] == ["1"]
    assert not await s.decide(names.empty, True)


def test_the_rows_add_up_while_processes_do_everything_at_once(url, db):
    crowd.run(url, seconds=2, conversations=4)
