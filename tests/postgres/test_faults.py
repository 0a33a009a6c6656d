"""Cut connections, restarts, failovers, poolers, locks and frozen processes."""

import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import msgspec
import pytest
import trio

from retinue import Agent, Supervisor
from retinue.stores import ops
from retinue.stores.ops import Claim, Control, Edge, Write
from retinue.testing import ScriptedModel, call
from tests.durable.kit import Gate, raises_code, until
from tests.postgres.kit import at_port, connected, eventually, refusal, said, send, value
from tests.stores.processes import APPROVALS, DONE, A, B, C, ask, linked, post, running
from tests.support.needs import posix_only
from tests.support.postgres import PgBouncer, Postgres


class Cutter:
    """A proxy that cuts every other commit of a batch or of arrivals, `before` or `after` it."""

    def __init__(self, target, when):
        self.target, self.when, self.commits = target, when, 0

    async def relay(self, client):
        async def requests():
            buffer, statements, writes, tag_length = b"", {}, False, 0
            async for data in client:
                buffer += data
                while len(buffer) >= tag_length + 4:
                    if len(buffer) < (end := tag_length + int.from_bytes(buffer[tag_length:][:4])):
                        break
                    message, buffer, tag_length = buffer[:end], buffer[end:], 1
                    first, second, *_ = [*message[5:].split(b"\0"), b""]
                    if message[:1] == b"P":
                        statements[first] = second
                    elif message[:1] == b"B":
                        sql = statements[second]
                        writes |= bool(re.match(b"INSERT INTO batches|DELETE FROM arrivals", sql))
                        if sql == b"COMMIT" and writes:
                            writes, self.commits = False, self.commits + 1
                            if self.commits % 2 and self.when == "before":
                                return
                            is_deaf[0] = self.commits % 2
                    await server.send_all(message)

        async def replies():
            async for data in server:
                if not is_deaf[0]:
                    await client.send_all(data)
                elif b"COMMIT" in data:
                    return

        async def run(side):
            with suppress(trio.BrokenResourceError):
                await side()
            nursery.cancel_scope.cancel()

        is_deaf, server = [False], await trio.open_tcp_stream("127.0.0.1", self.target)
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(run, requests)
            nursery.start_soon(run, replies)


async def through(cutter, url, nursery):
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, cutter.relay, listeners)
    return (
        f"{at_port(url, listeners[0].socket.getsockname()[1])}&sslmode=disable&gssencmode=disable"
    )


async def every_write(url):
    """The answers to each operation that writes, and what is left, without times and tokens."""

    async def do(op):
        answers.append(answer := await link.do(op))
        return answer

    answers = []
    async with running(f"{url}&lease=600") as process, linked(process) as link:
        for op in (post("h"), post("i"), post("j", B)):
            await do(op)
        lease = (await do(Claim("kind", 1)))[0].lease
        await do(
            Write(
                lease,
                entry=b"e",
                note=b"n",
                events=[b"v"],
                asked=[ask("ask"), ask("due", timeout=0)],
            )
        )
        for op in (
            APPROVALS,
            ops.Answer("approval", Control("ask", b"yes")),
            ops.Answer("result", Control("early", b"yes"), "h"),
            post("soon", B, delay=1e-6),
            ops.Fire(),
            post("later", B, delay=600),
            ops.ReadOpen(["h"]),
            ops.Tell(A, Control("steer", b"s")),
            ops.Wait(Edge("edge", lease), "j"),
            ops.Unwait(Edge("edge", lease)),
            ops.Abort(A, "i", b"why"),
            Write(lease, release=True, park=ops.Park(["ask", "early", "due", "steer"], [], 0)),
            ops.Fire(),
        ):
            await do(op)
        await do(ops.GiveUp((await do(Claim("kind", 2)))[1].lease, b"note"))
        await do(ops.Abort(B, "soon", b""))
        for claimed in await do(Claim("kind", 2)):
            await do(Write(claimed.lease, settlement=ops.Settlement("done", b"o", entry=b"t")))
        await do(post("retry", follows="i"))
        await do(ops.Fork(A, C))
        await do(ops.Rewind(A, "i", b""))
        stored = await do(ops.Export(B))
        for op in (ops.Delete(B), ops.Import(stored), *map(ops.Export, (A, B, C)), ops.Forget(0)):
            await do(op)
    return re.sub(r"\d{8,}|\d+\.\d+", "N", str(msgspec.to_builtins(answers)))


