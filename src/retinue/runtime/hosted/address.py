"""How any process reaches a hosted agent."""

from __future__ import annotations

import os
from collections.abc import Iterable
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, final, overload

import msgspec
import trio
from trio.lowlevel import checkpoint_if_cancelled

from retinue.actors.caller import current_caller
from retinue.actors.handle import Handle
from retinue.actors.waits import Wait
from retinue.agents.peer import Addressee
from retinue.agents.results import Result
from retinue.agents.sends import Send, SendOptions, make_send, valid_history
from retinue.checks import check_type, invalid
from retinue.messages.parts import Message
from retinue.runtime.hosted import names
from retinue.runtime.hosted.asker import Asker, journal_above
from retinue.runtime.hosted.controls import abort_outcome
from retinue.runtime.hosted.formats import Done, Order, ResetOrder, Steer, Stop, TurnOrder, encode
from retinue.runtime.hosted.remote import RemoteJob
from retinue.runtime.hosted.residents import Resident
from retinue.stores import ops

if TYPE_CHECKING:
    from retinue.runtime.hosted.hosting import Hosting

T = TypeVar("T")

MAX_SEND_BYTES = 200 * 2**20


class KeyedOptions(SendOptions, total=False):
    key: str | None


@final
class Address(Addressee):
    """One conversation of a hosted kind, wherever it runs. `Supervisor.address` makes one."""

    def __init__(self, hosting: Hosting, kind: str, id: str) -> None:
        self._agent = names.agent_name(kind, id)
        self._hosting = hosting
        self.kind = kind
        self.id = id

    def __repr__(self) -> str:
        return f"<Address {self._agent}>"

    @overload
    def send(
        self, input: object, *, output: None = None, **options: Unpack[KeyedOptions]
    ) -> Handle[Result[str]]: ...
    @overload
    def send(
        self, input: object, *, output: type[T], **options: Unpack[KeyedOptions]
    ) -> Handle[Result[T]]: ...
    @overload
    def send(
        self, input: object, *, output: object, **options: Unpack[KeyedOptions]
    ) -> Handle[Result[Any]]: ...
    def send(
        self, input: object, *, output: object = None, key: str | None = None, **options: Any
    ) -> Handle[Result[Any]]:
        """Like an agent's `send`. It survives a crash once `handle.accepted()` has returned.

        A second send with the same `key` gives a handle to the first, and runs nothing.
        """
        send = make_send(input, output, **options)
        job = self._job(send, key)
        self._post(job, _order(send))
        return Handle(job)

    @overload
    async def ask(
        self, input: object, *, output: None = None, **options: Unpack[KeyedOptions]
    ) -> Result[str]: ...
    @overload
    async def ask(
        self, input: object, *, output: type[T], **options: Unpack[KeyedOptions]
    ) -> Result[T]: ...
    @overload
    async def ask(
        self, input: object, *, output: object, **options: Unpack[KeyedOptions]
    ) -> Result[Any]: ...
    async def ask(
        self, input: object, *, output: object = None, key: str | None = None, **options: Any
    ) -> Any:
        """`send` and wait. Cancelling the caller aborts the turn, and waits until it unwinds."""
        send = make_send(input, output, **options)
        job, order = self._job(send, key), _order(send)
        if caller := current_caller():
            job.asker = Asker(caller)
            order = _on_behalf(order, job.asker)
            journal = journal_above(caller.job)
            if journal and key is None and (derived := caller.next_id()):
                job.id = f"{derived}-{journal.nonce}"  # so that a resumed call finds it again
        return await self._own(job, order)

    async def steer(self, text: str, *, interrupt: bool = False) -> Handle[Result[Any]]:
        """Add `text` to the running turn and return its handle, or else `send` it."""
        check_type("text", text, str)
        await checkpoint_if_cancelled()
        send = make_send(text, None)
        job = self._job(send)
        control = ops.Control(job.id, encode(Steer(text, bool(interrupt))))
        self._post(job, _order(send), control=control)
        await job.accepted()
        if job.steered is None:
            return Handle(job)
        # It is also queued as a send, in case the turn ends before it has read the control.
        turn = await self._hosting.find(job.steered, None)
        job.finished = turn.finished  # so that either wakes us
        while not (job.settled or turn.settled):
            await turn.finished.wait()
        is_taken = job.state == "done" and isinstance(job.outcome(), Done)
        return Handle(turn if is_taken else job)

    async def stop(self) -> bool:
        """End the running turn once its current tool batch is done. `False` if none is running."""
        tell = ops.Tell(self._agent, ops.Control("stop", encode(Stop())))
        return await self._hosting.link.do(tell) is not None

    async def clear(self, reason: object = None) -> int:
        """Abort every unsettled send that was accepted before now, and return how many."""
        return len(await self._abort_all(reason))

    async def history(self) -> tuple[Message, ...]:
        """The stored history, which is valid at every moment."""
        journal = await self._hosting.link.do(ops.ReadJournal(self._agent))
        resident = Resident(self._agent, journal.generation)
        resident.catch_up(journal.entries)
        return tuple(resident.conversation.messages)

    async def reset(self, history: Iterable[Message] = ()) -> None:
        """Replace the history, after the turns that are already in the inbox."""
        await self._own(self._job(None), ResetOrder(valid_history(history)))

    async def delete(self) -> None:
        """Abort its sends, and remove its history, handles and keys from the store."""
        for handle in (await self._abort_all("the conversation was deleted"))[:1]:
            with trio.move_on_after(self._hosting.link.store.timing.lease):
                oldest = await self._hosting.find(handle, None)  # which may be running
                while not oldest.settled:
                    await oldest.wait(oldest.finished)
        await self._hosting.link.do(ops.Delete(self._agent))
        self._hosting.worker.residents.evict(self._agent)

    async def _abort_all(self, reason: object) -> list[str]:
        return await self._hosting.link.do(ops.Abort(self._agent, None, abort_outcome(reason)))

    def _job(self, send: Send | None, key: str | None = None) -> RemoteJob:
        id = os.urandom(12).hex() if key is None else names.handle_for(self._agent, key)
        return RemoteJob(self._hosting.tracker, id, self._agent, send.output if send else None)

    def _post(self, job: RemoteJob, order: Order, **more: Any) -> None:
        kind = self._agent.partition("/")[0]
        self._hosting.check_reachable(kind)
        if len(payload := encode(order)) > MAX_SEND_BYTES:
            raise invalid(f"A stored send may have {MAX_SEND_BYTES >> 20} MiB. Send less at once.")
        content = encode(order.message) if isinstance(order, TurnOrder) else b""
        op = ops.Post(self._agent, kind, job.id, payload, sha256(content).hexdigest()[:32], **more)
        self._hosting.tracker.post(job, op)

    async def _own(self, job: RemoteJob, order: Order) -> Any:
        await checkpoint_if_cancelled()
        journal = journal_above(caller.job) if (caller := current_caller()) else None
        with Wait(job, job.finished), self._hosting.tracker.edge() as edge:
            self._post(job, order, bounded=False, waiter=edge)
            try:
                await job.finished.wait()
            except BaseException:
                if not (journal and journal.detached):  # a suspended turn will come back for it
                    await self._hosting.withdraw(job)
                raise
        return job.outcome()


def _order(send: Send) -> TurnOrder:
    schema = send.output.source if send.output else None
    nonce = os.urandom(4).hex()
    return TurnOrder(nonce, send.message, schema, send.context, send.budget, send.options)


def _on_behalf(order: TurnOrder, asker: Asker) -> TurnOrder:
    caller, work = asker.caller, asker.work
    return msgspec.structs.replace(
        order,
        path=caller.job.path,
        call_id=caller.call_id or caller.job.call_id,
        context={**(work.context.context if work else {}), **(order.context or {})},
        depth_left=work.depth_left - 1 if work else None,
        allowance=asker.allowance(),
    )
