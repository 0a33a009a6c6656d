"""The routes for what turns wait for: decisions on calls, and results from outside.

The names and docstrings of the handlers and of their bodies are published in the OpenAPI document.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, UnsetType
from starlette.responses import Response

from retinue.agents.approvals import MAX_DECISION_CHARS, MAX_NAME_CHARS
from retinue.durable.answering import Filter
from retinue.messages.tools import Allow, ApprovalRequest, Deny, WaitingCall
from retinue.serve.operations import Operation, Parameter, Request
from retinue.serve.pages import Count, Name, cursor_after, place_in
from retinue.serve.responses import bad_request, json_response, not_found

_NEXT = "Next-Cursor"

_KIND = Parameter("kind", "query", Name, "Only those of conversations of this kind.")
_ID = Parameter("id", "query", Name, "Only those of this conversation. It needs `kind`.")
_TOOL = Parameter("tool", "query", Name, "Only calls of this tool.")
_LIMIT = Parameter("limit", "query", Count, "The size of the page. Without it, there is one page.")
_CURSOR = Parameter("cursor", "query", str, f"The `{_NEXT}` header of the page before.")


class Decision(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The model is told the `reason` of a denial.

    An operator may allow the call with other `arguments`, and say `by` whom it was decided.
    """

    allow: bool
    reason: Annotated[str, msgspec.Meta(max_length=MAX_DECISION_CHARS)] | None = None
    arguments: dict[str, Any] | None = None
    by: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)] | None = None


class Decided(msgspec.Struct, frozen=True):
    """The decision has been taken."""

    decided: Literal[True] = True


class Resolution(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Give the call's result as `value`, which is any JSON, or else an `error`."""

    value: Any | UnsetType = UNSET
    error: str | None = None


class Resolved(msgspec.Struct, frozen=True):
    """The result has been taken."""

    resolved: Literal[True] = True


async def approvals(request: Request) -> Response:
    """List the tool calls that wait for the caller's decision, oldest first."""
    return await _page(request, ApprovalRequest)


async def decide(request: Request) -> Decided:
    """Allow or deny a waiting tool call."""
    id, body = request.segment("id"), await request.body(Decision)
    if body.arguments is not None and not body.allow:
        raise bad_request("arguments", "A denial takes no arguments. Leave them out, or allow it.")
    yes = True if body.arguments is None else Allow(body.arguments)
    if not await request.decide(id, yes if body.allow else Deny(body.reason or ""), by=body.by):
        raise not_found(f"No request {id!r} is waiting: it was decided, withdrawn or never made.")
    return Decided()


async def waiting(request: Request) -> Response:
    """List the tool calls that wait for a result that the caller may give, oldest first."""
    return await _page(request, WaitingCall)


async def resolve(request: Request) -> Resolved:
    """Give a waiting call its result. The first one wins."""
    id, body = request.segment("id"), await request.body(Resolution)
    if body.value is UNSET and body.error is None:
        raise bad_request("value", 'Give the result as in {"value": ...}, or {"error": "..."}.')
    if not await request.resolve(id, None if body.value is UNSET else body.value, body.error):
        raise not_found(f"No call {id!r} is waiting: it was resolved, withdrawn or never made.")
    return Resolved()


async def _page(request: Request, sort: type[ApprovalRequest] | type[WaitingCall]) -> Response:
    kind, id, tool, limit, cursor = map(request.parameter, (_KIND, _ID, _TOOL, _LIMIT, _CURSOR))
    if id is not None and kind is None:
        raise bad_request("id", "An id names a conversation only with its kind. Give kind too.")
    wanted = Filter(kind, id, tool, limit and limit + 1, cursor and place_in(cursor))
    found = await request.answerable(sort, wanted)
    response = json_response(found[:limit], 200)
    if limit and len(found) > limit:
        response.headers[_NEXT] = cursor_after(found[limit - 1])
    return response


def _listing(path: str, handler: Any, response: Any) -> Operation:
    return Operation(
        "GET",
        path,
        handler,
        response=response,
        parameters=(_KIND, _ID, _TOOL, _LIMIT, _CURSOR),
        headers={_NEXT: "The `cursor` of the next page. The last page has none."},
        refusals={404: "The caller is not an operator, and the kind is not hosted for them."},
    )


OPERATIONS = [
    _listing("/approvals", approvals, list[ApprovalRequest]),
    Operation(
        "POST",
        "/approvals/{id}",
        decide,
        body=Decision,
        response=Decided,
        refusals={
            403: "The caller is not an operator, and has changed the arguments.",
            404: "No such request is waiting.",
        },
    ),
    _listing("/waiting", waiting, list[WaitingCall]),
    Operation(
        "POST",
        "/waiting/{id}",
        resolve,
        body=Resolution,
        response=Resolved,
        refusals={
            404: "No such call is waiting.",
            422: "The result has the wrong shape or size. The call still waits.",
        },
    ),
]
