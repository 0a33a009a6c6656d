import signal
import subprocess
import sys
from importlib.metadata import version

import pytest

COMMAND = [sys.executable, "-m", "retinue"]

# In a process of its own, since pytest's log handlers would hide a logged traceback.
CRASHING = """
from retinue.cli import main
from retinue.testing import ScriptedModel, override

with override(ScriptedModel(lambda request: 1 / 0)):
    main()
"""


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_module_is_the_command_and_knows_its_version():
    assert run(*COMMAND, "--version").stdout == f"retinue {version('retinue')}\n"


def test_help_imports_no_http_client_and_no_provider():
    result = run(sys.executable, "-X", "importtime", "-m", "retinue", "--help")
    imported = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]
    assert "retinue.cli" in imported
    assert all(name in result.stdout for name in ["demo", "run", "chat", "batch", "worker"])
    protocols = ["anthropic", "openai", "responses", "gemini", "chat"]
    providers = ["http", "providers", *(f"protocols.{name}" for name in protocols)]
    heavy = ("httpx2", "httpcore", "h11", "mcp", "rich", "yaml", "coredis")
    heavy += tuple(f"retinue.models.{name}" for name in providers)
    assert [name for name in imported if name.startswith(heavy)] == []


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["demo", "--model", "olama:small"], "Did you mean 'ollama:small'?"),
        (["demo", "--model", ""], "Unknown model"),
        (["demo", "--modle", "x"], "--model"),
        (["dance"], "No such command"),
    ],
)
def test_bad_usage_exits_with_2_before_any_output(retinue, arguments, advice):
    result = retinue(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert advice in result.stderr


@pytest.mark.parametrize("arguments", [["demo"], ["demo", "--debug"], ["--debug", "demo"]])
def test_a_crash_shows_its_traceback_only_with_debug(arguments):
    result = run(sys.executable, "-c", CRASHING, *arguments)
    assert result.returncode == 1
    assert "Error: ZeroDivisionError" in result.stderr
    assert ("Traceback" in result.stderr) is ("--debug" in arguments)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and pipes")
@pytest.mark.parametrize(
    ("disturb", "status", "message"),
    [
        (lambda demo: demo.send_signal(signal.SIGINT), 130, b"Interrupted.\n"),
        (lambda demo: demo.stdout.close(), 1, b""),
    ],
    ids=["ctrl-c", "closed pipe"],
)
def test_being_cut_short_ends_the_command_cleanly(disturb, status, message):
    with subprocess.Popen(
        [*COMMAND, "demo"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as demo:
        next(line for line in demo.stdout if b"calls" in line)
        disturb(demo)
        assert (demo.stderr.read(), demo.wait()) == (message, status)
