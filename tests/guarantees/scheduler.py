"""A trio run that is repeatable, takes no real time, and fails instead of hanging."""

import gc
from random import Random
from unittest.mock import patch

import trio

_DAY = 86_400


class _Hang(Exception):
    pass


class _Watchdog(trio.abc.Clock):
    """A virtual clock. It ends a hang from outside, since a cancel cannot end a shielded one."""

    now = 0.0
    watching = True

    def start_clock(self):
        pass

    def current_time(self):
        return self.now

    def deadline_to_sleep_time(self, deadline):
        # trio asks only when every task is blocked.
        if deadline < _DAY:
            self.now = max(self.now, deadline)
        elif self.watching:
            raise _Hang
        return 0


class AfterEachStep(trio.abc.Instrument):
    def __init__(self, callback):
        self._callback = callback
        self._errors = []

    def after_task_step(self, task):
        try:
            self._callback()
        except Exception as error:  # which trio would only log
            self._errors.append(error)

    def raise_first_error(self):
        if self._errors:
            raise self._errors[0]


def seeded(seed):
    """trio has no public switch for this. Its own Hypothesis plugin sets the same two names."""
    return patch.multiple(trio._core._run, _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=Random(seed))


def run(main, after_each_step, seed):
    """Run `main` with the order of tasks fixed by `seed`. Return why it hung, if it did."""
    clock, instrument = _Watchdog(), AfterEachStep(after_each_step)

    async def watched():
        try:
            await main()
        finally:
            clock.watching = False

    with seeded(seed):
        try:
            trio.run(watched, clock=clock, instruments=[instrument])
            ended = True
        except trio.TrioInternalError as error:
            if not isinstance(error.__cause__, _Hang):
                raise
            ended = False
    if not ended:
        gc.collect()  # or the abandoned tasks would unwind in the middle of the next run
    instrument.raise_first_error()
    return None if ended else "Everything waits."
