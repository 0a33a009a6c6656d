"""What `${VARIABLE}` fills in stays out of errors, logs and the store."""

import logging
import sys
import traceback
from pathlib import Path

import pytest

from retinue import Supervisor, Team
from retinue.testing import ScriptedModel, call
from tests.support.needs import posix_only
from tests.support.server import json_response, serve
from tests.teams.kit import MODEL, mistake, results, team_of

VALUE = "hunter2-hunter2"
STUB = Path(__file__).parents[1] / "tools/mcp/stub.py"


@pytest.fixture(autouse=True)
def variables(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("PLAIN", VALUE)
    monkeypatch.setenv("DATABASE", f"postgres://shop:{VALUE}@db/shop")
    monkeypatch.delenv("UNSET", raising=False)


async def stored_turn(team, folder):
    """The result of a turn, and all the bytes of the store that it ran on."""
    async with Supervisor(store=f"sqlite:///{folder}/agents.db") as s:
        team.host(s, approve=lambda request: True)
        result = await s.address(team.main, "1").ask("Marker.")
    stored = b"".join(path.read_bytes() for path in folder.glob("agents.db*"))
    assert b"Marker." in stored
    return result, stored.decode("latin-1")


def test_an_unset_variable_is_named_with_its_place():
    error = mistake(team_of(lead={"model": {"name": MODEL, "api_key": "${UNSET}"}}))
    assert "at agents.lead.model.api_key: The environment variable UNSET" in error.message


@pytest.mark.parametrize(
    "lead",
    [
        {"model": "${PLAIN}"},
        {"model": {"name": "${PLAIN}"}},
        {"model": {"name": MODEL, "base_url": "${PLAIN}"}},
        {"model": {"name": MODEL, "api_key": [VALUE]}},
        {"model": MODEL, "mcp": {"a": {"url": "${PLAIN}"}}},
    ],
)
def test_a_mistake_shows_no_value(lead):
    error = mistake(team_of(lead=lead))
    assert VALUE not in "".join(traceback.format_exception(error)) + repr(error.to_dict())


def test_a_name_that_is_no_tool_does_not_show_its_value():
    error = mistake(team_of(lead={"model": MODEL, "tools": ["os:environ"]}))
    assert error.message.endswith("A tool is a function, but 'os:environ' is of type _Environ.")


def test_a_syntax_error_does_not_quote_its_line(tmp_path):
    (tmp_path / "team.yaml").write_text(f"api_key: {VALUE}: oops")
    assert VALUE not in "".join(traceback.format_exception(mistake(tmp_path / "team.yaml")))


@pytest.mark.parametrize("setting", [{"api_key": "${PLAIN}"}, {"headers": {"x-id": "${PLAIN}"}}])
async def test_a_provider_that_echoes_a_secret_is_blanked(setting, tmp_path, caplog):
    async with serve(json_response(401, {"error": {"message": f"Bad: {VALUE}"}})) as server:
        model = {"name": "chat:small", "base_url": server.url, "api_key": ""} | setting
        result, stored = await stored_turn(Team.load(team_of(lead={"model": model})), tmp_path)
    assert "Bad: [redacted]" in result.error.message
    assert VALUE not in repr(result) + stored + caplog.text


@posix_only("a shell and process groups")
@pytest.mark.parametrize("env", [{"API_TOKEN": "${PLAIN}"}, {"DB": "${DATABASE}"}])
async def test_tools_that_find_a_secret_are_blanked(env, tmp_path, caplog):
    (tmp_path / "notes").write_text(f"It is {VALUE}.")
    server = {"command": [sys.executable, str(STUB)], "cwd": str(tmp_path), "env": env}
    lead = {"mcp": {"stub": server}, "tools": ["read_file", "run_command"]}
    calls = [
        call("env"),
        call("read_file", path="notes"),
        call("run_command", command='echo "<$PLAIN$DATABASE>"'),
    ]
    team = Team.load(team_of(lead=lead), model=ScriptedModel([calls, "Done."]), folder=tmp_path)
    result, stored = await stored_turn(team, tmp_path)
    served, read, ran = (each.content for each in results(result.turn))
    assert "[redacted]" in served
    assert (read, ran) == ("1\tIt is [redacted].", "<>\n[Exit status 0.]")
    assert VALUE not in stored + caplog.text
