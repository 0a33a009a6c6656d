"""Asking whether a call may run, and holding the requests that a person answers later."""

import copy
from collections.abc import Callable
from typing import Any, Literal

import attrs
import trio

from retinue.actors.mailbox import Job
from retinue.actors.root import Root
from retinue.actors.supervision import Tree, stalled_jobs
from retinue.actors.tasks import Signal
from retinue.actors.user_code import call_back
from retinue.agents.journal import request_id
from retinue.agents.turn import ActiveTurn
from retinue.messages.events import ApprovalRequested
from retinue.messages.parts import ToolCall
from retinue.messages.tools import ApprovalRequest, Approver, Decision, Deny


async def ask_approval(
    turn: ActiveTurn, call: ToolCall, approver: Approver = "operator"
) -> Literal[True] | Deny:
    """The nearest approver's decision. Anything but `True` is a denial."""
    job, approving = turn.job, turn.approving
    if approving is None:
        return Deny("it needs approval, and there is no approver.")
    data = copy.deepcopy((call.arguments, turn.context.context))  # No edit may change the call.
    request = ApprovalRequest(request_id(call.id), job.path, call.name, *data, approver)
    return await _decision(turn, request, approving.work.hooks.approve, approving.cell.root)


async def rejoin_approval(turn: ActiveTurn, request: ApprovalRequest) -> Literal[True] | Deny:
    """A stored request is decided in the store, whichever approver today's code has."""
    return await _decision(turn, request, "defer", turn.job.cell.root)


async def _decision(
    turn: ActiveTurn, request: ApprovalRequest, approve: Any, root: Root
) -> Literal[True] | Deny:
    withdrawn = _watch_for_abort(turn.job)
    if approve == "defer":
        decision = await root.service(Approvals).wait(request, turn)
    else:
        decision = await call_back(approve, request)
    await trio.lowlevel.checkpoint_if_cancelled()
    if withdrawn():
        return Deny("the request was withdrawn.")
    return decision if decision is True or isinstance(decision, Deny) else Deny()


def _watch_for_abort(job: Job) -> Callable[[], bool]:
    """A test of whether this job or one above was since cancelled, which may not show yet."""
    scopes = [link.scope for link in job.lineage() if link.scope and not link.scope.cancel_called]
    return lambda: any(scope.cancel_called for scope in scopes)


@attrs.define
class _Waiting:
    request: ApprovalRequest
    withdrawn: Callable[[], bool]
    is_stored: bool
    signal: Signal = attrs.Factory(Signal)  # It empties once decided or cancelled.
    decision: Decision = False


class Approvals:
    """A supervisor's service: its deferred requests."""

    def __init__(self) -> None:
        self._waiting: dict[str, _Waiting] = {}
        self._tasks: dict[trio.lowlevel.Task, _Waiting] = {}
        self._arrived = Signal()

    async def wait(self, request: ApprovalRequest, turn: ActiveTurn) -> Decision:
        journal = turn.journal
        waiting = _Waiting(request, _watch_for_abort(turn.job), journal.is_stored)
        task = trio.lowlevel.current_task()
        try:
            if (decision := await journal.store_request(request)) is not None:
                return decision
            self._waiting[request.id] = self._tasks[task] = waiting
            self._arrived.notify()
            turn.job.emit(ApprovalRequested(turn.job.path, turn.job.call_id, request))
            with journal.idling():
                await waiting.signal.wait()
            return waiting.decision
        finally:
            self._waiting.pop(request.id, None)
            self._tasks.pop(task, None)
            journal.withdraw(request)

    def requests(self) -> list[ApprovalRequest]:
        """The requests that are not in the store. A stored one is listed and decided there."""
        return [
            each.request for each in self._waiting.values() if each.signal and not each.is_stored
        ]

    def decide(self, id: str, decision: Decision) -> bool:
        return (
            id in self._waiting and not self._waiting[id].is_stored and self.resolve(id, decision)
        )

    def resolve(self, id: str, decision: Decision) -> bool:
        """Give a decision to the call that waits for it, stored or not, and say if one did."""
        waiting = self._waiting.get(id)
        if waiting is None or not waiting.signal:
            return False
        waiting.decision = decision
        waiting.signal.notify()
        return not waiting.withdrawn()

    def __contains__(self, task: object) -> bool:
        """Whether the task waits for a decision."""
        return task in self._tasks and task in self._tasks[task].signal

    async def abort_stalled(self, root: Tree) -> None:
        """While the supervisor drains, end the work that only waits for a person."""
        pause = 0.0
        while True:
            while not self._waiting:
                await self._arrived.wait()
            await trio.sleep(pause)
            jobs = stalled_jobs(root.needs(), self)
            for job in jobs:
                job.abort("the supervisor shut down while an approval was waiting")
            pause = 0.0 if jobs else min(1.0, 2 * pause + 0.001)
