"""The routes under /agents: one conversation of a hosted kind."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import attrs
import msgspec
import trio
from msgspec import UNSET, UnsetType

from retinue.actors.handle import Handle
from retinue.actors.job import JobState
from retinue.actors.node import TreeNode
from retinue.agents.results import Err, Ok
from retinue.durable.formats import AnyEvent, encode_event
from retinue.durable.names import MAX_LENGTH
from retinue.durable.numbered import NumberedEvents
from retinue.errors import NotRunningError, RetinueError
from retinue.messages.approvals import ApprovalRequest, Deny
from retinue.messages.parts import Message
from retinue.serve.operations import FULL_INBOX, UNKNOWN_KIND, Call, Operation, Parameter
from retinue.serve.output_limits import check_cost
from retinue.serve.responses import EVENT_STREAM, Error, EventStream, checking, frame, not_found
from retinue.stores import link, ops

STEER_TIMEOUT = 30.0


class Send(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`input` is text, or data that the model sees as JSON. `output` is a JSON Schema."""

    input: str | dict[str, Any] | list[Any]
    key: Annotated[str, msgspec.Meta(max_length=MAX_LENGTH)] | None = None
    context: dict[str, Any] | None = None
    output: dict[str, Any] | None = None


class Steer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`interrupt` cuts the current step short first."""

    text: str
    interrupt: bool = False


class Clear(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`reason` goes into the error of each aborted handle."""

    reason: str | None = None


class Accepted(msgspec.Struct, frozen=True):
    """The id to use under /handles."""

    handle: str


class Cleared(msgspec.Struct, frozen=True):
    """How many handles were aborted."""

    aborted: int


async def send(call: Call) -> Accepted:
    """Send a message. The same `key` again gives the same handle, and repeats no tool call."""
    address, body = call.address(), await call.body(Send)
    with checking("output"):  # `Send` has checked all the rest
        check_cost(body.output or {})
        handle = address.send(body.input, key=body.key, context=body.context, output=body.output)
    await handle.accepted()
    return _accepted(call, handle)


async def history(call: Call) -> tuple[Message, ...]:
    """Read the conversation's history."""
    return await call.address().history()


async def clear(call: Call) -> Cleared:
    """Abort the running turn and every queued one. The history stays."""
    address, body = call.address(), await call.body(Clear)
    return Cleared(await address.clear(body.reason))


async def steer(call: Call) -> Accepted:
    """Add text to the running turn, or send it if none is running."""
    address, body = call.address(), await call.body(Steer)
    with trio.move_on_after(STEER_TIMEOUT):
        return _accepted(call, await address.steer(body.text, interrupt=body.interrupt))
    raise RetinueError(
        f"No worker took the text within {STEER_TIMEOUT:g} seconds. It stays in the inbox for the "
        "next one, so do not send it again.",
        code="STEER_PENDING",
    )


def _accepted(call: Call, handle: Handle[Any]) -> Accepted:
    call.hosting.tracker.hold(handle.id)  # or the text that streams before its reader comes is lost
    return Accepted(handle.id)


_PATH = "/agents/{kind}/{id}"


# FOLD: The routes under /handles: one send, from its acceptance to its outcome.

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


async def events(call: Call) -> EventStream:
    """Follow a handle's events until it settles. Leaving does not cancel the turn."""
    id, after = call.segment("id"), call.parameter(_LAST_EVENT)
    # A reader that resumes has had some deltas, and cannot say which, so none is repeated for it.
    first = call.hosting.tracker.first_view(id) if after is None else None
    handle: Handle[Any] = Handle(first) if first else await call.supervisor.handle(id)
    return EventStream(_Frames(NumberedEvents(handle, after or 0)))


@attrs.frozen
class _Frames(AsyncIterator[bytes]):
    _events: NumberedEvents

    async def __anext__(self) -> bytes:
        number, event = await anext(self._events)
        return frame(encode_event(event), id=number)


_UNKNOWN = {404: "The handle has expired, or never existed."}


# FOLD: The routes about the supervisor as a whole: approvals, its tree and its health.

