"""The routes under /agents: one conversation of a hosted kind."""

from typing import Annotated, Any

import msgspec
import trio

from retinue.actors.handle import Handle
from retinue.durable.names import MAX_LENGTH
from retinue.errors import RetinueError
from retinue.messages.parts import Message
from retinue.serve.operations import FULL_INBOX, UNKNOWN_KIND, Call, Operation
from retinue.serve.refusals import checking
from retinue.serve.schemas import check_cost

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
]
