"""Every tag and error name that the first release could store keeps its meaning.

That release's own code fills a store, by `first_release.py`, and today's code migrates it, reads it
and finishes its turns. A class with an explicit tag may be renamed. An error's name is stored.
"""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import trio

from retinue import Agent, Supervisor, ToolFinished
from retinue.stores.ops import Export
from retinue.testing import ScriptedModel
from tests.durable.resuming import first_release
from tests.durable.resuming.first_release import NOTE, REPLY, ending, send
from tests.stores.processes import running
from tests.support.needs import posix_only
from tests.support.release import released, released_source

# Deltas are only passed on to those who listen, and an actor's events go only to `on_event`.
NEVER_STORED = {"text_delta", "thinking_delta", "actor_started", "actor_crashed", "actor_stopped"}

ALL_VALUES = """
local reads = { hash = { 'HVALS' }, list = { 'LRANGE', 0, -1 }, stream = { 'XRANGE', '-', '+' } }
local function flat(value)
  if type(value) ~= 'table' then return (value:gsub('[^ -~]', '')) end
  for i, item in ipairs(value) do value[i] = flat(item) end
  return table.concat(value, ' ')
end
local values = {}
for _, key in ipairs(redis.call('KEYS', ARGV[1] .. ':*')) do
  local read = reads[redis.call('TYPE', key).ok]
  if read and not key:find(':batch:') then
    values[#values + 1] = redis.call(read[1], key, unpack(read, 2))
  end
end
return flat(values)
"""


def run_python(path, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    ran = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, timeout=120
    )
    assert ran.returncode == 0, ran.stderr.decode()
    return ran.stdout


@pytest.fixture(scope="module", params=["sqlite", "valkey"])
def old(request, tmp_path_factory):
    """A store of the first release: its `url`, all its `text`, and what that release reported."""
    folder = tmp_path_factory.mktemp("old")
    root = released(folder, "src", "tests/claude_code")
    if request.param == "sqlite":
        url = f"sqlite:///{folder}/agents.db"
    else:
        server = request.getfixturevalue("valkey")
        url = f"{server.url}?prefix={folder.name}"
    report = json.loads(run_python([root / "src", root], folder, first_release.__file__, url))
    if request.param == "sqlite":
        with closing(sqlite3.connect(folder / "agents.db")) as db:
            tables = "handles", "journal", "events", "items"
            text = repr([db.execute(f"SELECT * FROM {table}").fetchall() for table in tables])
    else:
        text = server.command("EVAL", ALL_VALUES, 0, folder.name)
    return SimpleNamespace(url=url, text=text, **report)


needs_sh = posix_only("the stand-in for Claude Code is started by a shell script")


@needs_sh
def test_the_store_holds_every_kind_that_the_first_release_could_store(old):
    absent = [name for name in old.storable if name not in old.text]
    assert sorted(absent) == sorted(f'"type":"{tag}"' for tag in NEVER_STORED)


def without_new_fields(now, then):
    """A class may have gained fields since. All else must be the same."""
    if isinstance(now, dict) and isinstance(then, dict):
        kept = [name for name in now if name in then or "class" not in now]
        return {name: without_new_fields(now[name], then.get(name)) for name in kept}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [without_new_fields(*pair) for pair in zip(now, then, strict=True)]
    return now


@needs_sh
async def test_results_errors_events_and_histories_read_as_they_did(old):
    with trio.fail_after(60):
        async with Supervisor(store=old.url) as s:
            now = await first_release.read_settled(s)
            steer = await s.handle(old.steer)
            await steer.result()
    for id, then in old.settled.items():
        assert without_new_fields(now[id], then) == then, id
    assert [now[name]["ending"]["class"] for name in first_release.ERRORS] == [
        *first_release.ERRORS
    ]
    assert steer.state == "done"


@needs_sh
async def test_claude_code_keeps_its_session(old):
    async with Supervisor(store=old.url), running(old.url) as process:
        (link,) = json.loads((await process.do(Export("agent/claude"))).link)
    assert (link["saved"], link["unanswered"]) == (True, None)
    assert f'"session_id":"{link["session_id"]}"' in old.text


