"""What `retinue run` and `retinue chat` read."""

import io
import subprocess
import time

import pytest

from retinue.testing import call
from tests.cli.conftest import folder as folder
from tests.cli.conftest import retinue as retinue
from tests.cli.conftest import terminal as terminal
from tests.cli.crew import script
from tests.cli.screen import CTRL_C, TEAM
from tests.limits.kit import MIB, slow


@pytest.fixture
def team(folder):
    (folder / "team.yaml").write_text("version: 1\nagents:\n  lead:\n    system: Be brief.\n")
    return "team.yaml"


def measure(request):
    message = request.messages[-1]
    return str(len(message.parts[-1].data if len(message.parts) > 1 else message.text))


class Endless(io.RawIOBase):
    """Standard input that repeats `text` for ever."""

    def __init__(self, text):
        self.text = text

    def readable(self):
        return True

    def readinto(self, buffer):
        size = len(buffer)
        buffer[:] = (self.text * (size // len(self.text) + 1))[-size:] if size else b""
        return size


READERS = pytest.mark.parametrize("command", [("run", "-"), ("chat",)], ids=["run", "chat"])


@slow
@READERS
@pytest.mark.memory(2048)
def test_a_message_on_stdin_may_have_100_mib(retinue, team, command):
    result = retinue(command[0], team, *command[1:], script=measure, input=b"x" * 100 * MIB)
    assert (result.exit_code, result.stdout) == (0, f"{100 * MIB}\n")


@READERS
@pytest.mark.memory(512)
def test_it_may_not_have_a_byte_more(retinue, team, command):
    result = retinue(command[0], team, *command[1:], script=[], input=b"x" * (100 * MIB + 1))
    assert result.exit_code == 2 and "over 100 MiB. Send less" in result.stderr


@READERS
@pytest.mark.memory(512)
@pytest.mark.parametrize("text", [b"x", b"x" * 4094 + b"\\\n"], ids=["a line", "continued lines"])
def test_stdin_that_never_ends_is_refused(retinue, team, command, text):
    endless = io.BufferedReader(Endless(text))
    result = retinue(command[0], team, *command[1:], script=[], input=endless)
    assert result.exit_code == 2 and "over 100 MiB. Send less" in result.stderr


@slow
@pytest.mark.memory(2048)
def test_an_attached_file_has_100_mib(retinue, team, folder):
    (folder / "a.pdf").write_bytes(bytes(100 * MIB))
    result = retinue("run", team, "Read", "--file", "a.pdf", script=measure)
    assert (result.exit_code, result.stdout) == (0, f"{100 * MIB}\n")
    with (folder / "a.pdf").open("ab") as file:
        file.write(b"x")
    result = retinue("run", team, "Read", "--file", "a.pdf", script=[])
    assert result.exit_code == 2 and "over 100 MiB" in result.stderr


def test_a_line_of_progress_shows_200_characters(retinue, team):
    for size, end in [(200, "x"), (201, "x...")]:
        result = retinue("run", team, "Go", script=[["x" * size, call("absent")], "done"])
        assert f" {'x' * 199}{end}\n" in result.stderr


@pytest.mark.parametrize(("helpers", "last"), [(19, "helper#19"), (20, "and 2 more: 2 done")])
def test_the_live_tree_has_20_lines(terminal, helpers, last):
    prompt = script({"call": "helper", "task": "Hi", "times": helpers})
    with terminal("run", TEAM, prompt, rows=40, stdout=subprocess.DEVNULL) as person:
        assert person.finish() == 0
    lines = person.text.splitlines()
    assert len(lines) == 20 and last in lines[-1]


def test_a_second_ctrl_c_quits_only_after_3_seconds(terminal, folder):
    with terminal("run", "tests.cli.crew:solo", script({"call": "hang"})) as person:
        person.until((folder / "hanging").exists)
        person.type(CTRL_C)
        time.sleep(0.5)  # or the two signals would merge into one
        person.type(CTRL_C)
        person.expect("Ctrl-C again quits at once.")  # which it lives to say, after the 3 seconds
        person.type(CTRL_C)
        assert person.finish() == 130
