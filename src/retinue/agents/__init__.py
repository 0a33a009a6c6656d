"""Agents: the turn loop, and the small pieces that plug into it."""
