"""A stored send's events with their numbers, for a reader that may go away and come back."""

from collections.abc import AsyncIterator
from typing import Any

from retinue.actors.handle import Handle
from retinue.durable.writer import DELTAS
from retinue.messages.events import Event


class NumberedEvents(AsyncIterator[tuple[int | None, Event]]):
    """The events that follow number `after`, which count from 1 in every process.

    A delta is not stored, so its number is `None`.
    """

    def __init__(self, handle: Handle[Any], after: int = 0) -> None:
        self._events = handle.events()
        self._after = after
        self._number = 0

    async def __anext__(self) -> tuple[int | None, Event]:
        async for event in self._events:
            is_due, is_stored = self._number >= self._after, not isinstance(event, DELTAS)
            self._number += is_stored
            if is_due:
                return self._number if is_stored else None, event
        raise StopAsyncIteration
