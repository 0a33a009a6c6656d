"""Teams that are defined in a file, and the built-in tools."""

from retinue.teams.team import Team

__all__ = ["Team"]
