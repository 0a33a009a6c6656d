"""Teams that are defined in a file, and the built-in tools."""

from retinue.teams.team import Team
from retinue.teams.workspace.tools import Workspace

__all__ = ["Team", "Workspace"]
