"""Workflows under the command, and the commands that signal a run and list its actions."""

import json
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from retinue import Action, ActionFinished, ActionStarted
from retinue.cli.tree import Tree
from tests.cli.screen import environment

FLOWS = "tests.cli.flows:"
STORE = ("--store", "sqlite:///agents.db")
CLAIM = '{"order": 7}'

pytestmark = pytest.mark.usefixtures("folder", "quick_parking")


@pytest.mark.parametrize("name", ["plain", "annotated", "made", "factory"])
def test_each_form_takes_json_and_prints_json_and_its_actions(retinue, name):
    run = retinue("run", FLOWS + name, CLAIM)
    assert (run.exit_code, run.stdout) == (0, '{"order":7,"note":""}\n')
    assert [line.split()[1:] for line in run.stderr.splitlines()[:4]] == [
        ["starts", "pay"], ["done", "pay"],
        ["starts", "mail", r"\x1b[1m"], ["done", "mail", r"\x1b[1m"],
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (['{"order": "7"}'], "takes claim: Claim, and its input is not one: Expected `int`"),
        (["{order: 7}"], "JSON is malformed"),
        ([], "got `null`"),
        ([CLAIM, "--file", __file__], "--file is for agents"),
    ],
)
def test_a_wrong_input_runs_nothing(retinue, folder, words, message):
    run = retinue("run", FLOWS + "plain", *words)
    assert run.exit_code == 2 and message in run.stderr and not (folder / "paid").exists()


def test_input_may_be_piped_and_each_line_of_a_chat_is_a_run(retinue):
    assert json.loads(retinue("run", FLOWS + "plain", input=CLAIM).stdout)["order"] == 7
    chat = retinue("chat", FLOWS + "made", input='{"order": 1}\n{"order": 2}\n')
    assert [json.loads(line)["order"] for line in chat.stdout.splitlines()] == [1, 2]


def test_many_actions_are_counted_and_their_failures_still_show(retinue):
    lines = retinue("run", FLOWS + "many", "500").stderr.splitlines()
    done, failed = (sum(f" {word} " in line for line in lines[:-2]) for word in ("done", "failed"))
    assert len(lines) < 80 and failed == 10
    assert lines[-2] == f"  and {491 - done} more: {451 - done} done, 40 failed"


def test_the_tree_keeps_few_ended_actions_and_counts_the_rest():
    tree, now = Tree("many", 0), datetime.now(UTC)
    error = {"message": "no \x1b[2J"}
    tree.apply(
        ActionFinished(("many",), None, Action("x", "run", "failed", 1, now, now, None, error)), 0
    )
    for name in map(str, range(1000)):
        tree.apply(ActionStarted(("many",), None, Action(name, "run", "running", 1, now)), 0)
        tree.apply(ActionFinished(("many",), None, Action(name, "run", "done", 1, now, now)), 0)
    lines = [line.plain for line in tree.draw(0, 80, 40)]
    assert r"no \x1b[2J" in lines[1] and "✓ 999" in lines[-2]
    assert (len(lines), lines[-1]) == (13, "  and 990 more: 990 done")


def test_with_no_store_a_run_that_nothing_can_wake_is_aborted_and_no_other(retinue):
    stuck = retinue("run", FLOWS + "refund", CLAIM)
    assert stuck.exit_code == 1 and "Add --store" in stuck.stderr
    assert "nothing can give the signal 'manager'" in stuck.stderr
    patient = retinue("run", FLOWS + "patient")
    assert (patient.exit_code, patient.stdout) == (0, "Went on.\n")
    assert "patient waits for the signal timed until" in patient.stderr


def test_with_no_store_a_terminal_asks_for_the_signal_until_it_fits(terminal):
    with terminal("run", FLOWS + "refund", CLAIM, "--asyncio") as shown:
        shown.expect("refund waits for the signal manager.", "Value")
        shown.type("yes\r")
        shown.until(lambda: shown.text.count("Value (") == 2)
        shown.type("true\r")
        assert shown.finish() == 0
        assert "Skipped the signal manager" in shown.text
        assert re.search("✓ pay.*✓ manager.*Approved", shown.text, re.DOTALL)


