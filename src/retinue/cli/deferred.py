"""Answering the approvals that wait in a store, whichever process is running their turns."""

from collections.abc import Awaitable, Callable

import attrs
import trio

from retinue import ApprovalRequest, Supervisor
from retinue.messages.approvals import Decision

_POLL_SECONDS = 1.0


@attrs.define
class Deferred:
    _supervisor: Supervisor
    _is_ours: Callable[[ApprovalRequest], bool]
    _ask: Callable[[ApprovalRequest], Awaitable[Decision]]
    _nudged: trio.Event = attrs.field(factory=trio.Event, init=False)

    def nudge(self) -> None:
        """Look now. It is only a hint: an earlier turn, left by a crash, may be the one to ask."""
        self._nudged.set()

    async def answer_all(self) -> None:
        """Until cancelled."""
        while True:
            self._nudged = trio.Event()
            if waiting := await self._waiting():
                await self._answer(waiting[0])
            else:
                with trio.move_on_after(_POLL_SECONDS):
                    await self._nudged.wait()

    async def _answer(self, request: ApprovalRequest) -> None:
        async def until_withdrawn() -> None:
            await trio.sleep(_POLL_SECONDS)
            while request in await self._waiting():
                await trio.sleep(_POLL_SECONDS)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(until_withdrawn)
            await self._supervisor.decide(request.id, await self._ask(request))
            nursery.cancel_scope.cancel()

    async def _waiting(self) -> list[ApprovalRequest]:
        return list(filter(self._is_ours, await self._supervisor.approvals()))
