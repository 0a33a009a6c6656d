"""What every request to one model passes: its concurrency limit, and the provider's pauses."""

import math
from typing import Self

import trio

from retinue.models.http.retry import spread


class Gate:
    """Held for one request alone, never while tools run, so that delegation cannot deadlock."""

    def __init__(self, limit: int | None) -> None:
        self._places = None if limit is None else trio.Semaphore(limit)
        self._opens_at = -math.inf
        self._pause = 0.0

    def pause(self, seconds: float) -> None:
        """Let no request start for this long."""
        opens_at = trio.current_time() + seconds
        if opens_at > self._opens_at:
            self._opens_at, self._pause = opens_at, seconds

    async def __aenter__(self) -> Self:
        if self._places is not None:
            await self._places.acquire()
        try:
            while trio.current_time() < self._opens_at:
                await trio.sleep_until(self._opens_at + spread(self._pause))
        except BaseException:
            self._leave()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._leave()

    def _leave(self) -> None:
        if self._places is not None:
            self._places.release()
