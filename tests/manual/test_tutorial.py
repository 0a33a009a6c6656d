"""The tutorial as its reader follows it: one file that grows, and a new process for each run."""

import re
import sys
from pathlib import Path

import pytest

from tests.manual.kit import ANSWER, block, blocks, output_of, text_of

pytestmark = pytest.mark.usefixtures("folder")

PAGE = "tutorial.md"
STEPS = list(zip(blocks(PAGE, "python"), blocks(PAGE, "text"), strict=True))
SCRIPTED, REAL = (each for each in blocks(PAGE, "sh") if "shop.py" in each)


@pytest.fixture(autouse=True)
def venv(folder, monkeypatch):
    monkeypatch.delenv("SHOP_MODEL", raising=False)
    python = folder / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f"#!/bin/sh\nexec '{sys.executable}' \"$@\"\n")
    python.chmod(0o755)


async def run(program, command=SCRIPTED, status=0):
    Path("shop.py").write_text(program)
    return await output_of(command, status)


async def test_each_step_prints_what_the_page_shows_and_a_crash_pays_once():
    program = ""
    for code, printed in STEPS:
        program = re.sub(r"(?m)^trio\.run.*\n", "", program) + code
        assert await run(program) == printed
    assert await run(program) == "Refunded $40.\n"

    edits = ["os._exit(1)", '"ticket-982"', "trio.run(friday)"]
    assert all(f"`{edit}`" in text_of(PAGE) for edit in edits)
    program = program.replace('"ticket-981"', '"ticket-982"')
    crashing = program.replace("flush=True)\n", "flush=True)\n    os._exit(1)\n")
    crashing = crashing.replace("trio.run(monday)", "trio.run(friday)\ntrio.run(monday)")
    assert (await run(crashing, status=1)).endswith("The bank pays $40 on order 7.\n")
    resumed = await run(program)
    assert "its outcome is unknown" in resumed
    assert "The bank pays" not in resumed


async def test_every_step_runs_on_a_named_model_that_calls_no_tool(provider):
    output = await run("".join(code for code, _ in STEPS), REAL)
    assert output.splitlines()[0] == output.splitlines()[-1] == ANSWER
    assert {request.json["model"] for request in provider.requests} == {"claude-haiku-4-5"}


def test_the_install_command_is_the_readmes():
    assert block(PAGE, "sh", "pip install").strip() in text_of("README.md")
