"""How any process reaches a hosted agent."""

from __future__ import annotations

import os
from collections.abc import Iterable
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, final, overload

from msgspec.structs import replace
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from retinue.actors.caller import current_caller
from retinue.actors.handle import Handle
from retinue.actors.traces import trace_headers
from retinue.agents.output import Output
from retinue.agents.peer import Addressee
from retinue.agents.results import Result
from retinue.agents.sends import Send, SendOptions, make_send, valid_history
from retinue.checks import check_type, invalid
from retinue.durable import names
from retinue.durable.asker import Asker
from retinue.durable.controls import abort_outcome
from retinue.durable.formats import Order, ResetOrder, Steer, Stop, TurnOrder, encode
from retinue.durable.outputs import name_of
from retinue.durable.remote import RemoteJob
from retinue.durable.steering import turn_for
from retinue.messages.parts import Message
from retinue.stores import ops

if TYPE_CHECKING:
    from retinue.durable.hosting import Hosting

T = TypeVar("T")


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

        A second send with the same `key` gives a handle to the first. It runs nothing, unless the
        first met a passing failure of the model before any tool call.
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
        self._hosting.tracker.root.check_thread()
        asker, order = Asker(caller), _order(send)
        id = None if key is not None else await asker.id_for(self._agent, order, self._hosting.link)
        job = self._job(send.output, key, id)
        job.asker = asker
        if (known := asker.answer_to(job.id)) and known.outcome:
            job.finish(known.state, known.outcome)
            await checkpoint()
            return job.outcome()
        return await self._own(job, asker.bequeath(order))

    async def steer(self, text: str, *, interrupt: bool = False) -> Handle[Result[Any]]:
        """Add `text` to the running turn and return its handle, or else `send` it.

        It waits until a worker has given the text to that turn, or the turn has ended.
        """
        check_type("text", text, str)
        await checkpoint_if_cancelled()
        job = self._job()
        control = ops.Control(job.id, encode(Steer(text, bool(interrupt))))
        self._post(job, _order(make_send(text, None)), bounded=False, control=control)
        return Handle(await turn_for(job, self._hosting.tracker))

    async def stop(self) -> bool:
        """End the running turn once its current tool batch is done. `False` if none is running."""
        tell = ops.Tell(self._agent, ops.Control("stop", encode(Stop())))
        return await self._hosting.link.do(tell) is not None

    async def clear(self, reason: object = None) -> int:
        """Abort every unsettled send that was accepted before now, and return how many."""
        abort = ops.Abort(self._agent, None, abort_outcome(reason))
        return len(await self._hosting.link.do(abort))

    async def history(self) -> tuple[Message, ...]:
        """The stored history, which is valid at every moment."""
        return tuple((await self._hosting.conversation(self._agent)).messages)

    async def reset(self, history: Iterable[Message] = ()) -> None:
        """Replace the history, after the turns that are already in the inbox."""
        await self._own(self._job(), ResetOrder(valid_history(history)))

    async def delete(self) -> None:
        """Abort its sends, and remove its history, handles and keys from the store."""
        await self._hosting.delete(self._agent)

    def _job(
        self, output: Output | None = None, key: str | None = None, id: str | None = None
    ) -> RemoteJob:
        self._hosting.tracker.root.check_thread()
        if key is not None:
            id = names.handle_for(self._agent, key)
        job = RemoteJob(self._hosting.tracker, id or os.urandom(12).hex(), self._agent, output)
        job.is_keyed, job.may_be_old = key is not None, id is not None
        return job

    @enable_ki_protection
    def _post(
        self,
        job: RemoteJob,
        order: Order,
        *,
        bounded: bool = True,
        waiter: ops.Edge | None = None,
        control: ops.Control | None = None,
    ) -> None:
        kind = names.kind_of(self._agent)
        self._hosting.check_reachable(kind)
        hosted = self._hosting.worker.kinds.get(kind)
        if hosted and hosted.place and isinstance(order, TurnOrder):
            order, kind = replace(order, place=hosted.place), hosted.queue_of(hosted.place)
        limit = self._hosting.link.store.max_send_mib
        if len(payload := encode(order)) > limit * 2**20:
            raise invalid(f"A send to this store may have {limit} MiB. Send less at once.")
        content = encode(order.message) if isinstance(order, TurnOrder) else b""
        fingerprint = sha256(content).hexdigest()[:32]
        op = ops.Post(
            self._agent, kind, job.id, payload, fingerprint, bounded, waiter, control, job.is_keyed
        )
        self._hosting.tracker.post(job, op)

    @enable_ki_protection
    async def _own(self, job: RemoteJob, order: Order) -> Any:
        await checkpoint_if_cancelled()
        if job.must_look_back:
            await job.look_back()
        waits = self._hosting.tracker.waits
        async with waits.edge(job, job.finished) as edge:
            self._post(job, order, bounded=False, waiter=edge)
            await waits.own(job)
        return job.outcome()


def _order(send: Send) -> TurnOrder:
    schema = send.output.source if send.output else None
    nonce = os.urandom(4).hex()
    given = send.context, send.budget, send.options
    return TurnOrder(
        nonce, send.message, schema, *given, trace=trace_headers(), wants_text=send.wants_text,
        type_name=name_of(send.output.kind) if send.output else None,
    )  # fmt: skip
