"""Asking whether a call may run, and holding the requests that a person answers later."""

import copy
from collections.abc import Callable
from typing import Literal

import attrs
import trio

from retinue.actors.job import Job
from retinue.actors.root import Root
from retinue.actors.signal import Signal
from retinue.actors.stalls import stalled_jobs
from retinue.agents.hooks import call_back
from retinue.agents.turn import ActiveTurn
from retinue.messages.approvals import ApprovalRequest, Decision, Deny
from retinue.messages.events import ApprovalRequested
from retinue.messages.parts import ToolCall


async def ask_approval(turn: ActiveTurn, call: ToolCall) -> Literal[True] | Deny:
    """The nearest approver's answer. Anything but `True` is a denial."""
    job, approving = turn.job, turn.approving
    if approving is None:
        return Deny("it needs approval, and there is no approver.")
    data = copy.deepcopy((call.arguments, turn.context.context))  # so that what was shown runs
    request = ApprovalRequest(f"{call.id}-approval", job.path, call.name, *data)
    approver = approving.work.agent._hooks.approve
    withdrawn = _watch_for_abort(job)
    if approver == "defer":
        decision = await approving.cell.root.service(Approvals).wait(request, turn)
    else:
        decision = await call_back(approver, request)
    await trio.lowlevel.checkpoint_if_cancelled()
    if withdrawn():
        return Deny("the request was withdrawn.")
    return decision if decision is True or isinstance(decision, Deny) else Deny()


def _watch_for_abort(job: Job | None) -> Callable[[], bool]:
    """Tells whether a job, or one above it, was cut short since. That takes time to come down."""
    scopes = []
    while job is not None:
        if job.scope is not None and not job.scope.cancel_called:
            scopes.append(job.scope)
        job = job.parent
    return lambda: any(scope.cancel_called for scope in scopes)


@attrs.define
class _Waiting:
    request: ApprovalRequest
    withdrawn: Callable[[], bool]
    signal: Signal = attrs.Factory(Signal)  # empty once the call is decided or cancelled
    decision: Decision = False


class Approvals:
    """A supervisor's service: its deferred requests."""

    def __init__(self) -> None:
        self._waiting: dict[str, _Waiting] = {}
        self._arrived = Signal()

    async def wait(self, request: ApprovalRequest, turn: ActiveTurn) -> Decision:
        waiting = self._waiting[request.id] = _Waiting(request, _watch_for_abort(turn.job))
        try:
            self._arrived.notify()
            turn.job.emit(ApprovalRequested(turn.job.path, turn.job.call_id, request))
            await waiting.signal.wait()
        finally:
            del self._waiting[request.id]
        return waiting.decision

    def requests(self) -> list[ApprovalRequest]:
        return [waiting.request for waiting in self._waiting.values() if waiting.signal]

    def decide(self, id: str, decision: Decision) -> bool:
        waiting = self._waiting.get(id)
        if waiting is None or not waiting.signal:
            return False
        waiting.decision = decision
        waiting.signal.notify()
        return not waiting.withdrawn()

    async def abort_stalled(self, root: Root) -> None:
        """While the supervisor drains, end the work that only waits for a person."""
        pause = 0.0
        while True:
            while not self._waiting:
                await self._arrived.wait()
            await trio.sleep(pause)
            parked = {task for waiting in self._waiting.values() for task in waiting.signal}
            jobs = stalled_jobs(root, parked)
            for job in jobs:
                job.abort("the supervisor shut down while an approval was waiting")
            pause = 0.0 if jobs else min(1.0, 2 * pause + 0.001)
