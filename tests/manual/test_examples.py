"""Each example runs as a program, and prints what it should."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from retinue import RetinueError

FOLDER = Path(__file__).parents[2] / "examples"
SERVICES = {FOLDER / "fastapi_service.py"}  # tests/hosts serves it
EXAMPLES = sorted(set(FOLDER.glob("*.py")) - SERVICES)

OUTPUTS = {
    "durable_refund.py": [
        "The first process ended with status -9.",
        "The model reads: The process ended while this call ran, so its outcome is unknown: "
        "it may have taken effect. It was not run again.",
        "Support: Your $40 is on its way.",
        "The bank paid: ['$40 on order 7']",
    ],
    "interrupt.py": [
        "Exported month 1.",
        "Exported month 2.",
        "The export has cleaned up.",
        "Aborted: the user pressed stop, after 15 tokens.",
        "No, it was stopped. Shall I start it again?",
    ],
    "patient_support.py": [
        "Support: Where shall we deliver?",
        "Customer: Office",
        "The signing service gets the returns form.",
        "The process ended with status -9.",
        "Still waiting: get_signature {'document': 'returns form'}",
        "Support: A new lamp is on its way to your office.",
        "The process ended with status -9.",
        "Support: It has been a week. Does the new lamp work?",
        "The process ended with status 0.",
    ],
    "refund_workflow.py": [
        "Order 7 waits for the manager.",
        "Order 8 waits for the manager.",
        "The process ended with status -9.",
        "The process ended with status -9.",
        "Order 7: Paid, as the bank confirmed after a crash.",
        "Order 8: Not paid, so the courier is called off. "
        "The action 'pay' failed with ValueError: The card is closed.",
        "The process ended with status 0.",
        "The ledger:",
        "order 7: courier booked",
        "order 7: paid $240",
        "order 8: courier booked",
        "order 8: courier called off",
    ],
    "research_team.py": [
        "lead/reader reads shipping",
        "lead/reader reads returns",
        "lead/reader reads warranty",
        "Delivery takes two days. Returns are free for 30 days. Repairs are free for two years.",
        "The team made 8 requests for $0.0014.",
    ],
    "support_desk.py": [
        "Customer: Order 7 came broken. Please refund my $40.",
        "The desk hands over to billing.",
        "The manager reviews refund {'order': 7, 'dollars': 40} for {'customer': 'c-1'}.",
        "The bank pays back $40 on order 7.",
        "Support: I have refunded your $40.",
        "Customer: When will I have it?",
        "Support: Within three working days.",
    ],
    "triage.py": [
        "billing: I was charged twice this month.",
        "engineering (urgent): The app crashes at login, and nobody here can work.",
        "product: Could you add a dark theme?",
    ],
    "writer_and_critic.py": [
        "Writer: A very good lamp for all your reading needs.",
        "Critic: It could be about any product.",
        "Writer: One more chapter.",
        "Critic: Accepted.",
        "After 5 requests: One more chapter.",
    ],
}

LABELS = FOLDER / "label_documents.py"  # Its figures vary with the requests that are in flight.


def each_of(examples):
    return pytest.mark.parametrize("example", examples, ids=lambda path: path.name)


@pytest.fixture
def run(monkeypatch):
    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.name, *arguments])
        runpy.run_path(str(example), run_name="__main__")

    return run


@each_of([example for example in EXAMPLES if example != LABELS])
def test_an_example_runs_on_its_script(example, run, capsys):
    if sys.platform == "win32" and "SIGKILL" in example.read_text("utf-8"):
        pytest.skip("needs POSIX: SIGKILL")
    run(example)
    # Concurrent subagents take their numbers, and print, in any order.
    lines = re.sub(r"#\d+", "", capsys.readouterr().out).splitlines()
    assert sorted(lines) == sorted(OUTPUTS[example.name])
    assert lines[-1] == OUTPUTS[example.name][-1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX: SIGKILL")
def test_a_killed_map_counts_each_document_once_and_keeps_to_its_budget(run, capsys):
    run(LABELS)
    printed = capsys.readouterr().out
    found = re.fullmatch(
        r"The first process ended with status -9.\n"
        r"(\d+) complaint\n(\d+) invoice\n(\d+) not labelled, for lack of budget\n"
        r"The run counted (\d+) requests, for \$([\d.]+)\.\n"
        r"The model saw (\d+) documents.\n"
        r"The kill lost (\d+) answers, which were asked for again.\n",
        printed,
    )
    assert found, printed
    complaints, invoices, left, counted, usd, seen, lost = map(float, found.groups())
    assert complaints + invoices == counted == seen == 1000 - left
    each, at_once = (10 * 5 + 5 * 25) / 1e6, 8
    assert usd == pytest.approx(counted * each, abs=0.0001)
    assert 0.10 <= counted * each < 0.10 + at_once * each
    assert lost <= at_once


@each_of(EXAMPLES)
def test_an_example_uses_the_model_that_it_is_given(example, run):
    with pytest.raises(RetinueError, match="Unknown model 'nowhere:small'"):
        run(example, "--model", "nowhere:small")
