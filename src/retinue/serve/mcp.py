"""The MCP server at /mcp. Each hosted kind is a tool, and each call of it is one turn.

The protocol is the SDK's, and `mcp_sessions.py` runs its transport. A caller gets the turn's answer
and notes on its progress, and never the conversation (G4).
"""

import os
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
import trio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from msgspec import Meta
from starlette.types import ASGIApp

from retinue.actors.handle import Handle
from retinue.agents.sends import Ok, Result
from retinue.agents.tool_results import error_text
from retinue.durable.names import MAX_LENGTH, unescaped
from retinue.durable.residents import Kind
from retinue.errors import FailureError, RetinueError, leaves
from retinue.messages import events
from retinue.messages.text import clean, from_json, to_json
from retinue.serve.exchange import server_is_stopping
from retinue.serve.mcp_questions import ask_in_call, can_ask, next_form
from retinue.serve.mcp_sessions import Sessions
from retinue.serve.operations import Access, Operation, Request
from retinue.supervisor import Supervisor, root_of
from retinue.tools.schema import schema_of
from retinue.tools.tool import as_tool_name


async def mcp(request: Request) -> ASGIApp:
    root = root_of(request.supervisor)
    sessions = root.service(Sessions)
    sessions.start(root, partial(_server_for, request.supervisor))
    return partial(sessions.handle, request.view.caller)


def _server_for(s: Supervisor) -> Server[Any]:
    """Each message is read as its own request's, since a caller's rights may change meanwhile."""

    def request_of(context: ServerRequestContext[Any]) -> Request:
        assert context.request is not None
        return Request(s, context.request)

    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        kinds = _kinds(request_of(context))
        return types.ListToolsResult(tools=[_tool(*each) for each in kinds.items()])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        kinds = _kinds(request := request_of(context))
        if (kind := kinds.get(params.name)) is None:
            names = ", ".join(kinds) or "none"
            message = f"There is no tool {params.name!r}. This server has: {names}."
            raise MCPError(types.INVALID_PARAMS, message)
        return await _call_agent(request, unescaped(kind.name), params, context)

    return Server(
        "retinue", version=version("retinue"), on_list_tools=list_tools, on_call_tool=call_tool
    )


def _kinds(request: Request) -> dict[str, Kind]:
    """The caller's kinds, by the names of their tools."""
    hosted = request.hosting.worker.kinds.values()
    return {
        _tool_name(kind): kind for kind in hosted if request.view.has_kind(unescaped(kind.name))
    }


def _tool_name(kind: Kind) -> str:
    """A name that every provider takes, and that does not depend on what else is hosted."""
    text = unescaped(kind.name)
    if text and as_tool_name(text) == text:
        return text
    return f"{as_tool_name(text)[:55]}_{sha256(kind.name.encode()).hexdigest()[:8]}"


def _tool(name: str, kind: Kind) -> types.Tool:
    title = clean(unescaped(kind.name))
    return types.Tool(
        name=name,
        title=title,
        description=clean(kind.description or f"The agent {title}."),
        input_schema=schema_of(Arguments),
        output_schema=schema_of(Answer),
    )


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


async def _call_agent(
    request: Request,
    kind: str,
    params: types.CallToolRequestParams,
    context: ServerRequestContext[Any],
) -> types.CallToolResult | types.InputRequiredResult:
    try:
        arguments = msgspec.convert(params.arguments or {}, Arguments)
    except msgspec.ValidationError as error:
        return _error_result("INVALID_REQUEST", f"The arguments are not valid: {error}.")
    key = arguments.key or None  # Models often write "" for what they mean to leave out.
    # A call that repeats a key must find the conversation that the first one started.
    fresh = sha256(key.encode()).digest() if key else os.urandom(12)
    # The state needs no signature, since a caller finds only their own handles.
    asking, _, begun = (params.request_state or "").partition(" ")
    conversation = arguments.conversation or begun or f"mcp-{fresh[:12].hex()}"
    try:
        if asking:
            handle = await request.handle(asking)
        else:
            address = request.address(conversation, kind=kind)
            handle = request.send(address, arguments.message, key=key)
        if questions := await _follow(request, handle, context, params.input_responses or {}):
            state = f"{handle.id} {conversation}"
            return types.InputRequiredResult(input_requests=questions, request_state=state)
        result = request.view.result(await handle.result())
    except RetinueError as error:
        return _failed(request.view.error(error), conversation)
    if not isinstance(result, Ok):
        return _failed(FailureError(failure=result.error), conversation)
    text = to_json(Answer(result.response, conversation, result.stopped))
    return types.CallToolResult(
        content=[types.TextContent(text=text)], structured_content=from_json(text, envelope=1)
    )


async def _follow(
    request: Request,
    handle: Handle[Result[Any]],
    context: ServerRequestContext[Any],
    replies: types.InputResponses,
) -> types.InputRequests | None:
    """Report progress until the turn ends, or has a question with which this call must end.

    The call owns the turn, as an `ask` does.
    """
    session, count = context.session, 0
    try:
        async with trio.open_nursery() as asking:
            async for event in handle.events():
                if (seen := request.view.event(event)) and (progress := _progress(seen)):
                    count += 1
                    await session.report_progress(count, message=f"{seen.path[-1]} {progress}")
                if isinstance(seen, events.ToolWaiting) and can_ask(context, call := seen.call):
                    if session.can_send_request:
                        asking.start_soon(ask_in_call, request, context, call)
                    elif form := await next_form(request, call, replies.get(call.call_id)):
                        return {call.call_id: types.ElicitRequest(params=form)}
            asking.cancel_scope.cancel()
    except BaseException as raised:
        error = leaves(raised)[0]
        # If the server is stopping, the caller may come back with its key.
        if isinstance(error, trio.Cancelled) and not server_is_stopping():
            handle.cancel("its MCP call was cancelled")
        raise error from None
    return None


def _progress(event: events.Event) -> str | None:
    """What a caller is told of an event. It has names alone, and nothing that was said."""
    match event:
        case events.TurnStarted():
            return "started"
        case events.ToolStarted(call=call):
            return f"is calling {call.name}"
        case events.ToolProgress():
            return "is making progress in a call"
        case events.ApprovalRequested(request=request):
            return f"waits for approval to call {request.tool}: {request.id}"
        case events.ToolWaiting(call=waiting):
            return f"waits for the result of {waiting.tool}: {waiting.call_id}"
        case events.ActionStarted(action=action):
            return (
                f"{'waits in' if action.state == 'waiting' else 'began'} the action {action.name}"
            )
        case events.RequestRetried():
            return "is retrying a request"
    return None


def _failed(error: RetinueError, conversation: str) -> types.CallToolResult:
    return _error_result(error.code, error_text(error), conversation)


def _error_result(code: str, text: str, conversation: str | None = None) -> types.CallToolResult:
    where = f"\nconversation: {conversation}" if conversation else ""
    content = types.TextContent(text=f"{code}: {text}{where}")
    return types.CallToolResult(content=[content], is_error=True)


# There is no GET, so that no client holds a stream open for notifications that never come.
OPERATIONS = [
    Operation(method, "/mcp", mcp, access=Access.CALLER_AND_ORIGIN, is_documented=False)
    for method in ("POST", "DELETE")
]
