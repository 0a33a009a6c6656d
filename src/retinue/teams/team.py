"""One agent of a team: checked once, and made anew for each conversation."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast, final

import attrs

from retinue.actors.portal import StandIn, with_real
from retinue.agents.agent import Agent
from retinue.agents.base import BaseAgent
from retinue.agents.handoff import handoff
from retinue.agents.hooks import NO_HOOKS, Approver, Hooks
from retinue.agents.output import Output
from retinue.agents.peer import Addressee, peer
from retinue.agents.persona import check_model
from retinue.agents.subagent import subagent
from retinue.checks import invalid
from retinue.claude_code.agent import ClaudeCode
from retinue.durable.names import NO_FOLDER
from retinue.messages.text import clean
from retinue.models.model import Model
from retinue.supervisor import Supervisor
from retinue.teams.builtin_tools import BUILT_IN, Workspace
from retinue.teams.definition import (
    MAX_AGENTS,
    MEMBER_TYPES,
    NAME,
    ClaudeCodeMember,
    Definition,
    ModelMember,
    output_of,
    shaped,
)
from retinue.teams.reading import Place, check_size, read
from retinue.teams.resources import Supplies
from retinue.tools.registry import ToolLike, ToolRegistry


@attrs.frozen
class Role:
    name: str
    member: ModelMember | ClaudeCodeMember
    place: Place
    _output: Output | None
    _construct: Callable[..., Agent | ClaudeCode]

    @property
    def description(self) -> str:
        return self.member.description or f"The agent {self.name}."

    @property
    def tool_names(self) -> list[str]:
        return _tool_names(self.member)

    @property
    def uses_folder(self) -> bool:
        """Whether it has built-in tools, ours or Claude Code's."""
        has_ours = any(name in BUILT_IN for name in self.tool_names)
        return has_ours or isinstance(self.member, ClaudeCodeMember)

    def links(self, key: str) -> list[str]:
        """The names under `subagents`, `peers` or `handoffs`."""
        return getattr(self.member, key, [])

    def make(self, hooks: Hooks) -> tuple[BaseAgent, ToolRegistry]:
        """A new agent, and its tools, to which the links to other agents are still to be added."""
        agent = self._construct(hooks=hooks)
        agent._output = self._output
        return agent, agent._persona.registry if isinstance(agent, Agent) else agent._registry


def _tool_names(member: ModelMember | ClaudeCodeMember) -> list[str]:
    return [tool if isinstance(tool, str) else tool.name for tool in member.tools]


def role_of(name: str, data: Mapping[str, Any], supplies: Supplies, place: Place) -> Role:
    if not NAME.fullmatch(name):
        raise place.error("An agent's name is 1 to 52 ASCII letters, digits, '_' or '-'.")
    if (kind := str(data.get("type") or "agent")) not in MEMBER_TYPES:
        raise (place / "type").unknown("type", kind, MEMBER_TYPES)
    member = shaped(data, MEMBER_TYPES[kind], place)
    names = _tool_names(member)
    for at, tool in enumerate(names):
        if names.index(tool) < at:
            raise (place / "tools" / at).error(f"The tool {tool!r} is listed twice. Remove one.")
    tools = [supplies.tool(tool, place / "tools" / at) for at, tool in enumerate(member.tools)]
    tools += [supplies.server(key, each, place / "mcp" / key) for key, each in member.mcp.items()]
    output = output_of(member.output, place / "output")
    construct = functools.partial(
        _agent(member, supplies, place)
        if isinstance(member, ModelMember)
        else _claude_code(member, supplies, place),
        name=name,
        system=member.system,
        tools=tools,
        limits=member.limits,
        budget=member.budget,
    )
    with place.blamed():
        construct()
    return Role(name, member, place, output, construct)


def _agent(member: ModelMember, supplies: Supplies, place: Place) -> Callable[..., Any]:
    model = supplies.model(member.model, place / "model" if member.model else place)
    compactor = None
    if member.compaction is not None:
        compactor = supplies.compactor(member.compaction, model, place / "compaction")
    return functools.partial(Agent, model, options=member.options, compactor=compactor)


def _claude_code(member: ClaudeCodeMember, supplies: Supplies, place: Place) -> Callable[..., Any]:
    return functools.partial(
        ClaudeCode,
        cwd=supplies.workspace.folder,
        model=supplies.variables.fill(member.model, place / "model"),
        cli_path=supplies.variables.fill(member.cli_path, place / "cli_path"),
        env=supplies.variables.fill(member.env, place / "env"),
        builtin_tools=member.builtin_tools,
        allowed_tools=member.allowed_tools,
        permission_mode=member.permission_mode,
        max_turns=member.max_turns,
    )


# FOLD: How the agents of a team reach each other: as subagents, as peers and by handoffs.


def check_links(role: Role, roles: Mapping[str, Role]) -> None:
    tools = {tool.name for tool in role.make(NO_HOOKS)[1]}
    for key in ("subagents", "peers", "handoffs"):
        for index, name in enumerate(role.links(key)):
            place = role.place / key / index
            if name not in roles:
                raise place.unknown("agent", name, roles)
            if key == "peers" and name == role.name:
                raise place.error("As its own peer it would wait for itself. Use subagents.")
            if key == "handoffs" and not isinstance(roles[name].member, ModelMember):
                raise place.error("Claude Code cannot take a conversation over. Use subagents.")
            if (tool := f"transfer_to_{name}" if key == "handoffs" else name) in tools:
                raise place.error(f"The agent already has a tool {tool!r}. Remove or rename one.")
            tools.add(tool)


def linked(
    first: str, roles: Mapping[str, Role], hooks: Hooks, address: Callable[[str], Addressee]
) -> BaseAgent:
    """A new agent, with all that it can reach. Links come second, so that they may circle."""
    made = {first: roles[first].make(hooks)}
    unlinked = [first]

    def agent(name: str) -> BaseAgent:
        if name not in made:
            made[name] = roles[name].make(hooks)
            unlinked.append(name)
        return made[name][0]

    while unlinked:
        role = roles[unlinked.pop()]
        _, tools = made[role.name]
        for name in role.links("subagents"):
            tools.add(subagent(agent(name), name=name, description=roles[name].description))
        for name in role.links("peers"):
            tools.add(peer(address(name), description=roles[name].description))
        for name in role.links("handoffs"):
            tools.add(handoff(cast(Agent, agent(name)), description=roles[name].description))
    return agent(first)


# FOLD: A team: loaded from its definition, and hosted by a supervisor.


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


def roles_of(team: Team) -> list[Role]:
    """What the team's definition says of its agents, in order."""
    return list(team._roles.values())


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
