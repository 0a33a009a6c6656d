"""For a longer search, set RETINUE_TEST_PROGRAMS to the number of programs to run."""

import os

from hypothesis import HealthCheck, given, settings

from tests.guarantees.strategies import programs
from tests.guarantees.world import run


@settings(
    max_examples=int(os.environ.get("RETINUE_TEST_PROGRAMS", "500")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
    report_multiple_bugs=False,
)
@given(programs)
def test_any_program_keeps_the_guarantees(program):
    run(program)
