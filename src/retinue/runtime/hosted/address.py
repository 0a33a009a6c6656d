"""How any process reaches a hosted agent."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, final, overload

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from retinue.actors.caller import current_caller
from retinue.actors.handle import Handle
from retinue.agents.output import Output
from retinue.agents.peer import Addressee
from retinue.agents.results import Result
from retinue.agents.sends import Send, SendOptions, make_send, valid_history
from retinue.agents.state import Conversation
from retinue.checks import check_type, invalid
from retinue.errors import RetinueError
from retinue.messages.parts import Message
from retinue.runtime.hosted import names
from retinue.runtime.hosted.asker import Asker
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
        return f"<Address {names.readable(self._agent)}>"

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
        job = self._job(send.output, key)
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
        if (caller := current_caller()) is None:
            return await self._own(self._job(send.output, key), _order(send))
        asker = Asker(caller)
        job = self._job(send.output, key, asker)
        return await self._own(job, asker.bequeath(_order(send)))

    async def steer(self, text: str, *, interrupt: bool = False) -> Handle[Result[Any]]:
        """Add `text` to the running turn and return its handle, or else `send` it."""
        check_type("text", text, str)
        await checkpoint_if_cancelled()
        # The text is both a control and a queued send, since the turn may end before it reads the
        # control. A turn that does read it settles the send in the same write.
        job = self._job()
        control = ops.Control(job.id, encode(Steer(text, bool(interrupt))))
        self._post(job, _order(make_send(text, None)), control=control)
        await job.accepted()
        return Handle(await self._taker(job) or job)

    async def _taker(self, steer: RemoteJob) -> RemoteJob | None:
        """The turn that takes a steer, if any does."""
        if steer.offered_to is None:
            return None
        tracker = self._hosting.tracker
        turn = await tracker.find(steer.offered_to, tracker.output_of(steer.offered_to))
        await _either_settled(steer, turn)
        await tracker.refresh(steer)  # news of the turn's end can overtake news of the steer
        return turn if steer.state == "done" and isinstance(steer.outcome(), Done) else None

    async def stop(self) -> bool:
        """End the running turn once its current tool batch is done. `False` if none is running."""
        tell = ops.Tell(self._agent, ops.Control("stop", encode(Stop())))
        return await self._hosting.link.do(tell) is not None

    async def clear(self, reason: object = None) -> int:
        """Abort every unsettled send that was accepted before now, and return how many."""
        return len(await self._abort_all(reason))

    async def history(self) -> tuple[Message, ...]:
        """The stored history, which is valid at every moment."""
        return tuple((await self._conversation()).messages)

    async def reset(self, history: Iterable[Message] = ()) -> None:
        """Replace the history, after the turns that are already in the inbox."""
        await self._own(self._job(), ResetOrder(valid_history(history)))

    async def delete(self) -> None:
        """Abort its sends, and remove its history, handles and keys from the store."""
        aborted = await self._abort_all("the conversation was deleted")
        # What runs gets time to unwind: the oldest send, or a turn that was aborted before.
        with suppress(RetinueError), trio.move_on_after(self._hosting.link.store.timing.lease):
            turn_id = (await self._conversation()).turn_id
            for id in filter(None, [turn_id, *aborted[:1]]):
                await (await self._hosting.tracker.find(id, None)).wait_until_settled()
        await self._hosting.link.do(ops.Delete(self._agent))
        self._hosting.worker.residents.evict(self._agent)

    async def _conversation(self) -> Conversation:
        journal = await self._hosting.link.do(ops.ReadJournal(self._agent))
        resident = Resident(self._agent, journal.generation)
        resident.catch_up(journal.entries)
        return resident.conversation

    async def _abort_all(self, reason: object) -> list[str]:
        return await self._hosting.link.do(ops.Abort(self._agent, None, abort_outcome(reason)))

    def _job(
        self, output: Output | None = None, key: str | None = None, asker: Asker | None = None
    ) -> RemoteJob:
        if key is not None:
            id = names.handle_for(self._agent, key)
        else:
            id = (asker and asker.next_id()) or os.urandom(12).hex()
        job = RemoteJob(self._hosting.tracker, id, self._agent, output)
        job.is_keyed, job.asker = key is not None, asker
        return job

    @enable_ki_protection
    def _post(self, job: RemoteJob, order: Order, **more: Any) -> None:
        kind = names.kind_of(self._agent)
        self._hosting.check_reachable(kind)
        if len(payload := encode(order)) > MAX_SEND_BYTES:
            raise invalid(f"A stored send may have {MAX_SEND_BYTES >> 20} MiB. Send less at once.")
        content = encode(order.message) if isinstance(order, TurnOrder) else b""
        op = ops.Post(self._agent, kind, job.id, payload, sha256(content).hexdigest()[:32], **more)
        self._hosting.tracker.post(job, op)

    @enable_ki_protection
    async def _own(self, job: RemoteJob, order: Order) -> Any:
        await checkpoint_if_cancelled()
        waits = self._hosting.tracker.waits
        async with waits.edge(job, job.finished) as edge:
            self._post(job, order, bounded=False, waiter=edge)
            await waits.own(job)
        return job.outcome()


def _order(send: Send) -> TurnOrder:
    schema = send.output.source if send.output else None
    nonce = os.urandom(4).hex()
    return TurnOrder(nonce, send.message, schema, send.context, send.budget, send.options)


async def _either_settled(*jobs: RemoteJob) -> None:
    async def watch(job: RemoteJob) -> None:
        while not job.settled:
            await job.finished.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for job in jobs:
            nursery.start_soon(watch, job)
