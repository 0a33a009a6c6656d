"""An abort reaches all that a message has asked for, at once."""

import gc
import signal
from functools import partial

import pytest
import trio
from trio.testing import MockClock

from retinue import Supervisor
from tests.actors.puppets import Puppet, nap, outcome, shielded

virtual = pytest.mark.usefixtures("watchdog")


class Spinner:
    def __init__(self):
        self.steps, self.started = 0, trio.Event()

    async def spin(self):
        self.started.set()
        while True:
            await trio.lowlevel.checkpoint()
            self.steps += 1


def chain(supervisor, depth, work):
    """An actor, and a message that reaches `work` through `depth` more."""
    for _ in range(depth):
        work = partial(supervisor.spawn(Puppet()).ask, work)
    return supervisor.spawn(Puppet()), work


@pytest.mark.parametrize("depth", [1, 5, 3000])
@virtual
async def test_nothing_below_takes_another_step_after_a_clear(depth):
    spinner = Spinner()
    async with Supervisor() as s:
        top, message = chain(s, depth, spinner.spin)
        handle = top.send(message)
        await spinner.started.wait()
        top.clear()
        steps = spinner.steps
        await outcome(handle)
        assert {node.state for node in s.tree().children} == {"idle"}
    assert (handle.state, spinner.steps) == ("aborted", steps)


@virtual
async def test_a_deadline_goes_down_a_deep_chain_and_waits_for_its_end(autojump_clock):
    async with Supervisor() as s:
        top, message = chain(s, 3000, shielded(nap(5)))
        with trio.move_on_after(1) as scope:
            await top.ask(message)
        assert (scope.cancelled_caught, trio.current_time()) == (True, 5)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
@virtual
async def test_an_abort_leaves_the_collector_as_it_was(autojump_clock, switch):
    async with Supervisor() as s:
        top, message = chain(s, 2, nap(5))
        top.send(message)
        await trio.sleep(1)
        switch()
        try:
            assert top.clear() == 1
            assert gc.isenabled() == (switch is gc.enable)
        finally:
            gc.enable()


@virtual
async def test_an_abort_never_switches_the_collector(autojump_clock, monkeypatch):
    async with Supervisor() as s:
        top, message = chain(s, 2, nap(5))
        top.send(message)
        await trio.sleep(1)
        monkeypatch.setattr(gc, "disable", lambda: pytest.fail("It is the program's to switch."))
        assert top.clear() == 1
        assert gc.isenabled()


@trio.lowlevel.enable_ki_protection
def press_ctrl_c():
    """As it arrives while every task waits: trio passes it on to the main one."""
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_in_an_ask_comes_out_once_the_work_has_unwound(presses):
    seen = []

    async def slow_to_unwind():
        with trio.CancelScope(shield=True):
            for _ in range(presses):
                press_ctrl_c()
                await trio.sleep(1)
        seen.append("unwound")

    async def main():
        async with Supervisor() as s:
            actor = s.spawn(Puppet())
            with pytest.raises(KeyboardInterrupt):
                await actor.ask(slow_to_unwind)
            seen.append("interrupted")
            await actor.ask(trio.lowlevel.checkpoint)

    trio.run(main, clock=MockClock(autojump_threshold=0))
    assert seen == ["unwound", "interrupted"]
