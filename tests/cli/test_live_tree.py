"""`retinue run` as a person sees it."""

import re
import subprocess

import pytest

from tests.cli.crew import command, script
from tests.cli.screen import CTRL_C, TEAM

TRICK = "\x1b]0;owned\x07[red]x[/red]"


def test_the_tree_shows_each_agent_with_its_tool_time_tokens_and_cost(terminal, folder):
    prompt = script({"call": "helper", "task": command("until [ -e go ]; do sleep .1; done")})
    with terminal("run", TEAM, prompt, "--yes", stdout=subprocess.PIPE) as person:
        lead = r". lead +waiting for 1 agent +[\d.]+s +30 tokens +\$0\.0030"
        helper = r"└─ . helper#1 +run_command until .* +[\d.]+s +15 tokens +\$0\.0015"
        person.until(lambda: re.fullmatch(f"{lead}\n{helper}", person.text))
        (folder / "go").touch()
        assert person.finish() == 0
        assert person.process.stdout.read() == b"Got: Got: [Exit status 0.]\n"
    assert re.fullmatch(r"✓ lead .* 60 tokens +\$0\.0060\n└─ ✓ helper#1 .*", person.text)
    assert not person.screen.cursor.hidden


def test_a_hundred_subagents_fit_a_small_screen_and_a_failure_stays_in_sight(terminal):
    prompt = script(
        {"call": "helper", "task": script({"wait": "ever"}), "times": 99},
        {"call": "helper", "task": script({"fail": "Overloaded"})},
    )
    with terminal("run", TEAM, prompt, columns=80, rows=12) as person:
        lines = person.expect("waiting for 99 agents", "✗", "and 92 more: 92 running").splitlines()
        assert len(lines) == 10
        numbers = [int(number) for number in re.findall(r"helper#(\d+)", "\n".join(lines))]
        assert numbers == sorted(numbers)
        person.type(CTRL_C)
        assert person.finish() == 130
    assert "92 aborted" in person.text
    assert person.text.endswith("Interrupted.")
    assert not person.screen.cursor.hidden


def test_escape_sequences_and_markup_are_shown_as_text(terminal):
    answer = f"**Bold** {TRICK} List<T> <http://a/%1b%5D0;owned%07> ![alt](b.png)"
    prompt = script({"call": "helper", "task": TRICK}, {"call": "critic", "task": script(answer)})
    with terminal("run", TEAM, prompt, columns=200) as person:
        assert person.finish() == 0
    tree, shown = person.text.split("\n\n")
    assert r"\x1b]0;owned\x07[red]x[/red]" in tree
    assert r" Bold \x1b]0;owned\x07[red]x[/red] List<T>" in shown
    assert "b.png" in shown
    assert b"\x1b]" not in person.raw


@pytest.mark.parametrize("env", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_a_terminal_that_wants_no_styles_gets_plain_lines(terminal, env):
    prompt = script({"call": "helper", "task": "**Hi**"})
    with terminal("run", TEAM, prompt, env=env) as person:
        assert person.finish() == 0
    assert b"\x1b" not in person.raw
    assert "helper#1   says" in person.text
    assert person.text.endswith("Got: Heard 1: **Hi**")
