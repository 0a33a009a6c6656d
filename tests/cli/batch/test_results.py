"""The results file: what a later run reuses, and what may not be written or opened."""

import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from retinue import ModelFailure, Supervisor
from retinue.testing import ScriptedModel, call, override
from tests.cli.screen import environment
from tests.support.needs import posix_only
from tests.support.release import released_source

ROWS = "id,text\n1,a\n2,b\n3,c\n"


def test_only_rows_with_no_good_result_are_done_again(batch):
    batch(ROWS, reply=lambda text: ModelFailure("No.") if text == "b" else "first")
    failure = batch.results()[1]
    result = batch(ROWS)
    assert (result.exit_code, batch.asked) == (0, ["b"])
    assert batch.column("response") == ["first", "B", "first"]
    assert batch.results(".old") == [failure]
    before = batch.out.read_bytes()
    assert "Nothing to do" in batch(ROWS).stderr
    assert (batch.asked, batch.out.read_bytes()) == ([], before)


def test_results_follow_rows_that_move_and_leave_those_that_change(batch):
    batch(ROWS)
    result = batch("id,text\n0,new\n30,c\n2,changed\n1,a\n")
    assert batch.asked == ["changed", "new"]
    assert batch.column("response") == ["NEW", "C", "CHANGED", "A"]
    assert batch.column("row") == [1, 2, 3, 4]
    assert batch.results()[1]["input"] == {"id": "30", "text": "c"}
    assert batch.column("response", ".old") == ["B"]
    assert "Moved 1 outdated result to out.jsonl.old" in result.stderr


def test_rows_with_the_same_prompt_each_keep_their_own_result(batch):
    replies = iter([ModelFailure("No."), "second", "third"])
    batch("text\na\na\na\n", "--concurrency", "1", reply=lambda _: next(replies))
    batch("text\na\na\na\n")
    assert batch.column("response") == ["A", "second", "third"]


def test_another_template_reuses_nothing_and_loses_nothing(batch):
    batch(ROWS)
    first = batch.results()
    batch(ROWS, prompt="x{{text}}")
    assert batch.column("response") == ["XA", "XB", "XC"]
    assert batch.results(".old") == first
    batch.out.write_bytes(batch.out.read_bytes() + Path("out.jsonl.old").read_bytes())
    batch(ROWS)
    assert (batch.asked, batch.results()) == ([], first)


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ("Be long.", 3),
        ("Be brief.\n    tools: [read_file]", 3),
        ("Be brief.\n    tools: [list_files, {name: read_file, approval: true}]", 3),
        ("Be brief.\n    budget: {requests: 9}", 0),
    ],
)
def test_results_depend_on_the_teams_instructions_but_not_its_limits(batch, change, redone):
    batch(ROWS)
    batch.team.write_text(batch.team.read_text().replace("Be brief.", change))
    batch(ROWS)
    assert len(batch.asked) == redone


def test_a_line_of_the_first_release_still_fits(batch):
    batch.out.write_text(
        '{"row":1,"input":{"text":"a"},"ok":true,"response":"kept","usage":{},'
        '"fingerprint":"fca001cb7ecb11de6d5c1a68bd1e8cd8"}\n'
    )
    batch("text\na\n")
    assert batch.column("response") == ["kept"]


# It has everything that a fingerprint covers, and lists that are not in order.
WHOLE_TEAM = """
version: 1
agents:
  lead:
    description: Répartit.
    system: |
      Sort the "ticket".
    output: {type: object, required: [kind], properties: {kind: {type: string}}}
    tools: [read_file, desk:lookup, list_files]
    subagents: [writer, clerk]
    peers: [critic]
  writer: {description: Writes., handoffs: [critic, clerk]}
  clerk:
    description: Counts.
    mcp: {web: {command: [never-started]}, disk: {command: [never-started]}}
  critic: {description: Judges.}
"""
DESK = """
from retinue import Agent
from retinue.testing import ScriptedModel

def lookup() -> str:
    "Look it up."

def make():
    return Agent(ScriptedModel([]))
"""
RELEASED_COMMAND = """
import retinue.cli
from retinue.testing import ScriptedModel, override

assert "released" in retinue.__file__
with override(ScriptedModel(lambda request: '{"kind": "old"}')):
    retinue.cli.main()
"""


