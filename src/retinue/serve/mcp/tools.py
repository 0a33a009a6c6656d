"""The list of tools, and the kind that each stands for."""

from hashlib import sha256
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server

from retinue.durable.names import unescaped
from retinue.durable.residents import Kind
from retinue.messages.text import clean
from retinue.serve.mcp.calls import Answer, Arguments, call_agent
from retinue.supervisor import Supervisor
from retinue.tools.schema import schema_of
from retinue.tools.tool import as_tool_name


def server_for(s: Supervisor) -> Server[Any]:
    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_tool(*each) for each in _kinds(s).items()])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (kind := _kinds(s).get(params.name)) is None:
            names = ", ".join(_kinds(s)) or "none"
            message = f"There is no tool {params.name!r}. This server has: {names}."
            raise MCPError(types.INVALID_PARAMS, message)
        return await call_agent(s, unescaped(kind.name), params.arguments or {}, context.session)

    return Server(
        "retinue", version=version("retinue"), on_list_tools=list_tools, on_call_tool=call_tool
    )


def _kinds(s: Supervisor) -> dict[str, Kind]:
    return {_tool_name(kind): kind for kind in s._open_hosting().worker.kinds.values()}


def _tool_name(kind: Kind) -> str:
    """One that every provider takes, and that does not depend on what else is hosted."""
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