@pytest.mark.parametrize("when", ["before", "after"])
async def test_each_operation_takes_effect_once_if_its_commit_is_cut(postgres, nursery, when):
    cutter = Cutter(postgres.port, when)
    cut = await every_write(await through(cutter, postgres.store_url(), nursery))
    assert cut == await every_write(postgres.store_url())
    assert cutter.commits >= 2 * 27


class Shop:
    """Each turn pays for its input."""

    def __init__(self):
        self.paid = Counter()

    async def pay(self, order: str) -> str:
        self.paid[order] += 1
        return order

    def agent(self, id):
        def reply(request):
            last = request.messages[-1]
            return "done" if last.results else call("pay", order=last.text)

        return Agent(ScriptedModel(reply), tools=[self.pay])

    def order(self, s, name, count=30):
        return [s.address("a", str(n % 5)).send(f"{name} {n}") for n in range(count)]

    async def check(self, s, handles):
        assert all([(await handle.result()).ok for handle in handles])
        orders = [text for n in range(5) for text in await said(s.address("a", str(n))) if text]
        assert len(orders) == len(set(orders)) == len(handles)
        assert self.paid == Counter(orders)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_turns_and_sends_from_sql_go_through_cut_commits(postgres, url, db, nursery, when):
    async with Supervisor(store=await through(Cutter(postgres.port, when), url, nursery)) as s:
        first = await s.handle(send(db, "from SQL"))
        s.host("a", (shop := Shop()).agent)
        await shop.check(s, [first, *shop.order(s, "order", 4)])


async def test_a_restart_and_a_crash_under_load_lose_and_repeat_nothing():
    with Postgres() as server:
        async with Supervisor(store=f"{server.store_url()}&lease=60") as s:
            s.host("a", (shop := Shop()).agent)
            handles = []
            for end in (server.stop, server.kill):
                handles += shop.order(s, end.__name__)
                await handles[-25].result()
                await trio.to_thread.run_sync(end)
                await trio.to_thread.run_sync(server.start)
            await shop.check(s, handles)


def both(primary, replica):
    hosts = f"{primary.port},127.0.0.1:{replica.port}"
    return at_port(primary.store_url(), hosts)


def fail_over(primary, replica):
    primary.kill()
    assert replica.query(replica.url(), "SELECT pg_promote()") == ["t"]


async def test_a_synchronous_replica_takes_over_with_nothing_lost():
    with Postgres(synchronous_standby_names="*") as primary, Postgres(primary) as replica:
        alone = at_port(primary.store_url(), replica.port)
        assert "Name the primary" in await refusal(alone, "STORE_UNAVAILABLE")
        assert "Name the primary" in await refusal(
            f"{alone}&target_session_attrs=standby", "STORE_UNAVAILABLE"
        )
        async with Supervisor(store=f"{both(primary, replica)}&lease=60") as s:
            s.host("a", (shop := Shop()).agent)
            handles = shop.order(s, "order")
            await until(lambda: len(shop.paid) > 8)
            await trio.to_thread.run_sync(fail_over, primary, replica)
            await shop.check(s, handles)


async def test_work_goes_on_after_a_replica_has_lost_the_last_writes():
    async def step(number: int) -> str:
        return await gates[number].hold()

    def twice(request):
        done = len(request.messages) // 2
        return call(step, number=done) if done < 2 else "done"

    gates = Gate(), Gate()
    with Postgres() as primary, Postgres(primary) as replica:
        async with Supervisor(store=f"{both(primary, replica)}&lease=2") as s:
            s.host("a", (gate := Gate()).agent)
            idle, busy = s.address("a", "idle"), s.address("a", "busy")
            await idle.ask("kept")
            await busy.ask("kept")
            s.host("b", lambda id: Agent(ScriptedModel(twice), tools=[step]))
            halfway = s.address("b", "1").send("go")
            await gates[0].reached.wait()
            [written] = primary.query(primary.url(), "SELECT pg_current_wal_lsn()")
            caught_up = f"SELECT pg_last_wal_replay_lsn() >= '{written}'"
            await eventually(lambda: replica.query(replica.url(), caught_up) == ["t"])
            replica.stop()
            gates[0].opened.set()
            await gates[1].reached.wait()
            await idle.ask("lost")
            held = busy.send("hold")
            await gate.reached.wait()
            primary.kill()
            replica.start()
            await trio.to_thread.run_sync(fail_over, primary, replica)
            gates[1].opened.set()
            assert (await halfway.result()).unwrap() == "done"
            history = await s.address("b", "1").history()
            assert [len(message.results) for message in history] == [0, 0, 1, 0, 1, 0]
            with raises_code("NOT_FOUND"):
                await held.result()
            for address in (idle, busy):
                assert (await address.ask("new")).turn.messages[0].text == "new"
                assert await said(address) == ["kept", "new"]


