"""Claude Code as a supervised agent."""

from retinue.claude_code.agent import ClaudeCode, query

__all__ = ["ClaudeCode", "query"]
