"""Time limits that do not count a pause of the loop.

Code that shares the loop's thread can block it for any length of time. Meanwhile no request goes
out and no answer is read, so that time says nothing about a server. Our limits on how long others
may take therefore run on *awake time*, a clock that stands still while the loop does. The limits
that users set on their own work, such as a tool's `timeout`, run on trio's clock.

While a limit is open, one task wakes at least ten times in its length, and the time by which it
wakes late is not counted. So a pause of any length uses up at most a tenth of a limit, and a limit
runs out in the end however often the loop pauses.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

import trio
from trio.lowlevel import RunVar, enable_ki_protection, spawn_system_task

_LOOKS = 10
_ROUNDING = 1e-6  # A shorter sleep might not move a virtual clock.


class Patience:
    """Like `trio.move_on_after`, in awake time."""

    __slots__ = ("_clock", "due", "look_every", "ran_out", "scope", "seconds")

    def __init__(self, seconds: float, *, shield: bool = False) -> None:
        self.seconds = seconds
        self.scope = trio.CancelScope(shield=shield)
        self.ran_out = False
        self.due = self.look_every = math.inf
        self._clock = _clock()

    def restart(self, seconds: float) -> None:
        """Allow this long from now. Call it only while the `with` is open."""
        if not self.ran_out:
            self.seconds, self.look_every = seconds, seconds / _LOOKS
            self.due = self._clock.now() + seconds
            self._clock.follow(self)

    @enable_ki_protection
    def __enter__(self) -> Self:
        self.scope.__enter__()
        self.restart(self.seconds)
        return self

    @enable_ki_protection
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._clock.forget(self)
        return self.scope.__exit__(kind, error, traceback)


def awake_time() -> float:
    """A clock that leaves out the pauses which were noticed. See `noticing_pauses`."""
    return _clock().now()


@contextmanager
def noticing_pauses(seconds: float) -> Iterator[None]:
    """Meanwhile, a pause adds at most a tenth of `seconds` to `awake_time`."""
    clock, endless = _clock(), Patience(math.inf)
    endless.look_every = seconds / _LOOKS
    clock.follow(endless)
    try:
        yield
    finally:
        clock.forget(endless)


class _Clock:
    """The awake time of one run of trio, and the limits that are open in it."""

    def __init__(self) -> None:
        self._limits: set[Patience] = set()
        self._paused = 0.0
        self._look_at = math.inf  # This is trio's time. It is finite while the task lives.
        self._sleep = trio.CancelScope()

    def now(self) -> float:
        return min(trio.current_time(), self._look_at) - self._paused

    @enable_ki_protection
    def follow(self, limit: Patience) -> None:
        if limit.look_every == math.inf:
            self.forget(limit)
            return
        self._limits.add(limit)
        if (at := trio.current_time() + limit.look_every) < self._look_at:
            if self._look_at == math.inf:
                spawn_system_task(self._keep_looking)
            self._look_at = self._sleep.deadline = at

    def forget(self, limit: Patience) -> None:
        self._limits.discard(limit)
        if not self._limits and self._look_at < math.inf:  # The task ends with the last limit.
            self._look_at = self._sleep.deadline = min(self._look_at, trio.current_time())

    async def _keep_looking(self) -> None:
        while self._look_at < math.inf:
            with trio.CancelScope(deadline=self._look_at) as self._sleep:
                await trio.sleep_forever()
            now, awake, wait = trio.current_time(), self.now(), math.inf
            for limit in list(self._limits):
                if (left := limit.due - awake) > _ROUNDING:
                    wait = min(wait, left, limit.look_every)
                else:
                    self._limits.discard(limit)
                    limit.ran_out = True
                    limit.scope.cancel()
            self._paused, self._look_at = now - awake, now + wait


_clocks: RunVar[_Clock | None] = RunVar("retinue.awake", default=None)


def _clock() -> _Clock:
    if (clock := _clocks.get()) is None:
        _clocks.set(clock := _Clock())
    return clock
