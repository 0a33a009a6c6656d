"""The MCP client. `session` and the transports import the SDK, so they are loaded on first use."""
