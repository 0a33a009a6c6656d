"""A team: loaded from its definition, and hosted by a supervisor."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, final

from retinue.actors.portal import StandIn, with_real
from retinue.agents.base import BaseAgent
from retinue.agents.hooks import Approver, Hooks
from retinue.agents.persona import check_model
from retinue.checks import invalid
from retinue.durable.names import NO_FOLDER
from retinue.messages.text import clean
from retinue.models.model import Model
from retinue.supervisor import Supervisor
from retinue.teams.definition import MAX_AGENTS, Definition
from retinue.teams.links import check_links, linked
from retinue.teams.places import Place
from retinue.teams.reading import read
from retinue.teams.roles import Role, role_of
from retinue.teams.shapes import shaped
from retinue.teams.sizes import check_size
from retinue.teams.supplies import Supplies
from retinue.teams.workspace.tools import Workspace
from retinue.tools.registry import ToolLike


@final
class Team:
    """The agents of one definition. `Team.load` makes one."""

    def __init__(self, roles: Mapping[str, Role], supplies: Supplies, path: Path | None) -> None:
        self._roles = roles
        self._path = None if path is None else os.path.abspath(path)
        self._supplies = supplies  # whose secrets are blanked for as long as it lives

    @classmethod
    def load(
        cls,
        path_or_mapping: str | os.PathLike[str] | Mapping[str, Any],
        *,
        tools: Iterable[ToolLike] = (),
        model: Model | str | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> "Team":
        """Read a YAML, TOML or JSON file, or a mapping. A mistake raises `INVALID_DEFINITION`.

        The definition may name any of `tools`. `model` replaces the model of every agent but
        Claude Code. The built-in tools work in `folder`, by default the current directory.
        """
        if model is not None:
            check_model(model)
        path = None
        if isinstance(path_or_mapping, Mapping):
            data, place, home = path_or_mapping, Place("The team's definition"), Path.cwd()
        elif isinstance(path_or_mapping, str | os.PathLike):
            path = Path(path_or_mapping)
            data, home = read(path, place := Place(str(path))), path.absolute().parent
        else:
            kind = type(path_or_mapping).__name__
            raise invalid(f"Team.load() takes the path of a file, or a mapping, not {kind}.")
        supplies = Supplies(tools, model, Workspace("." if folder is None else folder), home)
        with supplies.variables.loading():
            return cls(_roles_in(data, supplies, place), supplies, path)

    @property
    def names(self) -> tuple[str, ...]:
        """The agents' names, in the order of the definition."""
        return tuple(self._roles)

    @property
    def main(self) -> str:
        """The first name."""
        return self.names[0]

    def host(
        self,
        s: Supervisor | StandIn[Supervisor],
        *,
        approve: Approver | None = None,
        max_running: int = 1000,
    ) -> None:
        """Host each agent under its name. Raises now if a model lacks its key.

        `approve` is the approver of them all: a function, or `"defer"`. `max_running` bounds the
        turns at work for each name.
        """
        with_real(s, functools.partial(self._host, Hooks(approve=approve), max_running))

    def _host(self, hooks: Hooks, max_running: int, s: Supervisor) -> None:
        make, place = functools.partial(self._make, s, hooks), self._place()
        for name in self.names:
            make(name, "")._prepare(s._open_hosting()._root)
        for name, role in self._roles.items():
            factory = functools.partial(make, name)
            s._open_hosting().host(name, factory, max_running, role.description, place)

    def _place(self) -> str:
        """The team and its folder, if it acts on that. An edited prompt makes no other team."""
        uses_folder = any(role.uses_folder for role in self._roles.values())
        folder = os.path.realpath(self._supplies.workspace.folder) if uses_folder else NO_FOLDER
        if self._path is not None:
            return clean(f"{self._path} in {folder}")
        links = ("subagents", "peers", "handoffs")
        shape = sorted(
            (name, sorted(role.tool_names), [sorted(role.links(key)) for key in links])
            for name, role in self._roles.items()
        )
        digest = hashlib.sha256(repr(shape).encode()).hexdigest()[:12]
        return clean(f"the team {digest} in {folder}")

    def _make(self, s: Supervisor, hooks: Hooks, name: str, id: str) -> BaseAgent:
        return linked(name, self._roles, hooks, lambda peer: s.address(peer, id))

    def __repr__(self) -> str:
        return f"<Team {', '.join(self.names)}>"


def _roles_in(data: object, supplies: Supplies, place: Place) -> dict[str, Role]:
    check_size(data, place)
    if not data:
        raise place.error("It is empty. A team begins with `version: 1`, then `agents`.")
    if isinstance(data, Mapping):
        data = {key: value for key, value in data.items() if key != "$schema"}  # for editors
        if type(version := data.get("version")) is int and version != 1:
            raise (place / "version").error(f"This Retinue reads version 1, not {version}.")
    agents, place = shaped(data, Definition, place).agents, place / "agents"
    if not 1 <= len(agents) <= MAX_AGENTS:
        raise place.error(f"A team has 1 to {MAX_AGENTS} agents, not {len(agents)}.")
    roles = {name: role_of(name, each, supplies, place / name) for name, each in agents.items()}
    for role in roles.values():
        check_links(role, roles)
    return roles
