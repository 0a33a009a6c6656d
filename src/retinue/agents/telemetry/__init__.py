"""Turns, requests and tool calls as OpenTelemetry spans and metrics."""
