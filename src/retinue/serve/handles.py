"""The routes under /handles: one send, from its acceptance to its outcome."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

import attrs
import msgspec
import trio
from msgspec import UNSET, UnsetType

from retinue.actors.handle import Handle
from retinue.actors.job import JobState
from retinue.agents.results import Err, Ok
from retinue.durable.formats import AnyEvent, encode_event
from retinue.durable.numbered import NumberedEvents
from retinue.errors import RetinueError
from retinue.serve import sse
from retinue.serve.operations import Call, Operation, Parameter
from retinue.serve.refusals import Error

MAX_WAIT = 600

_WAIT = Parameter(
    "wait",
    "query",
    Annotated[float, msgspec.Meta(ge=0, le=MAX_WAIT)],
    "Seconds to wait for the handle to settle.",
)
_LAST_EVENT = Parameter(
    "Last-Event-ID",
    "header",
    Annotated[int, msgspec.Meta(ge=0)],
    "The id of the last event received. The stream starts after it.",
)


class Status(msgspec.Struct, frozen=True):
    """A settled handle has a `result` if its turn gave one, and an `error` if it raised."""

    state: JobState
    result: Ok[Any] | Err | UnsetType = UNSET
    error: Error | UnsetType = UNSET


class Cancelled(msgspec.Struct, frozen=True):
    """`cancelled` is false if the handle had already settled."""

    cancelled: bool


async def status(call: Call) -> Status:
    """Read a handle's state, and its outcome once it has settled."""
    wait = call.parameter(_WAIT)
    handle = await call.supervisor.handle(call.segment("id"))
    with trio.move_on_after(wait or 0), suppress(RetinueError):
        await handle.result()
    if handle.state in ("queued", "running"):  # as is one that was suspended
        return Status(handle.state)
    try:
        result = await handle.result()
    except RetinueError as error:
        return Status(handle.state, error=msgspec.convert(error.to_dict(), Error))
    return Status(handle.state, result)


async def cancel(call: Call) -> Cancelled:
    """Ask to abort a handle. The first outcome that is stored wins."""
    handle = await call.supervisor.handle(call.segment("id"))
    if cancelled := handle.cancel():
        await call.supervisor.handle(handle.id)  # a read follows the write, so now it is stored
    return Cancelled(cancelled)


async def events(call: Call) -> sse.EventStream:
    """Follow a handle's events until it settles. Leaving does not cancel the turn."""
    id, after = call.segment("id"), call.parameter(_LAST_EVENT)
    # A reader that resumes has had some deltas, and cannot say which, so none is repeated for it.
    first = call.hosting.tracker.first_view(id) if after is None else None
    handle: Handle[Any] = Handle(first) if first else await call.supervisor.handle(id)
    return sse.EventStream(_Frames(NumberedEvents(handle, after or 0)))


@attrs.frozen
class _Frames(AsyncIterator[bytes]):
    _events: NumberedEvents

    async def __anext__(self) -> bytes:
        number, event = await anext(self._events)
        return sse.frame(encode_event(event), id=number)


_UNKNOWN = {404: "The handle has expired, or never existed."}

OPERATIONS = [
    Operation("GET", "/handles/{id}", status, reply=Status, parameters=(_WAIT,), refusals=_UNKNOWN),
    Operation("DELETE", "/handles/{id}", cancel, reply=Cancelled, refusals=_UNKNOWN),
    Operation(
        "GET",
        "/handles/{id}/events",
        events,
        reply=AnyEvent,
        media_type=sse.MEDIA_TYPE,
        parameters=(_LAST_EVENT,),
        refusals=_UNKNOWN,
    ),
]
