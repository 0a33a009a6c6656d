"""The order in which a workflow's function hears of actions that were under way together.

The function may race actions and cancel the losers, so the order of their ends decides what it
does. A replay would give it all of them at once. So in every pass these outcomes are handed over
one at a time, in the order of their records, and each once the function has had time to act on the
last. Nothing starts or goes on before that either, since it may be about to be cancelled.

An action that is alone in its flow pays nothing for this. Each item of a map has its own flow.
"""

import heapq
import itertools
from enum import IntEnum

from trio.lowlevel import checkpoint

from retinue.actors.supervision import beside_children
from retinue.actors.tasks import Signal

# An outcome reaches asyncio code, and the cancel or the next action comes back, in well under this
# many steps.
_STEPS_TO_ACT = 24


class Rank(IntEnum):
    """What goes first. A call comes last, so that a loop of them cannot keep a signal out."""

    OUTCOME = 0
    START = 1
    ARRIVAL = 2
    CALL = 3


class Order:
    def __init__(self) -> None:
        self.raced: set[str] = set()
        """The actions under way that have not been alone in their flow."""
        self._under_way: dict[str, set[str]] = {}
        self._steps_left = 0
        self._queue: list[tuple[Rank, int, int, Signal]] = []
        self._tickets = itertools.count()
        self._left_the_queue: set[int] = set()

    def enter(self, prefix: str, name: str) -> None:
        (names := self._under_way.setdefault(prefix, set())).add(name)
        if len(names) > 1:
            self.raced.update(names if len(names) == 2 else (name,))

    def leave(self, prefix: str, name: str) -> None:
        self.raced.discard(name)
        self._under_way[prefix].remove(name)
        if not self._under_way[prefix]:
            del self._under_way[prefix]

    def stir(self) -> None:
        """Something has happened that the function may act on."""
        self._steps_left = _STEPS_TO_ACT

    async def take_turns(self, rank: Rank, place: int = 0) -> None:
        """Go on after all that goes first, once the function has come to rest."""
        if not (self._queue or self._steps_left):
            return
        queue, ticket, woken = self._queue, next(self._tickets), Signal()
        heapq.heappush(queue, (rank, place, ticket, woken))
        try:
            with beside_children():
                while queue[0][2] != ticket or self._steps_left:
                    if queue[0][2] != ticket:
                        await woken.wait()
                    else:
                        self._steps_left -= 1
                        await checkpoint()
        finally:
            self._left_the_queue.add(ticket)
            while queue and queue[0][2] in self._left_the_queue:
                self._left_the_queue.remove(heapq.heappop(queue)[2])
            if queue:
                queue[0][3].notify()