async def test_two_processes_share_a_small_pool(postgres, url, db, caplog):
    with PgBouncer(postgres, size=2) as pooler:
        pooled = at_port(url, pooler.port)
        async with Supervisor(store=pooled) as worker, Supervisor(store=pooled) as client:
            worker.host("a", (shop := Shop()).agent)
            handles = shop.order(client, "order")
            await shop.check(client, handles)
            send(db, "from SQL")
            await until(lambda: shop.paid["from SQL"])
        assert not caplog.records
        with connected(pooled) as later:  # It gets one of the sessions that the store has used.
            assert value(later, "SHOW enable_seqscan") == "on"
            assert value(later, "SELECT count(*) FROM pg_prepared_statements") == 0


async def test_notices_pass_through_a_pooler_by_polling(postgres, url, db, monkeypatch):
    monkeypatch.setattr("retinue.stores.postgres.notices._LOOK_SECONDS", 3600)
    with PgBouncer(postgres, size=1) as pooler:
        pooled = at_port(url, pooler.port)
        async with running(pooled) as one, running(pooled) as two:
            two.notices.clear()
            await one.do(post("h"))
            await two.hears(ops.Ready())
            await two.do(Write((await two.claim()).lease, settlement=DONE))
            await one.hears(ops.Changed("h", "done", 0, None, DONE.outcome))
            one.notices.clear()
            send(db, "hi")
            await one.hears(ops.Ready())


async def test_renewals_go_on_while_a_batch_waits_for_a_lock(url, db):
    async with Supervisor(store=f"{url}&lease=2") as s:
        s.host("a", (gate := Gate()).agent)
        await s.address("a", "locked").ask("hi")
        held = s.address("a", "1").send("hold")
        await gate.reached.wait()
        with db.transaction():
            send(db, "later")
            db.execute("SELECT FROM agents WHERE agent = 'a/locked' FOR UPDATE")
            blocked = s.address("a", "locked").send("waits")
            await trio.sleep(0.1)
            lease_end = "SELECT due FROM agents WHERE agent = 'a/1'"
            first = value(db, lease_end)
            await eventually(lambda: value(db, lease_end) > first + 2)
            assert (blocked.state, gate.left.is_set()) == ("queued", False)
        gate.opened.set()
        assert (await held.result()).ok
        assert (await blocked.result()).ok


# It stops itself in its first renewal, with the row locked: after the request, or in the middle.
FREEZES = """
import os, signal, sys, trio
from retinue.stores.ops import Renew
from retinue.stores.postgres.connection import Wire
from tests.stores.processes import running

def run(wire, statements, run=Wire.run):
    if statements[-1][0] == "COMMIT" and any("INTO agents" in sql for sql, _ in statements):
        if sys.argv[2] == "in a request":
            wire._pg.send_query_params(b"SELECT", None)
            wire._pg.flush()
        print("stopping", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    return run(wire, statements)

async def main():
    async with running(sys.argv[1]) as process:
        lease = await process.start()
        Wire.run = run
        await process.store.renew([Renew(lease)])

trio.run(main)
"""


@posix_only("SIGSTOP")
@pytest.mark.parametrize("where", ["between requests", "in a request"])
async def test_a_process_that_is_frozen_in_a_transaction_is_taken_over(
    url, db, where, pytestconfig
):
    if where == "in a request" and db.info.server_version < 170_000:
        pytest.skip("needs the transaction_timeout of PostgreSQL 17")
    command = [sys.executable, "-c", FREEZES, f"{url}&lease=0.5&patience=0.7", where]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as frozen:
        try:
            async with running(url) as heir:
                assert await trio.to_thread.run_sync(frozen.stdout.readline) == b"stopping\n"
                with trio.fail_after(30):
                    while not (claims := await heir.do(Claim("kind", 1))):
                        await trio.sleep(0.05)
                assert claims[0].crashed
        finally:
            frozen.kill()
