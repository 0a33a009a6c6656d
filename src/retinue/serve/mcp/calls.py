"""One tool call, which is one turn. Its caller hears the answer alone (G4)."""

import os
from hashlib import sha256
from typing import Annotated, Any

import msgspec
import trio
from mcp import types
from mcp.server.session import ServerSession
from msgspec import Meta

from retinue.actors.handle import Handle
from retinue.agents.reports import error_text
from retinue.agents.results import Result
from retinue.durable.names import MAX_LENGTH
from retinue.errors import RetinueError
from retinue.messages import events
from retinue.messages.text import from_json, to_json
from retinue.supervisor import Supervisor

_Name = Annotated[str, Meta(max_length=MAX_LENGTH)]


class Arguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    message: Annotated[str, Meta(description="What to ask or tell the agent.")]
    conversation: Annotated[
        _Name | None,
        Meta(description="From an earlier result, to go on from there. Omit it to start anew."),
    ] = None
    key: Annotated[
        _Name | None,
        Meta(description="Usually omitted. A call that repeats a key gets the first one's answer."),
    ] = None


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    response: Annotated[Any, Meta(description="The agent's answer.")]
    conversation: Annotated[str, Meta(description="Pass it to the next call to go on.")]
    stopped: Annotated[str | None, Meta(description="Why the agent stopped early.")] = None


async def call_agent(
    s: Supervisor, kind: str, given: dict[str, Any], session: ServerSession
) -> types.CallToolResult:
    try:
        arguments = msgspec.convert(given, Arguments)
    except msgspec.ValidationError as error:
        return _failure("INVALID_REQUEST", f"The arguments are not valid: {error}.")
    key = arguments.key or None  # models often write "" for what they mean to leave out
    fresh = sha256(key.encode()).digest() if key else os.urandom(12)
    conversation = arguments.conversation or f"mcp-{fresh[:12].hex()}"
    try:
        handle = s.address(kind, conversation).send(arguments.message, key=key)
        result = await _attend(handle, session)
        answer = Answer(result.unwrap(), conversation, result.stopped if result.ok else None)
    except RetinueError as error:
        return _failure(error.code, error_text(error), conversation)
    text = to_json(answer)
    return types.CallToolResult(
        content=[types.TextContent(text=text)], structured_content=from_json(text, envelope=1)
    )


async def _attend(handle: Handle[Result[Any]], session: ServerSession) -> Result[Any]:
    """Report progress until the turn ends. The call owns the turn, as an `ask` does."""
    count = 0
    try:
        async for event in handle.events():
            if news := _news(event):
                count += 1
                await session.report_progress(count, message=f"{event.path[-1]} {news}")
        return await handle.result()
    except trio.Cancelled:
        handle.cancel("its MCP call was cancelled")
        raise


def _news(event: events.Event) -> str | None:
    """Names alone, and nothing that was said."""
    match event:
        case events.TurnStarted():
            return "started"
        case events.ToolStarted(call=call):
            return f"is calling {call.name}"
        case events.ToolProgress():
            return "is making progress in a call"
        case events.ApprovalRequested(request=request):
            return f"waits for approval to call {request.tool}: {request.id}"
        case events.RequestRetried():
            return "is retrying a request"
    return None


def _failure(code: str, text: str, conversation: str | None = None) -> types.CallToolResult:
    where = f"\nconversation: {conversation}" if conversation else ""
    content = types.TextContent(text=f"{code}: {text}{where}")
    return types.CallToolResult(content=[content], is_error=True)
