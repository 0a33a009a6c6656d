import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import trio

from retinue import ApprovalRequested, Supervisor
from tests.cli.crew import command
from tests.cli.screen import RETINUE, TEAM, environment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

STORE = "sqlite:///agents.db"
HELD = command("echo ran >> log; until [ -e go ]; do sleep .1; done")


@contextmanager
def worker(*options):
    arguments = [*RETINUE, "worker", TEAM, "--store", STORE, *options]
    with subprocess.Popen(arguments, env=environment(), stderr=subprocess.PIPE, text=True) as own:
        try:
            assert "Hosting lead, helper, critic" in own.stderr.readline()
            yield own
        finally:
            own.kill()


async def tell_to_stop(process, folder, number):
    """Once the held command runs."""
    while not (folder / "log").exists():
        await trio.sleep(0.05)
    process.send_signal(number)
    assert any("Stopping" in line for line in iter(process.stderr.readline, ""))


async def test_a_worker_answers_others_denies_unasked_and_logs_no_conversation(folder):
    with worker() as process:
        async with Supervisor(store=STORE) as s:
            result = await s.address("lead", "7").ask(command("touch secret"))
        process.terminate()
        log = process.stderr.read()
        assert process.wait() == 0
    assert "nobody is there" in result.response
    assert "lead/7 done: 2 requests, 30 tokens, $0.0030" in log
    assert "secret" not in log


async def test_a_stopped_worker_finishes_its_call_and_the_next_finishes_the_turn(folder):
    async with Supervisor(store=STORE) as s:
        handle = s.address("lead", "7").send(HELD)
        with worker("--defer") as first:
            async for event in handle.events():
                if isinstance(event, ApprovalRequested):
                    assert await s.decide(event.request.id, True)
                    break
            await tell_to_stop(first, folder, signal.SIGTERM)
            (folder / "go").touch()
            assert first.wait() == 0
        with worker():
            assert (await handle.result()).response == "Got: [Exit status 0.]"
    assert (folder / "log").read_text() == "ran\n"


async def test_a_second_ctrl_c_does_not_wait_for_calls(folder):
    async with Supervisor(store=STORE) as s:
        await s.address("lead", "7").send(HELD).accepted()
    with worker("--yes", "--drain", "600") as process:
        await tell_to_stop(process, folder, signal.SIGINT)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
