"""An asyncio loop and its trio guest on one virtual clock, in an order that a seed fixes.

The loop keeps its own queue and tasks, so this works for uvloop too. Only its timers are ours. A
pacer runs once in each pass, and moves the clock on when neither scheduler has anything to do.

A real guest that has nothing to do waits in a thread, and comes back some passes after it is woken.
Here its next step is put aside instead, and the seed says how late it comes back.
"""

import asyncio
import heapq
import itertools
import math
import threading
from contextvars import Context, copy_context
from functools import partial, wraps
from random import Random
from unittest.mock import patch

import outcome
import trio

_DAY = 86_400
_MOST_PASSES_AT_ONE_TIME = 20_000


class Hang(Exception):
    """Nothing will happen for a day, or the loop spins while no time passes."""


class _Timer:
    def __init__(self, when, callback, context):
        self._when, self._callback, self.context = when, callback, context

    def when(self):
        return self._when

    def cancel(self):
        self._callback = None

    def cancelled(self):
        return self._callback is None

    def fire(self):
        if self._callback is not None:
            self._callback()


class _VirtualTime(trio.abc.Clock):
    """Mixed into a class of loop, which is then trio's clock as well."""

    def prepare(self, random, each_pass):
        self.hang = None
        self.__random, self.__each_pass = random, each_pass
        self.__now, self.__passes = 0.0, 0
        self.__timers, self.__serials = [], itertools.count()
        self.__is_busy = True
        self.__callbacks_before_our_turn = 0
        self.__trio_is_idle, self.__trio_step, self.__trio_delay = False, None, 0
        super().call_soon(self.__pace)

    # As asyncio's loop

    def time(self):
        return self.__now

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.__now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        context = copy_context() if context is None else context
        timer = _Timer(when, partial(context.run, callback, *arguments), context)
        heapq.heappush(self.__timers, (when, next(self.__serials), timer))
        return timer

    def call_soon(self, callback, *arguments, context=None):
        self.__is_busy = True
        if self.__callbacks_before_our_turn == 0:
            super().call_soon(self.__each_pass, context=Context())
        self.__callbacks_before_our_turn -= 1
        return super().call_soon(callback, *arguments, context=context)

    def has_timer(self, is_ours):
        """Stands in for the guest's, which reads the timers of a real loop."""
        return any(not timer.cancelled() and is_ours(timer.context) for *_, timer in self.__timers)

    # As trio's clock and host

    def start_clock(self):
        pass

    def current_time(self):
        return self.__now

    def deadline_to_sleep_time(self, deadline):
        self.__trio_is_idle = deadline > self.__now  # trio asks only when every task is blocked.
        return 0

    def schedule_trio(self, schedule, step):
        if self.__trio_is_idle:
            self.__trio_is_idle, self.__trio_step = False, partial(schedule, step)
            self.__trio_delay = self.__random.choice((0, 0, 1, 3))
        else:
            schedule(step)

    # The pacer

    def __pace(self):
        if self.__callbacks_before_our_turn >= 0 and self.__is_busy:
            self.__each_pass()
        self.__callbacks_before_our_turn = self.__random.randrange(3)
        self.__passes += 1
        if not self.__is_busy:
            self.__jump()
        if self.__passes > _MOST_PASSES_AT_ONE_TIME:
            self.hang = Hang("The loop spins.")
        if self.hang:
            self.stop()
            return
        self.__is_busy = False
        super().call_soon(self.__pace)
        while self.__timers and self.__timers[0][0] <= self.__now:
            self.call_soon(heapq.heappop(self.__timers)[-1].fire, context=Context())
        if self.__trio_wakes_at() <= self.__now:
            self.__trio_delay -= 1
            if self.__trio_delay < 0:
                step, self.__trio_step = self.__trio_step, None
                step()

    def __jump(self):
        wakes_at = min(self.__timers[0][0] if self.__timers else math.inf, self.__trio_wakes_at())
        if wakes_at >= _DAY:
            self.hang = Hang("Everything waits.")
        elif wakes_at > self.__now:
            self.__now, self.__passes = wakes_at, 0

    def __trio_wakes_at(self):
        if self.__trio_step is None:
            return math.inf
        state = trio.lowlevel.current_statistics()
        if state.tasks_runnable or state.run_sync_soon_queue_size:
            return self.__now
        return self.__now + state.seconds_to_next_deadline


def run(main, loop_class=asyncio.SelectorEventLoop, seed=0, each_pass=bool, instruments=()):
    """Like `asyncio.run(main())`, but nothing may be left on the loop, or logged by it.

    `each_pass` is called once in each pass of the loop, at a random place among its callbacks.
    """
    return in_new_thread(_run, main, loop_class, seed, each_pass, instruments)


def on_virtual_loop(test):
    """Makes an async test asyncio's."""
    return wraps(test)(lambda **fixtures: run(partial(test, **fixtures)))


def now():
    return asyncio.get_running_loop().time()


def in_new_thread(function, *arguments):
    """A thread has one trio run, and a hang would leave this one with a guest that never ends."""
    results = []
    thread = threading.Thread(
        target=lambda: results.append(outcome.capture(function, *arguments)), daemon=True
    )
    thread.start()
    thread.join()
    return results.pop().unwrap()


def _run(main, loop_class, seed, each_pass, instruments):
    loop = type("VirtualLoop", (_VirtualTime, loop_class), {})()
    loop.prepare(Random(seed), each_pass)
    complaints = []
    loop.set_exception_handler(lambda _, complaint: complaints.append(complaint))
    start_guest_run = trio.lowlevel.start_guest_run

    def start(*arguments, run_sync_soon_not_threadsafe, **options):
        schedule = partial(loop.schedule_trio, run_sync_soon_not_threadsafe)
        options |= {"clock": loop, "instruments": instruments}
        start_guest_run(*arguments, run_sync_soon_not_threadsafe=schedule, **options)

    try:
        with patch.object(trio.lowlevel, "start_guest_run", start):
            result = loop.run_until_complete(main())
        assert not asyncio.all_tasks(loop), f"These were left: {asyncio.all_tasks(loop)}"
        assert not trio.lowlevel.in_trio_run(), "trio is still running."
    except RuntimeError:
        if loop.hang:
            raise loop.hang from None
        raise
    finally:
        loop.close()
    for complaint in complaints:
        raise AssertionError(complaint) from complaint.get("exception")
    return result
