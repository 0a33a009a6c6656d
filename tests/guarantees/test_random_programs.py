"""For a longer search, set RETINUE_TEST_PROGRAMS to the number of programs to run under trio."""

import math
import os

import pytest
from hypothesis import HealthCheck, example, given, settings

from tests.guarantees import program as p
from tests.guarantees.hosts import Asyncio, Trio, Uvloop
from tests.guarantees.strategies import programs
from tests.guarantees.world import run

# Cases that a short search can miss.
NOBODY_DECIDES = p.Program(
    (p.Send(0, (p.Step((p.Work(verdict="careless"),)),)),), team=(p.Member(approver="defer"),)
)
HALF_A_BATCH = p.Program(
    (p.Send(0, (p.Step((p.Batch((p.Work(), p.Work(p.Time(5)))),)),)), p.Pause(1), p.Clear(0))
)
SLOW = (p.Step("answer", p.Time(5, unwind=3)),)
IMPATIENT = p.Program(
    (p.Send(0, (p.Step((p.Consult(1, SLOW, patience=1),)),)),) * 12, team=(p.Member(),) * 2
)


@pytest.mark.parametrize(("host", "share"), [(Trio, 1), (Asyncio, 0.4), (Uvloop, 0.1)])
def test_any_program_keeps_the_guarantees(host, share):
    if host is Uvloop:
        pytest.importorskip("uvloop")

    @settings(
        max_examples=math.ceil(share * int(os.environ.get("RETINUE_TEST_PROGRAMS", "200"))),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
        report_multiple_bugs=False,
    )
    @given(programs)
    @example(NOBODY_DECIDES)
    @example(HALF_A_BATCH)
    @example(IMPATIENT)
    def check(program):
        run(program, host)

    check()
