"""Keeping one lease. Each renewal also brings the turn's controls."""

from collections.abc import Callable

import attrs
import trio

from retinue.stores.ops import Control, Lease, Renew
from retinue.stores.store import Call, Link

# Parts of a lease's length. A turn is given up while it still has time to unwind.
_RENEW_AT = 0.2
_GIVE_UP_AT = 0.8


@attrs.define
class Tenure:
    _link: Link
    _lease: Lease
    _since: float
    """When the lease was last asked for, which is before the store began to count."""
    _on_controls: Callable[[list[Control]], None]
    _on_loss: Callable[[], None]
    _is_renewing: bool = attrs.field(default=False, init=False)
    _tended_at: float = attrs.field(factory=trio.current_time, init=False)
    was_frozen: bool = attrs.field(default=False, init=False)
    """Whether this process stood still for half a lease, which the turn may have caused."""

    def tend(self) -> None:
        """Call this at least ten times in the length of a lease."""
        now, length = trio.current_time(), self._link.store.timing.lease
        self.was_frozen |= now - self._tended_at > length / 2
        self._tended_at, used = now, (now - self._since) / length
        if used > _GIVE_UP_AT:
            self._on_loss()
        if used > _RENEW_AT and not self._is_renewing:
            self.renew()

    def renew(self) -> None:
        if not self._link.is_closed:
            self._is_renewing = True
            self._link.submit(Renew(self._lease), self._renewed)

    def _renewed(self, call: Call[list[Control] | None]) -> None:
        self._is_renewing = False
        if call.answer is not None:
            self._since = call.sent_at
            self._on_controls(call.answer)
        elif call.error is None:
            self._on_loss()
