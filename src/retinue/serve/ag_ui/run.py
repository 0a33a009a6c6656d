"""One run: a turn's events, until it ends or has a question for its user."""

import math
from typing import Any

import msgspec
import trio
from starlette.types import Receive, Scope, Send

from retinue.actors.handle import Handle
from retinue.agents.results import Ok
from retinue.durable.survey import JournalTurn
from retinue.errors import AbortError, RetinueError
from retinue.messages.events import ApprovalRequested
from retinue.messages.text import to_json
from retinue.serve import sse
from retinue.serve.ag_ui import wire
from retinue.serve.ag_ui.inputs import RunAgentInput, RunMessage
from retinue.serve.ag_ui.speaker import Screen
from retinue.serve.ag_ui.thread import Thread
from retinue.serve.ag_ui.translator import Translator
from retinue.serve.ag_ui.wire import Json
from retinue.supervisor import Supervisor

GATHERING = 0.1  # seconds for the other calls of a step to ask too, so that one form has them all


class Run:
    """A response. With no `handle`, it shows the stored thread and then any turn that is open."""

    def __init__(
        self, s: Supervisor, body: RunAgentInput, thread: Thread, handle: Handle[Any] | None
    ) -> None:
        self._s = s
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._decisions = body.decisions()
        self._thread = thread
        self._handle = handle
        self._owns_turn = handle is not None or bool(self._decisions)
        self._screen = Screen(body.messages)
        self._translator: Translator | None = None
        self._sender, self._frames = trio.open_memory_channel[bytes](0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = trio.CancelScope(shield=True)  # since a client that leaves cancels all the rest
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._abort_if_left, receive, watching)
            nursery.start_soon(self._produce)
            try:
                await sse.EventStream(self._frames)(scope, receive, send)
            finally:
                watching.cancel()

    async def _abort_if_left(self, receive: Receive, watching: trio.CancelScope) -> None:
        """To hang up is the protocol's only way to say stop. A shutdown is not that.

        Nor is leaving while an operator is awaited, which may take longer than any tab stays open.
        """
        with watching:
            while (await receive())["type"] != "http.disconnect":
                pass
            is_held = self._translator is not None and self._translator.waits_for_operator
            if self._owns_turn and self._handle is not None and not is_held:
                self._handle.cancel("its client left")

    async def _produce(self) -> None:
        with self._sender:
            await self._flush(wire.typed("RUN_STARTED", protocolVersion=wire.VERSION, **self._ids))
            try:
                handle = self._handle or await self._show_thread()
                last = await self._follow(handle) if handle else self._finished("success")
                if self._screen.is_wrong:
                    await self._flush(self._snapshot(await self._thread.turns()))
            except RetinueError as error:
                last = wire.run_error(error)
            self._owns_turn = False
            await self._flush(last)

    async def _flush(self, *more: Json) -> None:
        events, self._screen.outbox = [*self._screen.outbox, *more], []
        if events:
            await self._sender.send(b"".join(sse.frame(to_json(e).encode()) for e in events))

    def _snapshot(self, turns: list[JournalTurn]) -> Json:
        return wire.typed("MESSAGES_SNAPSHOT", messages=self._thread.snapshot(turns))

    async def _show_thread(self) -> Handle[Any] | None:
        turns = await self._thread.turns()
        # The client keeps its activities unless it is told not to, and a wait may be long over.
        renewed = {"@ag-ui/client": {"authoritativeActivityTypes": [wire.APPROVAL]}}
        await self._flush(snapshot := self._snapshot(turns) | {"metadata": renewed})
        self._screen = Screen(msgspec.convert(snapshot["messages"], list[RunMessage]))
        if turns and turns[-1].handle and turns[-1].status is None:
            self._handle = await self._s.handle(turns[-1].handle)
        return self._handle

    async def _follow(self, handle: Handle[Any]) -> Json:
        """Send the turn's events, and return the one that ends the run."""
        translator = self._translator = Translator(self._screen, handle.id)
        events, taken, deadline = handle.events(), 0, math.inf
        while True:
            # A request may be answered by an event that is here already, so read those first.
            is_behind = taken < len(handle._job.events)
            if not is_behind and trio.current_time() >= deadline:
                deadline = math.inf
                if interrupts := await self._interrupts(translator):
                    return self._finished("interrupt", interrupts)
            with trio.move_on_at(math.inf if is_behind else deadline) as waiting:
                event = await anext(events, None)
            if waiting.cancelled_caught:
                continue
            if event is None:
                return await self._outcome(handle, translator)
            taken += 1
            translator.take(event)
            await self._flush()
            if isinstance(event, ApprovalRequested) and event.request.approver == "user":
                if (decision := self._decisions.get(event.request.id)) is None:
                    deadline = min(deadline, trio.current_time() + GATHERING)
                elif event.request.id in await self._open_to_user():
                    await self._s.decide(event.request.id, decision)

    async def _open_to_user(self) -> set[str]:
        """The ids of the waiting requests that are on record as ones that a user may decide."""
        return {request.id for request in await self._s.approvals() if request.approver == "user"}

    async def _interrupts(self, translator: Translator) -> list[Json]:
        """The user's requests that nobody has decided, here or elsewhere."""
        waiting = {request.id for request, _ in translator.asked.values()} - set(self._decisions)
        if waiting:
            waiting &= await self._open_to_user()
        return translator.interrupt(waiting) if waiting else []

    async def _outcome(self, handle: Handle[Any], translator: Translator) -> Json:
        usage = {"usage": wire.token_usage(handle.usage)}
        if handle.state not in ("queued", "running"):  # or else it is only suspended
            translator.close()
        try:
            result = await handle.result()
        except AbortError as error:
            why = {"message": error.to_dict()["message"]}
            return self._finished("cancelled") | usage | {"metadata": why}
        except RetinueError as error:
            return wire.run_error(error) | usage
        if not isinstance(result, Ok):
            message, code = result.error.message, f"{result.error.kind.upper()}_FAILURE"
            return wire.typed("RUN_ERROR", message=message, code=code, **usage)
        stopped = result.stopped and {"stopped": result.stopped}
        answer = wire.present(result=result.response, metadata=stopped)
        return self._finished("success") | usage | answer

    def _finished(self, outcome: str, interrupts: list[Json] | None = None) -> Json:
        return wire.typed(
            "RUN_FINISHED", outcome=wire.typed(outcome, interrupts=interrupts), **self._ids
        )