@needs_sh
async def test_unfinished_turns_go_on_from_their_records_notes_and_controls(old):
    worked, asked = [], {}

    async def wait(name):
        worked.append(name)

    def reply(name, request):
        asked.setdefault(name, []).append(request)
        return "[1]"

    def make(id):
        if id == "summarised":
            return Agent(ScriptedModel(lambda request: reply(id, request)))
        return first_release.unfinished_agent(s, id, wait, reply)

    ids = "busy", "doomed", "summarised", "stop", "abort", "steer", "queued"
    with trio.fail_after(60):
        async with Supervisor(store=old.url) as s:
            s.host("agent", make)
            s.host("crasher", make)
            ended = SimpleNamespace(**{id: await ending(send(s, id)) for id in ids})
            crashed = await s.address("crasher", "crashed").ask("Go.", key="first")
            events = [event async for event in send(s, "busy").events()]
            after_reset = await s.address("agent", "reset").ask("More.")

    def said(messages):
        return [message.text for message in messages if message.role == "user"]

    assert sorted(worked) == ["child", "crashed", "steer", "stop"]
    assert (ended.busy.unwrap(), ended.busy.usage.requests) == ("[1]", 7)
    assert said(ended.busy.turn.messages) == ["Go.", "Quickly."]
    results = {e.result.name: e.result.content for e in events if isinstance(e, ToolFinished)}
    assert (results["callee"], results["child"]) == ("Nine.", "[1]")
    assert "too late" in results["refund"]
    assert {event.path[1:] for event in events} == {(), ("child#1",), ("agent/callee",)}
    assert (ended.doomed.name, ended.doomed.message) == ("ToolFatalError", "No stock.")
    assert list(asked["summarised"][0].messages) == [NOTE]
    assert (ended.stop.stopped, ended.abort.reason) == ("stop", "changed my mind")
    assert said(ended.steer.turn.messages) == ["Go.", "Slowly."]
    assert asked["queued"][0].options.temperature == 0.5
    assert asked["queued"][0].output_schema is not None
    assert (crashed.unwrap(), after_reset.unwrap()) == ("[1]", "[1]")
    assert list(asked["reset"][0].messages[:-1]) == [NOTE, REPLY]


BATCH = """
import sys
from retinue import ModelFailure, RefusalFailure
from retinue.cli import main
from retinue.testing import ScriptedModel, override

replies = {"good": sys.argv[1], "bad": ModelFailure("No."), "refused": RefusalFailure()}
arguments = ["team.yaml", "rows.csv", "--prompt", "{{text}}", "--out", "out.jsonl"]
with override(ScriptedModel(lambda request: replies[request.messages[-1].text])):
    try:
        main(["batch", *arguments, "--model", "chat:any"])
    except SystemExit:
        print(open("out.jsonl").read(), end="")
"""


def test_a_batch_keeps_old_results_and_names_its_errors_as_it_did(tmp_path):
    (tmp_path / "team.yaml").write_text("version: 1\nagents:\n  clerk:\n    system: Be brief.\n")
    (tmp_path / "rows.csv").write_text("text\ngood\nbad\nrefused\n")
    then = run_python([released_source(tmp_path)], tmp_path, "-c", BATCH, "Old.").splitlines()
    now = run_python(sys.path, tmp_path, "-c", BATCH, "New.").splitlines()
    assert [json.loads(line)["ok"] for line in then] == [True, False, False]
    assert [json.loads(line) for line in now] == [json.loads(line) for line in then]


STOPPED_BATCH = """
import os, signal, sys, trio
from retinue.cli import main
from retinue.testing import ScriptedModel, call, override

async def reply(request):
    if request.messages[-1].role == "user":
        return call("write_file", path=sys.argv[1], content="Written.")
    if sys.argv[1] == "old.txt":
        os.kill(os.getpid(), signal.SIGTERM)
        await trio.sleep_forever()
    return "Done."

arguments = ["team.yaml", "rows.csv", "--prompt", "{{text}}", "--out", "out.jsonl", "--yes"]
with override(ScriptedModel(reply)):
    try:
        main(["batch", *arguments, "--model", "chat:any", "--store", "sqlite:///rows.db"])
    except SystemExit:
        pass
"""


@posix_only("the batch is stopped by a signal")
def test_a_batch_rejoins_a_row_that_the_first_release_left_half_done(tmp_path):
    (tmp_path / "team.yaml").write_text("version: 1\nagents:\n  clerk:\n    tools: [write_file]\n")
    (tmp_path / "rows.csv").write_text("text\nwrite\n")
    run_python([released_source(tmp_path)], tmp_path, "-c", STOPPED_BATCH, "old.txt")
    assert (tmp_path / "out.jsonl").read_text() == ""
    run_python(sys.path, tmp_path, "-c", STOPPED_BATCH, "new.txt")
    assert json.loads((tmp_path / "out.jsonl").read_text())["ok"]
    assert [path.name for path in tmp_path.glob("*.txt")] == ["old.txt"]
