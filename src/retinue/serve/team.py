"""The routes about the supervisor as a whole: approvals, its tree and its health."""

from typing import Literal

import msgspec

from retinue.actors.node import TreeNode
from retinue.errors import NotRunningError
from retinue.messages.approvals import ApprovalRequest, Deny
from retinue.serve.operations import Call, Operation
from retinue.serve.refusals import not_found


class Decision(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The model is told the `reason` of a denial."""

    allow: bool
    reason: str | None = None


class Decided(msgspec.Struct, frozen=True):
    """The decision has been taken."""

    decided: Literal[True] = True


class Health(msgspec.Struct, frozen=True):
    """The supervisor is open."""

    ok: Literal[True] = True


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
    """Check that the supervisor is open."""
    if not call.supervisor._root.open:
        raise NotRunningError("The supervisor is not open.")
    return Health()


OPERATIONS = [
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
