"""For a longer search, set RETINUE_TEST_PROGRAMS to the number of programs to run."""

import os

import pytest
from hypothesis import HealthCheck, example, given, settings

from tests.guarantees import program as p
from tests.guarantees.hosts import Asyncio, Trio
from tests.guarantees.strategies import programs
from tests.guarantees.world import run

# Cases that a short search can miss.
NOBODY_DECIDES = p.Program(
    (p.Send(0, (p.Step((p.Work(verdict="careless"),)),)),), team=(p.Member(approver="defer"),)
)
HALF_A_BATCH = p.Program(
    (p.Send(0, (p.Step((p.Batch((p.Work(), p.Work(p.Time(5)))),)),)), p.Pause(1), p.Clear(0))
)


@pytest.mark.parametrize("host", [Trio, Asyncio])
@settings(
    max_examples=int(os.environ.get("RETINUE_TEST_PROGRAMS", "500")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
    report_multiple_bugs=False,
)
@given(program=programs)
@example(program=NOBODY_DECIDES)
@example(program=HALF_A_BATCH)
def test_any_program_keeps_the_guarantees(host, program):
    run(program, host)