PROBE_INTERVAL = 1.0  # seconds for which one answer of the store serves every health check
PROBE_TIMEOUT = 2.0


class Decision(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The model is told the `reason` of a denial."""

    allow: bool
    reason: str | None = None


class Decided(msgspec.Struct, frozen=True):
    """The decision has been taken."""

    decided: Literal[True] = True


class Health(msgspec.Struct, frozen=True):
    """The supervisor is open, and its store answers."""

    ok: Literal[True] = True


class _Probe:
    """A supervisor's service. Anyone may poll, so the store is asked one thing at a time."""

    # To renew a lease that nobody holds changes nothing, and a renewal waits behind no backlog.
    _QUESTION = ops.Renew(ops.Lease(agent="", token=0, handle=""))

    def __init__(self) -> None:
        self._asked: link.Call[Any] | None = None
        self._asked_at = 0.0

    async def is_answered(self, store: link.Link) -> bool:
        asked, now = self._asked, trio.current_time()
        if asked is None or (asked.done and now >= self._asked_at + PROBE_INTERVAL):
            asked = self._asked = store.submit(self._QUESTION)
            self._asked_at = now
        with suppress(RetinueError), trio.move_on_at(self._asked_at + PROBE_TIMEOUT):
            await asked.get()
        return asked.done and asked.error is None


async def approvals(call: Call) -> list[ApprovalRequest]:
    """List the tool calls that wait for a decision, oldest first."""
    return await call.supervisor.approvals()


async def decide(call: Call) -> Decided:
    """Allow or deny a waiting tool call."""
    id, body = call.segment("id"), await call.body(Decision)
    if not await call.supervisor.decide(id, body.allow or Deny(body.reason or "")):
        raise not_found(f"No request {id!r} is waiting: it was decided, withdrawn or never made.")
    return Decided()


async def tree(call: Call) -> TreeNode:
    """Read this process's supervision tree."""
    return call.supervisor.tree()


async def health(call: Call) -> Health:
    """Check that the supervisor is open, and that its store can be reached."""
    root, hosting = call.supervisor._root, call.supervisor._hosting
    if not root.open:
        raise NotRunningError("The supervisor is not open.")
    if hosting and not await root.service(_Probe).is_answered(hosting.link):
        # The store's own error names its address, and this route needs no token.
        raise RetinueError("The store cannot be reached.", code="STORE_UNAVAILABLE")
    return Health()


OPERATIONS = [
    Operation(
        "POST",
        f"{_PATH}/messages",
        send,
        body=Send,
        reply=Accepted,
        status=202,
        refusals=UNKNOWN_KIND | FULL_INBOX | {409: "The key was used with other input."},
    ),
    Operation("GET", f"{_PATH}/messages", history, reply=list[Message], refusals=UNKNOWN_KIND),
    Operation("POST", f"{_PATH}/clear", clear, body=Clear, reply=Cleared, refusals=UNKNOWN_KIND),
    Operation(
        "POST",
        f"{_PATH}/steer",
        steer,
        body=Steer,
        reply=Accepted,
        refusals=UNKNOWN_KIND | {504: "The running turn has no worker. The text waits for one."},
    ),
    Operation("GET", "/handles/{id}", status, reply=Status, parameters=(_WAIT,), refusals=_UNKNOWN),
    Operation("DELETE", "/handles/{id}", cancel, reply=Cancelled, refusals=_UNKNOWN),
    Operation(
        "GET",
        "/handles/{id}/events",
        events,
        reply=AnyEvent,
        media_type=EVENT_STREAM,
        parameters=(_LAST_EVENT,),
        refusals=_UNKNOWN,
    ),
    Operation("GET", "/approvals", approvals, reply=list[ApprovalRequest]),
    Operation(
        "POST",
        "/approvals/{id}",
        decide,
        body=Decision,
        reply=Decided,
        refusals={404: "No such request is waiting."},
    ),
    Operation("GET", "/tree", tree, reply=TreeNode),
    Operation("GET", "/healthz", health, reply=Health, is_public=True),
]
