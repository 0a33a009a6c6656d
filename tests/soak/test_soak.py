"""Each in a process of its own, since the soak measures the whole process."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def output_of(*command):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=root, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_short_soak_keeps_the_guarantees_stays_flat_and_leaves_nothing():
    output = output_of("tests.soak", "--turns", "3000", "--rounds", "4")
    assert output.endswith("kept G1 to G6, stayed flat and left nothing.\n")


def test_the_soak_finds_each_planted_fault():
    assert output_of("tests.soak.planted").count(": found\n") == 7
