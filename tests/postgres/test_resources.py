"""What a process holds and leaves behind, and the largest and oddest things that it stores."""

import os
import socket
import subprocess
import sys

import pytest
import trio
from psycopg import errors

from retinue import Agent, Supervisor
from retinue.testing import ScriptedModel
from tests.durable.kit import parrot, raises_code, until
from tests.postgres.kit import at_port, eventually, said, value
from tests.stores.processes import post, running
from tests.support.hosts import on_both_hosts
from tests.support.needs import posix_only


def connections(db, name):
    return value(db, "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s", name)


def held():
    """The open descriptors, and the threads that are in the store's code."""
    threads = 0
    for frame in sys._current_frames().values():
        while frame and frame.f_code.co_qualname != "Wire.use":
            frame = frame.f_back
        threads += frame is not None
    return len(os.listdir("/dev/fd")), threads


async def test_500_turns_share_three_connections(url, db):
    async def reply(request):
        started.append(request)
        await go.wait()
        return "done"

    started, go = [], trio.Event()
    async with Supervisor(store=f"{url}&application_name=many&lease=6") as s:
        s.host("a", lambda id: Agent(ScriptedModel(reply)), max_running=500)
        handles = [s.address("a", str(number)).send("hi") for number in range(500)]
        await until(lambda: len(started) >= 500)
        await eventually(lambda: connections(db, "many") == 3)
        go.set()
        assert all([(await handle.result()).ok for handle in handles])
        assert connections(db, "many") <= 3
    await eventually(lambda: connections(db, "many") == 0)


@posix_only("/dev/fd")
async def test_a_cancel_at_any_moment_leaves_nothing(url, db):
    async def use(url):
        async with Supervisor(store=f"{url}&application_name=brief&connect_timeout=600") as s:
            await s.address("a", "1").send("hi").accepted()

    before, seconds, is_done = held(), 0.001, False
    while not is_done:
        with trio.move_on_after(seconds := seconds * 1.7):
            await use(url)
            is_done = True
    with socket.create_server(("127.0.0.1", 0)) as silent, trio.move_on_after(0.1) as connecting:
        await use(at_port(url, silent.getsockname()[1]))
    assert connecting.cancelled_caught
    await eventually(lambda: held() <= before and not held()[1] and not connections(db, "brief"))


async def test_the_rows_of_past_processes_go(url, db):
    for number in range(3):
        async with running(url) as process:
            await process.do(post(str(number)))
        if number == 0:
            db.execute("UPDATE batches SET kept_until = kept_until - 3 * 3600")
    assert value(db, "SELECT count(*) FROM batches") == 2


@on_both_hosts
async def test_long_names_and_any_text_are_kept(url):
    async with Supervisor(store=url) as s:
        for stem in ("x" * 4095, "😀\0\ud800" * 1365):
            s.host(f"{stem}k", parrot)
            for id in (f"{stem}1", f"{stem}2"):
                address = s.address(f"{stem}k", id)
                for _ in range(2):
                    await address.ask(f"a\0b\ud800{id[-1]}", key=f"{stem}!")
                assert await said(address) == [f"a\0b\ufffd{id[-1]}"]
            assert [each.id async for each in s.conversations(f"{stem}k")] == [
                f"{stem}2",
                f"{stem}1",
            ]


async def test_the_largest_send_is_run_and_a_larger_one_refused(s, db):
    s.host(
        "a", lambda id: Agent(ScriptedModel(lambda r: str(len(r.messages[-1].text)), record=False))
    )
    size = 32 * 2**20 - 200
    text = os.urandom(size // 2).hex()
    assert (await s.address("a", "1").ask(text)).unwrap() == str(size)
    assert await said(s.address("a", "1")) == [text]
    with raises_code("INVALID_OPTIONS"):
        s.address("a", "1").send("x" * 32 * 2**20)
    with pytest.raises(errors.ProgramLimitExceeded, match="32 MiB"):
        db.execute("SELECT send('a', '1', repeat('x', 32 << 20))")


FORKS = """
import os, sys, trio
from retinue import Supervisor
from tests.durable.kit import parrot

async def main(name, forks=False):
    async with Supervisor(store=sys.argv[1]) as s:
        s.host(name, parrot)
        await s.address(name, "1").ask("before")
        if forks:
            await trio.to_thread.run_sync(fork, lambda: None)
        print((await s.address(name, "1").ask(name)).unwrap(), flush=True)

def fork(work):
    if not (child := os.fork()):
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

trio.run(main, "parent", True)
fork(lambda: trio.run(main, "child"))
"""


@posix_only("fork")
def test_a_fork_harms_neither_parent_nor_child(url, pytestconfig):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS, url]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=pytestconfig.rootpath, timeout=90
    )
    assert (done.stdout, done.stderr) == ("parent\nchild\n", "")
