import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_short_soak_keeps_the_guarantees_stays_flat_and_leaves_nothing():
    """In a process of its own, since it measures the whole process."""
    command = [sys.executable, "-m", "tests.soak", "--turns", "3000", "--rounds", "4"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("kept G1 to G6, stayed flat and left nothing.\n")
