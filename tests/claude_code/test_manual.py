"""The manual's code and the example, with the real program and a mock of the API."""

import functools
import re
import runpy
from pathlib import Path

import pytest

import retinue.claude_code
from retinue.claude_code import ClaudeCode, query
from tests.claude_code.real import options, says
from tests.support.server import json_response, serve

ROOT = Path(__file__).parents[2]


@pytest.fixture
def isolate(monkeypatch, tmp_path):
    """Point whatever the code then makes at the mock."""

    def isolate(api):
        settings = options(tmp_path, api)
        monkeypatch.setattr(retinue.claude_code, "query", functools.partial(query, **settings))
        monkeypatch.setattr(
            retinue.claude_code, "ClaudeCode", lambda **own: ClaudeCode(**own | settings)
        )
        return settings["cwd"]

    return isolate


async def test_the_manuals_code_works(isolate, capsys):
    page = (ROOT / "docs" / "claude-code.md").read_text()
    overloaded = json_response(529, {"type": "error", "error": {"type": "overloaded_error"}})
    script = [says(("mcp__retinue__get_ticket", {"number": 7})), says("Fixed."), says("One line.")]
    async with serve(*script, overloaded) as api:
        isolate(api)
        names = {}
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
        await names["main"]()
        await names["review"]()
    assert capsys.readouterr().out == "Fixed.\nOne line.\nThe API is busy. Try again later.\n"
    assert "crashes on an empty cart" in str(api.requests[1].json)


@pytest.mark.parametrize("finishes", [True, False])
async def test_the_example_reports_the_work_or_why_it_failed(isolate, tmp_path, capsys, finishes):
    target = tmp_path / "project" / "fizzbuzz.py"
    write = says(("Write", {"file_path": str(target), "content": "print(1)\n"}))
    async with serve(write, says("Written.") if finishes else write) as api:
        folder = isolate(api)
        example = runpy.run_path(str(ROOT / "examples" / "claude_code" / "coding_task.py"))
        await example["main"](example["ScriptedModel"](example["script"]), folder)
    said = "Written." if finishes else "It ran out of turns. Give it a smaller task."
    assert f"The coder says: {said}" in capsys.readouterr().out
    assert target.exists()