@pytest.mark.parametrize("team", ["team.yaml --model chat:any", "desk:make"])
def test_results_that_the_first_release_wrote_are_reused(batch, retinue, tmp_path, team):
    batch.team.write_text(WHOLE_TEAM, encoding="utf-8")
    Path("desk.py").write_text(DESK)
    Path("rows.csv").write_text('ID,Text\n007,"Crème, ""brûlée""\nfür 5 €"\n8,\n', encoding="utf-8")
    options = "--prompt", "{{id}}: {{text}}", "--out", "out.jsonl"
    arguments = "batch", *team.split(), "rows.csv", *options
    released = [sys.executable, "-c", RELEASED_COMMAND, *arguments]
    env = environment(PYTHONPATH=str(released_source(tmp_path)))
    subprocess.run(released, env=env, check=True, timeout=120)
    written = batch.out.read_bytes()
    assert batch.column("ok") == [True, True]
    with override(ScriptedModel([])):
        result = retinue(*arguments, real_time=True)
    assert (result.exit_code, "Nothing to do" in result.stderr) == (0, True)
    assert batch.out.read_bytes() == written


@pytest.mark.parametrize("whole_lines", [0, 2])
@pytest.mark.parametrize("length", [1, 8, 60, -2])
def test_a_torn_last_line_is_done_again(batch, whole_lines, length):
    batch(ROWS)
    lines = batch.out.read_bytes().splitlines(keepends=True)
    batch.out.write_bytes(b"".join(lines[:whole_lines]) + lines[whole_lines][:length])
    assert batch(ROWS).exit_code == 0
    assert batch.asked == ["a", "b", "c"][whole_lines:]
    assert batch.column("response") == ["A", "B", "C"]
    assert Path("out.jsonl.old").read_bytes() == lines[whole_lines][:length] + b"\n"


@posix_only("file modes")
def test_results_may_be_edited_and_saved_by_an_editor(batch):
    batch(ROWS)
    text = batch.out.read_text().replace('"A"', '"mine","checked":true').replace("\n", "\r\n\r\n")
    batch.out.write_bytes(text.rstrip().encode("utf-8-sig"))
    batch.out.chmod(0o600)
    batch(ROWS)
    assert (batch.asked, batch.column("checked")) == ([], [True, None, None])
    assert batch.out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("out", ["rows.csv", "team.yaml", "data.jsonl", "no/folder", "-"])
def test_a_file_that_is_not_results_is_left_alone(batch, out):
    Path("data.jsonl").write_text('{"row":1,"mine":true}\n')
    Path("rows.csv").write_text(ROWS)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert (batch(ROWS, "--out", out).exit_code, batch.asked) == (2, [])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_results_of_one_function_are_not_reused_for_another(batch, retinue):
    batch.team.with_name("makers.py").write_text("from tests.cli.crew import solo, solo as other")
    batch.team.with_name("rows.csv").write_text("text\na\n")
    options = "rows.csv", "--prompt", "{{text}}", "--out", "out.jsonl"
    for name, told in [("solo", "1 done"), ("solo", "Nothing to do"), ("other", "1 done")]:
        assert told in retinue("batch", f"makers:{name}", *options, real_time=True).stderr


async def make_store(name):
    async with Supervisor(store=f"sqlite:///{name}"):
        pass


def test_a_store_is_taken_neither_for_the_rows_nor_for_the_results(batch, retinue):
    trio.run(make_store, "chats.db")
    before, batch.out = Path("chats.db").read_bytes(), Path("chats.db")
    as_rows = retinue(
        "batch", "team.yaml", "chats.db", "--prompt", "{{a}}", "--out", "o", script=str
    )
    for result in (as_rows, batch("text\na\n")):
        assert (result.exit_code, "belongs to a store" in result.stderr) == (2, True)
    assert Path("chats.db").read_bytes() == before


def test_results_are_not_written_into_a_new_store_of_the_same_name(batch):
    assert "belongs to a store" in batch("text\na\n", "--store", f"sqlite:///{batch.out}").stderr
    trio.run(make_store, batch.out)


def test_a_search_leaves_the_batch_its_lock(batch):
    def reply(text):
        if text == "a":
            return call("search_files", text="needle")
        code = "import sqlite3; sqlite3.connect('out.jsonl.lock', 0).execute('BEGIN EXCLUSIVE')"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr

    batch.team.write_text(f"{batch.team.read_text()}    tools: [search_files]\n")
    batch("text\na\n", reply=reply)
    assert "database is locked" in batch.column("response")[0]


@posix_only("a file that can be removed while it is open")
def test_a_run_that_starts_as_another_ends_does_not_share_the_results_with_a_third(
    batch, monkeypatch
):
    lock, connect = Path("out.jsonl.lock"), sqlite3.connect

    def connect_as_the_lock_changes_hands(path, **options):
        connection = connect(path, **options)
        if path == lock:
            lock.unlink()
            lock.touch()
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_as_the_lock_changes_hands)
    result = batch(ROWS)
    assert (result.exit_code, "Another batch is writing" in result.stderr) == (2, True)
    assert (batch.asked, lock.exists()) == ([], True)
