import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import trio

from retinue import ApprovalRequested, Deny, Supervisor, ToolWaiting
from tests.cli.crew import command, script
from tests.cli.screen import RETINUE, TEAM, environment
from tests.durable.kit import first as first_event
from tests.support.valkey import Valkey

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

STORE = "sqlite:///agents.db"
HELD = command("echo ran >> log; until [ -e go ]; do sleep .1; done")


@contextmanager
def worker(*options, store=STORE):
    arguments = [*RETINUE, "worker", TEAM, "--store", store, *options]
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


@pytest.mark.parametrize("arguments", [("worker",), ("run", "Hi", "--id", "7", "--no-stdin")])
async def test_a_command_says_which_folder_a_turn_waits_for(folder, arguments):
    with worker("--defer") as first:
        async with Supervisor(store=STORE) as s:
            await first_event(ApprovalRequested, s.address("lead", "7").send(HELD))
        first.terminate()
        assert first.wait() == 0
    async with Supervisor(store=STORE) as s:
        await s.address("lead", "7").send("Hi").accepted()
        [request] = await s.approvals()
        await s.decide(request.id, True)  # Until then it is parked, and waits for a person alone.
    (other := folder / "other").mkdir()
    line = [*RETINUE, arguments[0], TEAM, *arguments[1:], "--store", "sqlite:///../agents.db"]
    options = {"cwd": other, "env": environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, **options) as process:
        try:
            said = next(each for each in process.stderr if "lead/7 waits for" in each)
        finally:
            process.kill()
    assert said.endswith(f" in {folder.resolve()}\n")


@pytest.fixture(params=["sqlite", "valkey"])
def store(request, folder):
    if request.param == "sqlite":
        yield STORE
    else:
        with Valkey(folder / "valkey") as server:
            yield server.url


# A sender hosts the team too. This one leaves the lead to the worker, and the answer shows that.
SENDER = """
from retinue.durable.hosting import Hosting
from tests.cli.crew import team
host = Hosting.host
Hosting.host = lambda s, name, *args, **more: name == "lead" or host(s, name, *args, **more)
"""
WHOSE = command("echo $PPID")


def send(folder, *arguments, input=None):
    (folder / "sender.py").write_text(SENDER)
    line = [*RETINUE, arguments[0], "sender:team", *arguments[1:]]
    options = {"env": environment(), "input": input, "text": True, "timeout": 60}
    return subprocess.run(line, stdout=subprocess.PIPE, check=True, **options).stdout


def test_each_command_answers_the_approvals_that_a_worker_defers(folder, store):
    (folder / "rows.jsonl").write_text(json.dumps({"text": WHOSE}))
    with worker("--defer", store=store) as process:
        allowed = f"Got: {process.pid}\n"
        assert allowed in send(folder, "run", WHOSE, "--store", store, "--yes", "--id", "a")
        assert "nobody is there" in send(folder, "run", WHOSE, "--store", store)
        said = send(folder, "chat", "--store", store, "--yes", "--id", "a", input=f"{WHOSE}\nHi")
        assert allowed in said
        assert "Heard 3: Hi" in said
        options = "--prompt", "{{text}}", "--out", "out.jsonl", "--store", store, "--yes"
        send(folder, "batch", "rows.jsonl", *options)
    assert allowed in json.loads((folder / "out.jsonl").read_text())["response"]


async def test_a_worker_logs_what_waits_and_who_decided_but_not_what_was_said(folder):
    calls = [
        {"call": "ask_user", "question": "secret?"},
        {"call": "run_command", "command": "secret"},
    ]
    with worker("--defer") as process:
        async with Supervisor(store=STORE) as s:
            handle = s.address("lead", "7").send(script(*calls))
            id = (await first_event(ApprovalRequested, handle)).request.id
            call_id = (await first_event(ToolWaiting, handle)).call_id
            await s.decide(id, Deny("secret"), by="ops\nlead/7 done")
            await s.resolve(call_id, "secret")
            await handle.result()
            await (failed := s.address("lead", "8").send(script({"fail": "Down."}))).result()
        process.terminate()
        log = process.stderr.read()
    assert f"lead/7 approval {id} was denied by ops lead/7 done\n" in log
    assert f"lead/7 waits for result {call_id} of ask_user\n" in log
    assert f"Its handle is {failed.id}\n" in log
    assert "secret" not in log
