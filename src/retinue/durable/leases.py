"""Leases: how one worker at a time has the right to run a turn.

The store gives a lease with each claim, under a token that it never gives out again, and refuses
every write that does not show the current one. Safety rests on that alone (G7): a worker that has
lost its lease can store nothing, and it starts no call that is not stored as started.

Time matters only for progress. A lease that is not renewed runs out, and then any worker may claim
the turn. So a worker renews early, and counts from when it asked, which is before the store began
to count. If the renewals do not get through, it gives the turn up while there is still time to
unwind. Each renewal also brings the turn's controls, in case a notice of them was lost.

A lease that has run out is still good until another worker claims the turn. So a pause of the loop
is no reason to give up, and only awake time counts towards that. After a pause the worker asks the
store. Until the answer comes, what is running goes on, and nothing new starts.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import trio

from retinue.actors.tasks import Signal
from retinue.errors import RetinueError
from retinue.pauses import awake_time
from retinue.stores.ops import Control, Lease, Op, Renew
from retinue.stores.store import Call, Link

R = TypeVar("R")

# These are fractions of a lease's length.
_RENEW_AT = 0.2
_GIVE_UP_AT = 0.8


class LeaseLost(Exception):
    """The store is out of reach, or has given the turn away. The next worker goes on with it."""


async def read_leased(link: Link, op: Op[R]) -> R:
    """Read what a claimed turn needs. A store that is out of reach is no fault of that turn."""
    try:
        return await link.do(op)
    except RetinueError as error:
        if error.code == "STORE_CORRUPT":
            raise
        raise LeaseLost(error.message) from None


def _ignore(*_: object) -> None:
    pass


class Renewer:
    """Keeps one lease, which the call `claim` brought."""

    def __init__(
        self,
        link: Link,
        lease: Lease,
        claim: Call[Any],
        on_controls: Callable[[list[Control]], None],
        on_loss: Callable[[], None],
    ) -> None:
        self.was_paused = False
        """Whether the loop stood still for half a lease, which the turn may have caused."""
        self._link = link
        self._lease = lease
        self._length = link.store.timing.lease
        self._since, self._since_awake = claim.sent_at, claim.sent_awake
        self._on_controls = on_controls
        self._on_loss = on_loss
        self._is_renewing = self._must_repeat = False
        self._answered = Signal()
        self._checked_at = trio.current_time()

    def renew_if_due(self) -> None:
        """Call this at least ten times in the length of a lease."""
        now = trio.current_time()
        self.was_paused |= now - self._checked_at > self._length / 2
        self._checked_at = now
        if awake_time() - self._since_awake > self._length * _GIVE_UP_AT:
            self._on_loss()
        if now - self._since > self._length * _RENEW_AT and not self._is_renewing:
            self.renew()

    async def confirm(self) -> None:
        """Wait until no other worker can have the turn. If one has, only a cancel ends the wait."""
        if self._is_in_doubt and not self._is_renewing:
            self.renew()
        while self._is_in_doubt:
            await self._answered.wait()

    @property
    def _is_in_doubt(self) -> bool:
        return trio.current_time() - self._since > self._length * _GIVE_UP_AT

    def end(self) -> None:
        """An answer that is still on its way concerns nobody."""
        self._on_controls, self._on_loss = _ignore, _ignore
        self._must_repeat = False

    def renew(self) -> None:
        """Each answer has all the controls, so a burst of them is read with one more renewal."""
        self._must_repeat = self._is_renewing
        if not (self._is_renewing or self._link.is_closed):
            self._is_renewing = True
            self._link.submit(Renew(self._lease), self._renewed)

    def _renewed(self, call: Call[list[Control] | None]) -> None:
        self._is_renewing = False
        if self._must_repeat:
            self.renew()
        if call.answer is not None:
            self._since, self._since_awake = call.sent_at, call.sent_awake
            self._on_controls(call.answer)
            self._answered.notify()
        elif call.error is None:
            self._on_loss()
