"""Whether a turn can leave memory with nothing lost, and what must then wake it."""

import math
from collections.abc import Mapping

import trio
from trio.lowlevel import Task

from retinue.actors.mailbox import Job
from retinue.actors.supervision import stalled_jobs
from retinue.durable.journal import Rest
from retinue.stores.ops import Park

# A turn is woken this long before its `Limits.timeout`, so that it meets that as a live turn does.
_AHEAD_SECONDS = 2.0
_SHORTEST_SECONDS = 2.0


def parking_for(job: Job, rests: Mapping[Task, Rest], heard: list[str]) -> Park | None:
    """`None` unless all that is left of the job is these `rests`."""
    asleep = {task: rest for task, rest in rests.items() if task in rest.until}
    if job.aborted or not asleep or not stalled_jobs([job.cell], asleep):
        return None
    scopes = [each.scope for rest in asleep.values() for each in rest.job.lineage() if each.scope]
    if any(scope.cancel_called for scope in scopes):
        return None
    left = min(scope.deadline for scope in scopes) - trio.current_time() - _AHEAD_SECONDS
    sends = [rest.send for rest in asleep.values() if rest.send]
    awaited = [(send.id, send.position) for send in sends]
    return Park(heard, awaited, None if left == math.inf else max(0.0, left))


def is_worth_parking(park: Park | None) -> bool:
    return park is not None and (park.seconds is None or park.seconds >= _SHORTEST_SECONDS)
