"""A nested turn, cut short after each step of trio's scheduler, or pass of asyncio's loop."""

import os

import attrs
import pytest

from tests.guarantees import program as p
from tests.guarantees.hosts import Asyncio, Trio
from tests.guarantees.world import run

QUICK = p.Work()
SLOW_TO_UNWIND = p.Work(p.Time(2, unwind=3))
GRANDCHILD = p.Delegate((p.Step((QUICK, SLOW_TO_UNWIND), p.Time(1)),))
CHILD = p.Delegate((p.Step((GRANDCHILD, p.Work(p.Time(1), "error"))), p.Step((QUICK,))))
STUBBORN = p.Time(1, unwind=1)  # a request that can still finish after it is cancelled
LEAD = (p.Step((QUICK, CHILD, SLOW_TO_UNWIND), STUBBORN), p.Step("answer", STUBBORN))

# A seed fixes the order in which tasks run.
MORE = [(Trio, 1)] if os.environ.get("RETINUE_CHAOS") == "full" else []
on_each_host = pytest.mark.parametrize(("host", "seed"), [(Trio, 0), (Asyncio, 0), *MORE])


def cut_at_every_step(cut, actions, host, seed):
    program = p.Program(actions, subagent=p.Member(teardown=1), drain_timeout=0, seed=seed)
    steps = range(1, run(program, host).steps + 1)
    worlds = [run(attrs.evolve(program, interruption=(step, cut)), host) for step in steps]

    # The cuts fell after each of the turn's seven requests, and after its end.
    turns = [world.sent[0] for world in worlds]
    requests = {sum(entry.requests for entry in turn.family()) for turn in turns}
    assert requests >= set(range(1, 8))
    assert {getattr(turn.outcome, "ok", False) for turn in turns} == {True, False}
    return worlds


@on_each_host
@pytest.mark.parametrize(
    ("start", "cut"),
    [(p.Send, p.CancelHandle(0)), (p.Send, p.Clear(0)), (p.Ask, p.CancelAsker(0))],
    ids=["cancel", "clear", "cancel the asker"],
)
def test_a_turn_aborted_at_any_step_keeps_the_guarantees_and_the_next_one_works(
    start, cut, host, seed
):
    actions = (start(0, LEAD), p.Pause(60), p.Send(0), p.Pause(60))
    worlds = cut_at_every_step(cut, actions, host, seed)
    assert worlds[0].sent[0].requests == 0
    for world in worlds:
        following = world.sent[1]
        assert following.must_abort or following.outcome.ok


@on_each_host
@pytest.mark.parametrize("how", ["normally", "exception", "cancel"])
def test_leaving_the_supervisor_at_any_step_keeps_the_guarantees(how, host, seed):
    cut_at_every_step(p.Leave(how), (p.Send(0, LEAD), p.Pause(60)), host, seed)
