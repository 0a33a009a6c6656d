"""Tools that are named as `module:function`, and the neighbours that their modules import."""

import json
import sys
from contextlib import ExitStack
from importlib.machinery import FileFinder
from pathlib import Path

import pytest
from click.testing import CliRunner

from retinue import Team
from retinue.cli import main
from retinue.teams.resources import importing_from
from retinue.testing import ScriptedModel, call, override
from tests.teams.kit import MODEL, ask, mistake, results, team_of

LATE = "def lookup() -> str:\n    import kiosk_late\n    return kiosk_late.WORD"


@pytest.fixture
def team_with(tmp_path, monkeypatch):
    """Saves files in the current folder, and gives a team in `crew` that has `kiosk:lookup`."""
    monkeypatch.chdir(tmp_path)

    def team_with(files):
        team = json.dumps(team_of(lead={"model": MODEL, "tools": ["kiosk:lookup"]}))
        for name, text in {"crew/team.json": team, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return "crew/team.json"

    yield team_with
    for name in [name for name in sys.modules if name.startswith("kiosk")]:
        del sys.modules[name]


async def test_a_module_imports_its_neighbours_and_the_path_stays_as_it_was(team_with):
    files = {
        "crew/kiosk.py": "import kiosk_near, kiosk_far, kiosk_parts, colorsys\n"
        "def lookup() -> str:\n"
        "    from kiosk_parts import late\n"
        "    return kiosk_near.WORD + kiosk_far.WORD + late.WORD\n",
        "crew/kiosk_near.py": "WORD = 'a'",
        "crew/kiosk_parts/late.py": "WORD = 'c'",
        "crew/colorsys.py": "raise SystemExit('stood in for a library')",
        "kiosk_near.py": "WORD = 'not the nearest'",
        "kiosk_far.py": "WORD = 'b'",
    }
    before = list(sys.path)
    team = Team.load(team_with(files), model=ScriptedModel([call("lookup"), "Done."]))
    assert sys.path == before
    assert results((await ask(team)).turn)[0].content == "abc"


async def test_a_team_never_gets_the_module_that_stands_beside_another(team_with):
    files = {
        f"{folder}/kiosk.py": f"def lookup() -> str: return {folder!r}"
        for folder in ("crew", "other")
    }
    first = team_with(files)
    Path("other/team.json").write_text(Path(first).read_text())
    Team.load(first, model=ScriptedModel([]))
    message = mistake("other/team.json").message
    assert "Another team in this process has a module named 'kiosk'" in message
    again = Team.load(first, model=ScriptedModel([call("lookup"), "Done."]))
    assert results((await ask(again)).turn)[0].content == "crew"


def test_a_failed_import_leaves_the_path_as_it_was(team_with):
    before = list(sys.path)
    assert "ZeroDivisionError" in mistake(team_with({"crew/kiosk.py": "1 / 0"})).message
    assert sys.path == before


def test_entries_of_the_program_and_of_the_module_stay(team_with, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    before = list(sys.path)
    module = "import os, sys\nsys.path.append(os.path.dirname(__file__))\ndef lookup() -> None: ..."
    Team.load(team_with({"crew/kiosk.py": module}))
    assert sys.path == [*before, str(tmp_path / "crew")]


async def test_a_module_that_adds_its_folder_only_if_it_is_missing_still_adds_it(
    team_with, monkeypatch
):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    module = (
        "import os, sys\n"
        "if (here := os.path.dirname(__file__)) not in sys.path:\n"
        "    sys.path.insert(0, here)\n"
    )
    file = team_with({"crew/kiosk.py": module + LATE, "crew/kiosk_late.py": "WORD = 'late'"})
    team = Team.load(file, model=ScriptedModel([call("lookup"), "Done."]))
    assert results((await ask(team)).turn)[0].content == "late"


def test_a_load_that_ends_does_not_hide_a_module_from_one_that_is_searching(team_with, monkeypatch):
    other = json.dumps(team_of(lead={"model": MODEL, "tools": ["kiosk_other:lookup"]}))
    first_folder = Path(team_with({"other/kiosk_other.py": LATE, "other/team.json": other})).parent
    before, find_spec, ended = list(sys.path), FileFinder.find_spec, []

    def end_the_first_load(finder, name, target=None):
        """Another thread can do this while the search is in that load's folder."""
        if (Path(finder.path).name, name) == (first_folder.name, "kiosk_other"):
            ended.append(first_load.close())
        return find_spec(finder, name, target)

    monkeypatch.setattr(FileFinder, "find_spec", end_the_first_load)
    with ExitStack() as first_load:
        first_load.enter_context(importing_from(first_folder.absolute()))
        Team.load("other/team.json")
    assert ended and sys.path == before


@pytest.mark.parametrize("target", ["crew/team.json", "kiosk_app:team"])
def test_under_the_command_a_tool_may_import_a_neighbour_when_it_is_called(team_with, target):
    app = "from retinue import Team\nteam = Team.load('crew/team.json')"
    team_with({"crew/kiosk.py": LATE, "crew/kiosk_late.py": "WORD = 'late'", "kiosk_app.py": app})
    model, before = ScriptedModel([call("lookup"), "Done."]), list(sys.path)
    with override(model):
        CliRunner().invoke(main, ["run", target, "Go."], catch_exceptions=False)
    assert model.requests[1].messages[-1].results[0].content == "late"
    assert sys.path == before
