"""When a worker has the store fire its timers. The store keeps them, and says what is due."""

import math
from collections.abc import Callable

import trio

from retinue.stores.ops import Fire
from retinue.stores.store import Call, Link

_SHORTEST_PAUSE = 0.001  # Another process may have locked all that is due.


class Timers:
    """It looks every `poll` seconds, since the timers that other processes set send no notice."""

    def __init__(self, link: Link, poll: float, nudge: Callable[[], None]) -> None:
        self._next_at = -math.inf if poll < math.inf else math.inf
        self._link = link
        self._poll = poll
        self._nudge = nudge
        self._is_firing = False

    def expect(self, seconds: float) -> None:
        """This process has given the store a timer."""
        if (at := trio.current_time() + seconds) < self._next_at:
            self._next_at = at
            self._nudge()

    @property
    def wake_at(self) -> float:
        """When to call `fire_if_due` again, unless there is a nudge before."""
        return math.inf if self._is_firing else self._next_at

    def fire_if_due(self) -> None:
        if self._link.is_closed:  # A shutdown has given up on the store.
            self._next_at = math.inf
        elif not self._is_firing and (now := trio.current_time()) >= self._next_at:
            self._is_firing, self._next_at = True, now + self._poll
            self._link.submit(Fire(), self._fired)

    def _fired(self, call: Call[float | None]) -> None:
        self._is_firing = False
        if call.answer is not None:
            self.expect(max(call.answer, _SHORTEST_PAUSE))
        if self._poll == math.inf or self._next_at <= trio.current_time():
            self._nudge()
