"""Which turn takes a steer that is sent to an address."""

import trio
from trio.lowlevel import enable_ki_protection

from retinue.actors.tasks import start_task
from retinue.durable.formats import Done
from retinue.durable.handles import RemoteJob, Tracker
from retinue.errors import leaves


async def turn_for(steer: RemoteJob, tracker: Tracker) -> RemoteJob:
    """The turn that takes a steer, or else the steer's own send.

    A steer is stored twice: as a control to the running turn, and as a queued send, in case that
    turn ends first. A turn that does read the control settles the send in the same write.
    """
    await steer.accepted()
    if steer.offered_to is None:
        return steer
    turn = await tracker.find(steer.offered_to, tracker.output_of(steer.offered_to))
    await _either_settled(steer, turn)
    await tracker.refresh(steer)  # News of the turn's end can overtake news of the steer.
    was_taken = steer.state == "done" and isinstance(steer.outcome(), Done)
    will_be_taken = (turn.state, steer.state) == ("running", "queued")  # We shut down first.
    return turn if was_taken or will_be_taken else steer


@enable_ki_protection
async def _either_settled(*jobs: RemoteJob) -> None:
    async def watch(job: RemoteJob) -> None:
        while not job.settled:
            await job.finished.wait()
        nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            for job in jobs:
                start_task(nursery, watch, job)
    except BaseExceptionGroup as group:
        raise leaves(group)[0] from None  # Ctrl-C comes out as itself.
