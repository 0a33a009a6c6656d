"""When an attempt may start: the wait after a failure, and the gate that all attempts pass."""

import math
import random
from typing import Self

import attrs
import trio
from msgspec.structs import replace

from retinue.messages.failures import ModelFailure
from retinue.messages.secrets import redact
from retinue.messages.text import from_json, to_json

FIRST_BACKOFF = 0.5
MAX_BACKOFF = 8.0
MAX_RETRY_AFTER = 120.0
MAX_MESSAGE = 2000

# Workers that all seed the global generator must still get different jitter.
_random = random.Random()


@attrs.frozen
class RetryableFailure:
    """An attempt failed, and another may work. `wait` is the seconds that the provider asks for."""

    failure: ModelFailure
    wait: float = 0

    @property
    def is_too_long(self) -> bool:
        """Whether the wait is so long that the request should fail now."""
        return self.wait > MAX_RETRY_AFTER

    def delay(self, retried: int) -> float:
        """Return the seconds until the next attempt, if `retried` retries have been made."""
        least = self.wait or min(FIRST_BACKOFF * 2.0 ** min(retried, 16), MAX_BACKOFF)
        return least + _jitter(least)

    def as_failure(self) -> ModelFailure:
        """Return the failure as users see it."""
        failure = redacted(self.failure)
        message = failure.message
        if self.is_too_long:
            message += f" (Not retried: the provider asks for a wait of {self.wait:.0f} seconds.)"
        return replace(failure, message=message, retryable=True)


def redacted(failure: ModelFailure) -> ModelFailure:
    """Return the failure without any key that the server echoed, and with a short message."""
    try:
        raw = from_json(redact(to_json(failure.raw)))
    except ValueError:
        raw = None
    kind = failure.type and redact(failure.type)
    return replace(failure, message=redact(failure.message)[:MAX_MESSAGE], type=kind, raw=raw)


class Gate:
    """An attempt enters once it has one of `slots` slots and the provider's wait is over."""

    def __init__(self, slots: int | None) -> None:
        self._slots = None if slots is None else trio.Semaphore(slots)
        self._opens_at = -math.inf
        self._closed_for = 0.0

    def close_for(self, seconds: float) -> None:
        """Let no attempt start for this long. Those in flight go on."""
        opens_at = trio.current_time() + seconds
        if seconds and opens_at > self._opens_at:
            self._opens_at, self._closed_for = opens_at, seconds

    async def __aenter__(self) -> Self:
        if self._slots is not None:
            await self._slots.acquire()
        try:
            while trio.current_time() < self._opens_at:
                await trio.sleep_until(self._opens_at + _jitter(self._closed_for))
        except BaseException:
            self._release()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        if self._slots is not None:
            self._slots.release()


def _jitter(seconds: float) -> float:
    """Return a random addition to a wait, so that those who waited together do not return so."""
    return _random.uniform(0, seconds / 4)
