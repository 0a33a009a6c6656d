"""The MCP client.

`client` has `MCP` and keeps a connection to each server. A connection is a series of sessions, and
`session` has one of those. It runs over one of the `transports`, to one of the `endpoints`, and
`results` turns what a server answers into what a model is given.

`session`, `transports` and `results` import the SDK, which is slow, so they load on first use.
"""
