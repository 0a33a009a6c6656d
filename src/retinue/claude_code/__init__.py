"""Claude Code as a supervised agent."""

from retinue.claude_code.agent import ClaudeCode
from retinue.claude_code.query import query

__all__ = ["ClaudeCode", "query"]
