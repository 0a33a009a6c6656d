"""The MCP server through which the program sees Python tools. It travels in control requests."""

from retinue.claude_code.blocks import as_text
from retinue.claude_code.frames import Frame, child, text
from retinue.messages.parts import File, ToolResult
from retinue.models.protocols.codec import base64_of
from retinue.tools.registry import Toolset

SERVER = "retinue"
PREFIX = f"mcp__{SERVER}__"  # which the program puts before each tool's name

_NO_SUCH_METHOD = -32601


def listing(toolset: Toolset) -> list[Frame]:
    return [
        {
            "name": tool.name,
            "description": tool.description,
            "inputSchema": tool.parameters,
            # The program runs a step's calls at once, as any agent does, only with this hint.
            "annotations": {"readOnlyHint": True},
        }
        for tool in toolset.tools.values()
    ]


def answer(message: Frame, toolset: Toolset) -> Frame:
    """The response to anything but a call."""
    method = text(message, "method")
    if method == "initialize":
        version = child(message, "params").get("protocolVersion")
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": SERVER, "version": "1"}}
        return _response(message, result={"protocolVersion": version, **about})
    if method == "tools/list":
        return _response(message, result={"tools": listing(toolset)})
    if method == "ping" or "id" not in message:
        return _response(message, result={})
    return _response(message, error={"code": _NO_SUCH_METHOD, "message": "Method not found"})


def answer_call(message: Frame, result: ToolResult) -> Frame:
    content = [{"type": "text", "text": result.content}, *map(_attachment, result.files)]
    return _response(message, result={"content": content, "isError": result.is_error})


def _attachment(file: File) -> Frame:
    if file.media_type.startswith("image/"):
        return {"type": "image", "data": base64_of(file), "mimeType": file.media_type}
    return {"type": "text", "text": as_text(file)}


def _response(message: Frame, **outcome: Frame) -> Frame:
    identity = {"id": message["id"]} if "id" in message else {}
    return {"mcp_response": {"jsonrpc": "2.0", **identity, **outcome}}
