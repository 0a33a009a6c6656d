import pytest

from retinue import ModelFailure
from retinue.testing import call

TRICKS = "\x1b[2J\x1b]0;title\x07\x9b1m\x08\u202e"
SPELLED_OUT = r"\x1b[2J\x1b]0;title\x07\x9b1m\x08\u202e"


@pytest.mark.parametrize(
    "reply",
    [TRICKS, call(TRICKS), call("clerk", **{TRICKS: 1}), ModelFailure(TRICKS)],
    ids=["text", "tool name", "argument name", "failure"],
)
def test_escape_sequences_from_a_model_are_shown_as_text(retinue, reply):
    result = retinue("demo", "--debug", script=lambda _: reply, color=True, env={"NO_COLOR": "1"})
    assert SPELLED_OUT in result.output
    assert result.output.replace("\n", "").isprintable()


def test_a_long_answer_takes_one_short_line(retinue):
    result = retinue("demo", script=lambda _: "word\r\n" * 10_000)
    said = [line for line in result.stdout.splitlines() if "word" in line]
    assert said
    assert all(" says " in line and line.endswith("...") and len(line) < 250 for line in said)


def test_text_that_the_terminal_cannot_encode_is_spelled_out(retinue):
    result = retinue("demo", script=lambda _: "café 灯", charset="cp1252")
    assert r"café \u706f" in result.stdout


@pytest.mark.parametrize(
    ("terminal", "no_color", "styled"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_styles_need_a_terminal_that_wants_them(retinue, terminal, no_color, styled):
    result = retinue("demo", color=terminal, env={"NO_COLOR": no_color})
    assert ("\x1b[" in result.stdout) is styled
