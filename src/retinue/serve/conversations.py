"""The routes that list stored conversations, and that read, rewind, fork, reset and delete one.

The names and docstrings of the handlers and of their bodies are published in the OpenAPI document.
"""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from retinue.agents.sends import valid_history
from retinue.durable.names import MAX_LENGTH
from retinue.durable.transcripts import TranscriptTurn, TurnState, TurnUsage
from retinue.errors import RetinueError
from retinue.messages.failures import Failure
from retinue.messages.parts import Message
from retinue.pauses import Patience
from retinue.serve.operations import FULL_INBOX, UNKNOWN_KIND, Access, Operation, Parameter, Request
from retinue.serve.pages import Count, Name, Page
from retinue.serve.responses import Error, checking, conflict
from retinue.stores.ops import Condition

RESET_TIMEOUT = 30.0

_USUAL_PAGE = 100

_KIND = Parameter("kind", "query", Name, "Only conversations of this kind.")
_STATE = Parameter("state", "query", Condition, "Only conversations in this state.")
_PREFIX = Parameter("prefix", "query", Name, "Only conversations whose id begins with this.")
_LIMIT = Parameter("limit", "query", Count, f"The size of the page, by default {_USUAL_PAGE}.")
_CURSOR = Parameter("cursor", "query", str, "The `next` of the page before.")
_LAST = Parameter("last", "query", Count, f"How many turns to give, by default {_USUAL_PAGE}.")
_BEFORE = Parameter("before", "query", Name, "The id of the turn that the page ends just before.")

_UNKNOWN_TURN = {404: "The kind is not hosted for this caller, or there is no such turn."}


class StoredTurn(msgspec.Struct, frozen=True):
    """`id` is that of its handle. It has the `failure` that it gave, or the `error` it raised."""

    id: str
    status: TurnState
    messages: tuple[Message, ...]
    usage: TurnUsage
    failure: Failure | None
    error: Error | None
    started_at: datetime | None
    ended_at: datetime | None


class Transcript(msgspec.Struct, frozen=True):
    """Oldest first. If it `has_earlier` turns, pass the first one's id as `before`."""

    turns: list[StoredTurn]
    has_earlier: bool


class Rewind(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`turn` is the id of the first turn to remove."""

    turn: Name


class Fork(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`id` is the copy's. With `before`, only the turns before that one are copied."""

    id: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_LENGTH)]
    before: Name | None = None


class Reset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With `if_last`, nothing changes unless that turn has ended and is still the last."""

    history: list[Message]
    if_last: Name | None = None


class Stored(msgspec.Struct, frozen=True):
    """The change is in the store."""

    ok: Literal[True] = True


async def conversations(request: Request) -> Page:
    """List stored conversations, the latest change first."""
    return await request.conversations(
        request.parameter(_KIND),
        state=request.parameter(_STATE),
        prefix=request.parameter(_PREFIX) or "",
        limit=request.parameter(_LIMIT) or _USUAL_PAGE,
        cursor=request.parameter(_CURSOR),
    )


async def turns(request: Request) -> Transcript:
    """Read the last turns of the transcript, which compaction leaves as it is."""
    address, last = request.address(), request.parameter(_LAST) or _USUAL_PAGE
    read = await request.turns(address, last=last + 1, before=request.parameter(_BEFORE))
    return Transcript([stored_turn(each.turn) for each in read[-last:]], len(read) > last)


def stored_turn(turn: TranscriptTurn) -> StoredTurn:
    failure, error = None, None
    if isinstance(turn.error, RetinueError):
        error = msgspec.convert(turn.error.to_dict(), Error)
    else:
        failure = turn.error
    times = turn.started_at, turn.ended_at
    return StoredTurn(turn.id, turn.status, turn.messages, turn.usage, failure, error, *times)


async def rewind(request: Request) -> Stored:
    """Remove a turn and all later ones. Those that have not ended are aborted first."""
    address, body = request.address(), await request.body(Rewind)
    await request.rewind(address, body.turn)
    return Stored()


async def fork(request: Request) -> Stored:
    """Copy the turns that have ended to a new id of the same kind."""
    address, body = request.address(), await request.body(Fork)
    await request.fork(address, body.id, before=body.before)
    return Stored()


async def reset(request: Request) -> Stored:
    """Replace the history and the transcript, after the turns that are already in the inbox."""
    address, body = request.address(), await request.body(Reset)
    with checking("history"):
        history = valid_history(body.history)
    with Patience(RESET_TIMEOUT):
        await address.reset(history, if_last=body.if_last)
        return Stored()
    raise conflict(
        f"The reset waited {RESET_TIMEOUT:g} seconds for the turns before it, and was withdrawn. "
        "Clear the conversation, or try again once they have ended."
    )


async def delete(request: Request) -> Stored:
    """Abort the conversation's sends, and remove all that is stored of it, if anything is."""
    await request.delete(request.address())
    return Stored()


OPERATIONS = [
    Operation(
        "GET",
        "/conversations",
        conversations,
        response=Page,
        parameters=(_KIND, _STATE, _PREFIX, _LIMIT, _CURSOR),
        refusals={404: "The caller is not an operator, and the kind is not hosted for them."},
    ),
    Operation(
        "GET",
        "/agents/{kind}/{id}/turns",
        turns,
        response=Transcript,
        parameters=(_LAST, _BEFORE),
        refusals=_UNKNOWN_TURN,
    ),
    Operation(
        "POST",
        "/agents/{kind}/{id}/rewind",
        rewind,
        body=Rewind,
        response=Stored,
        refusals=_UNKNOWN_TURN,
    ),
    Operation(
        "POST",
        "/agents/{kind}/{id}/fork",
        fork,
        body=Fork,
        response=Stored,
        status=201,
        refusals={
            403: "The conversation is too large for anyone but an operator to copy.",
            404: "The kind, the conversation or the turn is unknown.",
            409: "The new id is in use.",
        },
    ),
    # Whoever writes a history speaks for the model, its tools and its approvers.
    Operation(
        "POST",
        "/agents/{kind}/{id}/reset",
        reset,
        body=Reset,
        response=Stored,
        refusals=UNKNOWN_KIND
        | FULL_INBOX
        | {409: "`if_last` is not the last turn, or the turns in the inbox did not end in time."},
        access=Access.OPERATOR,
    ),
    Operation("DELETE", "/agents/{kind}/{id}", delete, response=Stored, refusals=UNKNOWN_KIND),
]