def test_code_for_asyncio_runs_as_a_tool_of_that_kind_or_with_the_flag(piped):
    assert piped("run", FLOWS + "with_tool").stdout == "3\n"
    assert piped("run", FLOWS + "with_asyncio", "--asyncio").stdout == "[3,3]\n"
    refused = piped("run", FLOWS + "with_asyncio")
    assert refused.exit_code == 1 and "add --asyncio" in refused.stderr


def start(*words, **streams):
    command = [sys.executable, "-m", "retinue", *words]
    return subprocess.Popen(
        command, env=environment(), stdin=subprocess.DEVNULL, text=True, **streams
    )


def test_a_server_under_asyncio_runs_a_workflow_and_stops_at_a_signal():
    words = "serve", FLOWS + "with_asyncio", "--asyncio", "--port", "0"
    with start(*words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            url, token = server.stdout.readline().strip().split("/#token=")
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

            def api(path, body=None):
                with build_opener(ProxyHandler({})).open(Request(url + path, body, headers)) as got:
                    return json.load(got)

            sent = api("/agents/with_asyncio/1/messages", b'{"input": "go"}')
            handle = next(iter(sent.values()))
            assert api(f"/handles/{handle}?wait=30")["result"]["response"] == [3, 3]
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX: SIGTERM")
def test_a_run_that_was_ended_is_signalled_listed_and_rejoined(piped, folder):
    words = "run", FLOWS + "refund", CLAIM, "--id", "o 7", *STORE
    with start(*words, stderr=subprocess.PIPE) as first:
        way = next(line for line in first.stderr if line.startswith("To give it"))
        first.send_signal(signal.SIGTERM)
    assert way == "To give it: retinue signal refund manager VALUE --id 'o 7' --store URL\n"

    listed = piped("actions", "refund", "--id", "o 7", *STORE)
    assert [line.split()[3:] for line in listed.stdout.splitlines()] == [
        ["run", "pay", "done", '{"order":7,"note":""}'],
        ["wait", "manager", "waiting", "for", "the", "signal", "manager"],
    ]
    handle = listed.stderr.split()[0]
    for options in (["--state", "waiting"], ["--limit", "1"]):
        assert json.loads(piped("actions", handle, "--json", *options, *STORE).stdout)["signal"]
    assert piped("actions", "refund", "--id", "other", *STORE).exit_code == 1

    def give(*value, id="o 7"):
        return piped("signal", "refund", "manager", *value, "--id", id, *STORE).exit_code

    assert [give("True"), give("true", "--text", "x"), give("true", id="other")] == [2, 2, 1]
    assert [give("--text", "true", "--key", "k"), give("true", "--key", "k"), give("false")] == [
        0
    ] * 3
    again = piped(*words)
    assert (again.stdout, (folder / "paid").read_text()) == ("Declined.\n", "7\n")


def test_a_failed_run_names_its_retry_which_repeats_nothing(piped, folder):
    words = "run", FLOWS + "plain", CLAIM, "--id", "7", *STORE
    (folder / "down").touch()
    failed = piped(*words)
    assert failed.exit_code == 1 and r"no \x1b[2J route" in failed.stderr
    [handle] = re.findall(r"retinue retry (\S+)", failed.stderr)
    listed = piped("actions", handle, *STORE).stdout
    assert "ConnectionError: no" in listed and "\x1b" not in listed + failed.stderr
    (folder / "down").unlink()
    assert piped("retry", handle, *STORE).exit_code == 0
    assert (piped(*words).exit_code, (folder / "paid").read_text()) == (0, "7\n")


def test_a_batch_keeps_cells_as_values_and_a_failed_row_keeps_its_actions(piped, folder):
    notes = ['a", "order": 9, "x": "\\', "two\nlines"]
    rows = [{"id": "1", "note": notes[0]}, {"id": 2, "note": notes[1]}]
    rows.append({"id": '3, "note": "slipped in"', "note": ""})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def batch():
        template = '{"order": {{id}}, "note": "{{note}}"}'
        piped("batch", FLOWS + "factory", "rows.jsonl", "--prompt", template, "--out", "out.jsonl")
        lines = (folder / "out.jsonl").read_text().splitlines()
        return [json.loads(line).get("response") for line in lines]

    (folder / "down").touch()
    assert batch() == batch() == [None] * 3
    (folder / "down").unlink()
    assert batch() == [{"order": 1, "note": notes[0]}, {"order": 2, "note": notes[1]}, None]
    assert sorted((folder / "paid").read_text().split()) == ["1", "2"]
