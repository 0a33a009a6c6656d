"""Whether a turn can leave memory with nothing lost, and what must then wake it."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Protocol

import trio
from trio.lowlevel import Task

from retinue.actors.mailbox import Job
from retinue.actors.supervision import stalled_jobs
from retinue.durable.journal import Rest
from retinue.stores.ops import Park

_SHORTEST_SECONDS = 2.0

_MOST_RESTING = 50


def parking_for(job: Job, rests: Mapping[Task, Rest], heard: list[str]) -> Park | None:
    """`None` unless all that is left of the job is these `rests`."""
    asleep = {task: rest for task, rest in rests.items() if task in rest.until}
    if job.aborted or not asleep or not stalled_jobs([job.cell], asleep):
        return None
    scopes = [each.scope for rest in asleep.values() for each in rest.job.lineage() if each.scope]
    if any(scope.cancel_called for scope in scopes):
        return None
    left = min(scope.deadline for scope in scopes) - trio.current_time()
    sends = [rest.send for rest in asleep.values() if rest.send]
    if not all(send.is_accepted for send in sends):  # The store may yet refuse it as a deadlock.
        return None
    awaited = [(send.id, send.position) for send in sends]
    return Park(heard, awaited, None if left == math.inf else max(0.0, left))


def is_worth_parking(park: Park | None) -> bool:
    return park is not None and (park.seconds is None or park.seconds >= _SHORTEST_SECONDS)


class Parkable(Protocol):
    def park(self) -> None: ...


class Crowd:
    """The turns that have come to rest in a worker. Past a few, the first are parked at once.

    They have no slots, so nothing else bounds them. A burst of them would take memory that Python
    does not give back.
    """

    def __init__(self) -> None:
        self._turns: OrderedDict[Parkable, None] = OrderedDict()

    def join(self, turn: Parkable) -> None:
        self._turns[turn] = None
        self._turns.move_to_end(turn)
        if len(self._turns) > _MOST_RESTING:
            self._turns.popitem(last=False)[0].park()

    def leave(self, turn: Parkable) -> None:
        self._turns.pop(turn, None)
