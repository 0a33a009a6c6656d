"""A turn that kills its workers, a cycle of waits between two processes, and a long outage."""

import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
import trio

from retinue import RetinueError, Supervisor
from tests.chaos.audit import audit
from tests.chaos.fleet import fleet_of
from tests.chaos.log import Log, until
from tests.support.hosts import each_host
from tests.support.needs import posix_only
from tests.support.valkey import Valkey

pytestmark = posix_only("forks and signals")


async def test_a_tool_that_kills_its_worker_fails_only_its_own_turn(tmp_path):
    """The model repeats the first tool, and the worker the second, which is idempotent."""
    with Valkey(tmp_path / "valkey") as server:
        async with trio.open_nursery() as nursery:  # side by side, as all mostly wait for leases
            for bomb in ("explode", "explode_again"):
                file = f"sqlite:///{tmp_path}/{bomb}.db?lease=1"
                for n, url in enumerate((file, f"{server.url}?prefix={bomb}&lease=1")):
                    nursery.start_soon(check_minefield, url, Log(tmp_path / f"{bomb}.{n}"), bomb)


async def check_minefield(url, log, bomb):
    with trio.fail_after(180):
        async with Supervisor(store=url) as s:
            guilty = s.address("minefield", "guilty")
            doomed, following = guilty.send(bomb), guilty.send("stand_by")
            bystanders = [s.address("minefield", id).send("stand_by") for id in "ab"]
            async with fleet_of(url, log, "minefield"):
                with pytest.raises(RetinueError) as raised:
                    await doomed.result()
                answers = [(await h.result()).unwrap() for h in (*bystanders, following)]
    assert (raised.value.code, doomed.state, answers) == ("RESUME_LIMIT", "failed", ["safe"] * 3)
    # The first run and two resumes take the bystanders along. The third resume is alone.
    assert [log.in_flight(line.pid) for line in log.lines("died")] == [{"a", "b"}] * 3 + [set()]


@each_host
async def test_two_addresses_that_ask_each_other_raise_and_name_the_cycle(url, log, host_loop):
    with trio.fail_after(180):
        async with (
            fleet_of(url, log, "left", "right", host_loop=host_loop),
            Supervisor(store=url) as s,
        ):
            others = {"left": "right", "right": "left"}
            handles = {kind: s.address(kind, "1").send(other) for kind, other in others.items()}
            answers = {kind: (await handle.result()).unwrap() for kind, handle in handles.items()}
    (line,) = log.lines("deadlock")
    closer, other, (cycle, message) = line.turn, others[line.turn], line.detail
    assert cycle == [f"{closer}/1", f"{other}/1"] and all(name in message for name in cycle)
    assert answers == {closer: "deadlock", other: f"hello from {closer}"}
    assert len({line.pid for line in log.lines("calling")}) == 2


@asynccontextmanager
async def outage(url, server):
    if server:
        server.kill()
        yield
        await trio.to_thread.run_sync(server.start)
    else:
        path = url.removeprefix("sqlite:///").partition("?")[0]
        with closing(sqlite3.connect(path, timeout=60)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield


async def test_a_worker_goes_on_after_an_outage_longer_than_its_lease_and_patience(
    url, server, log
):
    brief = f"{url}&lease=1&patience=2"
    with trio.fail_after(180):
        async with (
            fleet_of(brief, log, "shop") as fleet,
            Supervisor(store=url) as s,
            Supervisor(store=brief) as impatient,
        ):
            pid, address = fleet.workers[0].pid, s.address("shop", "1")
            sent = {turn: address.send(turn) for turn in ("1.0", "1.1", "1.2")}
            await until(lambda: log.lines("begin"))
            async with outage(url, server):
                with pytest.raises(RetinueError, match=r"locked|refused"):
                    await impatient.address("nobody", "1").send("hello").accepted()
                sent["1.3"] = address.send("1.3")
            await audit(s, {"1": sent}, log, paused=())
    assert {line.pid for line in log.lines("ready", "request")} == {pid}
