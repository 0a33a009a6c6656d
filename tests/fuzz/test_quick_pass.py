"""A seeded pass over every target, with no guidance by coverage."""

import random
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import pytest

from retinue.models.protocols.codec import json_or_text
from tests.fuzz.mutation import Mutator
from tests.fuzz.target import MODULES, SOURCE, load
from tests.fuzz.team_files import sealed

# For each target: how many inputs to try, and a guard without which it must fail.
PASSES = {
    "anthropic": (
        400,
        "retinue.models.protocols.anthropic_stream.tokens",
        lambda count: count or 0,
    ),
    "responses": (400, "retinue.models.protocols.errors.error_in", lambda body: body["error"]),
    "gemini": (400, "retinue.models.protocols.gemini_stream.tokens", lambda count: count or 0),
    "chat": (400, "retinue.models.protocols.errors._text", lambda value: value),
    "frames": (100, "retinue.claude_code.program.parse", lambda line: json_or_text(line.decode())),
    "records": (150, "retinue.durable.formats.corrupt", lambda cause: cause),
    "teams": (
        200,
        "retinue.teams.definition._fitting",
        lambda value, wanted, where: next(iter(wanted.values())),
    ),
}


def outcomes(name, inputs):
    target, chance = load(name), random.Random(1)
    mutate = Mutator(target)
    for _ in range(inputs):
        data = mutate(chance.choice(target.seeds), chance)
        try:
            yield target.run(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise


@pytest.mark.parametrize("name", MODULES)
def test_each_of_a_targets_sources_exists(name):
    assert [glob for glob in load(name).sources if not any(SOURCE.glob(glob))] == []


@pytest.mark.parametrize("name", MODULES)
def test_only_declared_outcomes_come_out(name):
    assert len(set(outcomes(name, PASSES[name][0]))) >= 3


@pytest.mark.parametrize("name", MODULES)
def test_a_planted_fault_is_found(name):
    inputs, guard, fault = PASSES[name]
    with patch(guard, fault), pytest.raises(Exception, match="The input was"):
        list(outcomes(name, 20 * inputs))  # the inputs change with the source, so leave a margin


def test_a_fuzzed_team_file_can_import_no_real_module():
    team = b"yaml\nversion: 1\nagents: {a: {model: 'ollama:small', tools: ['%b']}}"
    assert load("teams").run(team % b"shop:lookup") == "Ok"
    assert load("teams").run(team % b"tests.fuzz.team_files:lookup") == "INVALID_DEFINITION"


def test_a_try_to_start_a_program_is_a_fault_even_if_its_error_is_swallowed():
    with pytest.raises(AssertionError, match="--version"), sealed(), suppress(PermissionError):
        subprocess.run([sys.executable, "--version"])
