"""Each example runs as a program, and prints what it should."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from retinue import RetinueError

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))

OUTPUTS = {
    "interrupt.py": [
        "Exported month 1.",
        "Exported month 2.",
        "The export has cleaned up.",
        "Aborted: the user pressed stop, after 15 tokens.",
        "No, it was stopped. Shall I start it again?",
    ],
    "research_team.py": [
        "lead calls reader {'task': 'returns'}",
        "lead calls reader {'task': 'shipping'}",
        "lead/reader calls read_document {'name': 'returns'}",
        "lead/reader calls read_document {'name': 'shipping'}",
        "Returns are free for 30 days. Delivery takes two days.",
        "The team made 6 requests.",
    ],
    "triage.py": [
        "billing: I was charged twice this month.",
        "engineering (urgent): The app crashes at login, and nobody here can work.",
        "product: Could you add a dark theme?",
    ],
}

each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)


@pytest.fixture
def run(monkeypatch):
    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.name, *arguments])
        runpy.run_path(str(example), run_name="__main__")

    return run


@each_example
def test_an_example_runs_on_its_script(example, run, capsys):
    run(example)
    # Concurrent subagents take their numbers, and print, in any order.
    lines = re.sub(r"#\d+", "", capsys.readouterr().out).splitlines()
    assert sorted(lines) == sorted(OUTPUTS[example.name])
    assert lines[-1] == OUTPUTS[example.name][-1]


@each_example
def test_an_example_uses_the_model_that_it_is_given(example, run):
    with pytest.raises(RetinueError, match="Unknown model 'nowhere:small'"):
        run(example, "--model", "nowhere:small")
