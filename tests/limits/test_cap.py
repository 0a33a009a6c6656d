"""The cap is real."""

import subprocess
import sys

import pytest

from tests.limits.kit import MIB


def test_memory_can_be_had_below_the_cap_and_not_above_it():
    assert len(bytes(200 * MIB)) == 200 * MIB
    with pytest.raises(MemoryError):
        [bytes(100 * MIB) for _ in range(40)]


@pytest.mark.memory(600)
def test_a_test_may_ask_for_more():
    assert len(bytes(500 * MIB)) == 500 * MIB


def test_a_program_that_a_test_starts_is_capped_too():
    code = "[bytes(2**28) for _ in range(64)]"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert b"MemoryError" in done.stderr
