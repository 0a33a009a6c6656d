"""Whether a hosted turn may go to work: a slot under `max_running`, and its model's outages."""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from typing import TYPE_CHECKING

import trio

from retinue.durable.residents import Kind

if TYPE_CHECKING:
    from retinue.durable.runner import Runner

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 15.0
PROBES_BY_ONE_TURN = 5


class Room:
    """A turn needs a slot to start a request or a call, and gives it up while it waits.

    Otherwise turns that wait for an address could deadlock. Those that want a slot back go before
    new turns. A suspect, which may be what kills its workers, has all the room to itself.
    """

    def __init__(self) -> None:
        self._busy: defaultdict[str, set[Runner]] = defaultdict(set)  # by kind
        self._lines: defaultdict[str, OrderedDict[Runner, None]] = defaultdict(OrderedDict)
        self._suspects: set[Runner] = set()
        self._admitted: Runner | None = None

    def free_for(self, kind: Kind) -> int:
        return 0 if self._suspects else kind.max_running - len(self._busy[kind.name])

    def has_slot(self, runner: Runner) -> bool:
        return runner in self._busy[runner.kind.name]

    def holds(self, runner: Runner) -> bool:
        """Whether the turn has a slot, or a place in the line that will become one."""
        return self.has_slot(runner) or runner in self._lines[runner.kind.name]

    def take_slot(self, runner: Runner) -> bool:
        """If there is none, the turn joins the line, and is woken when it has been given one."""
        busy = self._busy[runner.kind.name]
        if len(busy) < runner.kind.max_running:
            busy.add(runner)
        elif runner not in busy:
            self._lines[runner.kind.name][runner] = None
        return runner in busy

    def leave(self, runner: Runner) -> bool:
        """Give up the turn's slot or its place in the line, and say whether it had a slot."""
        busy, line = self._busy[runner.kind.name], self._lines[runner.kind.name]
        line.pop(runner, None)
        if runner not in busy:
            return False
        busy.remove(runner)
        if line:
            del line[first := next(iter(line))]
            busy.add(first)
            first.woken.notify()
        return True

    def suspect(self, runner: Runner, is_suspect: bool) -> bool:
        """Count a turn as it now is, and say whether that is a change."""
        if is_suspect == (runner in self._suspects):
            return False
        (self._suspects.add if is_suspect else self._suspects.discard)(runner)
        return True

    def suspects(self, runner: Runner) -> bool:
        return runner in self._suspects

    def admit(self, suspect: Runner) -> bool:
        """Let a suspect start, unless anything else is at work."""
        is_alone = all(busy <= self._suspects for busy in self._busy.values())
        if not is_alone or self._admitted in self._suspects:
            return False
        self._admitted = suspect
        return True


class Outage:
    """From a retryable failure of a kind's model until the model next answers any turn.

    Meanwhile one turn at a time is started, as a probe. If a probe fails while other sends wait, it
    is held instead of failed, and a pause follows. The next probe is a new turn if there is one,
    so that neither one bad message nor one tenant's model can hold up the whole kind.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.next_probe_at = -math.inf
        self.held: dict[Runner, None] = {}  # the longest held first
        self._probes: dict[Runner, int] = {}  # how many each turn has made
        self._probe: Runner | None = None
        self._pause = 0.0

    def begin(self) -> None:
        if not self.is_on:
            self.is_on, self.next_probe_at, self._pause = True, -math.inf, 0.0

    def end(self) -> None:
        self.is_on, self._probe = False, None
        self._probes.clear()
        while self.held:
            self._let_go(next(iter(self.held)))

    def probe_with(self, runner: Runner) -> None:
        """A model may think in silence, so a probe holds up the next only for a time."""
        self._probes[runner] = self._probes.get(runner, 0) + 1
        self._probe, self.next_probe_at = runner, trio.current_time() + LONGEST_PAUSE
        self._let_go(runner)

    def has_probed(self, runner: Runner) -> bool:
        return runner in self._probes

    def back_off(self, runner: Runner) -> None:
        """A probe has failed while other sends wait. Hold its turn, unless that has had enough."""
        self._pause = min(max(FIRST_PAUSE, 2 * self._pause), LONGEST_PAUSE)
        self._probe, self.next_probe_at = None, trio.current_time() + self._pause
        if self._probes[runner] < PROBES_BY_ONE_TURN:
            self.held[runner] = None

    def step_aside(self, runner: Runner) -> None:
        """The turn has ended or waits for something else, so it will tell nothing for now."""
        if runner is self._probe:
            self._probe, self.next_probe_at = None, -math.inf

    def forget(self, runner: Runner) -> None:
        self.step_aside(runner)
        self._probes.pop(runner, None)
        self.held.pop(runner, None)

    def _let_go(self, runner: Runner) -> None:
        self.held.pop(runner, None)
        runner.woken.notify()
