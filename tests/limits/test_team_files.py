"""A team file's size and nesting."""

import json

import pytest

from retinue.teams import Team
from tests.durable.kit import raises_code
from tests.limits.kit import MIB, nested, slow

MODEL = "ollama:any"


@pytest.fixture(params=["yaml", "json", "toml"])
def load(request, tmp_path):
    """Loads a file of these agents, with spaces after them up to `size`."""

    def load(agents, size=0):
        text = json.dumps({"version": 1, "agents": agents})  # which is YAML too
        if request.param == "toml":
            text = f"version = 1\nagents = {json.dumps(agents, separators=(',', '='))}"
        (path := tmp_path / f"team.{request.param}").write_text(text.ljust(size))
        return Team.load(path)

    return load


def with_constant(value):
    """Its `value` is four levels down, and the sixth value of the file."""
    return {"lead": {"model": MODEL, "output": {"const": value}}}


def test_a_file_has_1_mib(load):
    assert load({"lead": {"model": MODEL}}, MIB).main == "lead"
    with raises_code("INVALID_DEFINITION", "1 MiB. Split the team"):
        load({"lead": {"model": MODEL}}, MIB + 1)


def test_a_team_has_100_agents(load):
    def team(count):
        names = [f"a{n}" for n in range(count)]
        member = {"model": MODEL, "description": "Helps."}
        return {name: member | {"peers": [names[n - 1]]} for n, name in enumerate(names)}

    assert load(team(100)).main == "a0"
    with raises_code("INVALID_DEFINITION", "1 to 100 agents, not 101"):
        load(team(101))


def test_an_agents_name_has_52_characters(load):
    def team(name):
        member = {"model": MODEL, "description": "Helps."}
        return {name: member, "other": member | {"handoffs": [name]}}

    assert load(team("n" * 52)).main == "n" * 52
    with raises_code("INVALID_DEFINITION", "1 to 52"):
        load(team("n" * 53))


def test_a_file_nests_64_levels(load):
    assert load(with_constant(nested(64 - 3))).main == "lead"
    with raises_code("INVALID_DEFINITION", "deeper than 64 levels. Flatten it"):
        load(with_constant(nested(65 - 3)))


@pytest.mark.parametrize("load", [pytest.param("yaml", marks=slow), "json", "toml"], indirect=True)
def test_a_file_has_100_000_values(load):
    assert load(with_constant([0] * (99_999 - 6))).main == "lead"
    with raises_code("INVALID_DEFINITION", "over 100,000 values.*Split the team"):
        load(with_constant([0] * (100_001 - 6)))


def test_a_whole_number_may_be_10_to_the_308(load):
    assert load(with_constant(-(10**308))).main == "lead"
    with raises_code("INVALID_DEFINITION", "A number is beyond"):
        load(with_constant(-(10**308) - 1))


def test_an_alias_counts_as_all_that_it_stands_for(tmp_path):
    lines = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(30)]
    (path := tmp_path / "team.yaml").write_text("\n".join(["a0: &a0 x", *lines]))
    with raises_code("INVALID_DEFINITION", "over 100,000 values, counting what aliases repeat"):
        Team.load(path)
