"""An MCP server, in which each hosted kind is a tool."""

from retinue.serve.mcp.route import OPERATIONS

__all__ = ["OPERATIONS"]
