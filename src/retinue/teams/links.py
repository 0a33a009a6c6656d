"""How the agents of a team reach each other: as subagents, as peers and by handoffs."""

from collections.abc import Callable, Mapping
from typing import cast

from retinue.agents.agent import Agent
from retinue.agents.base import BaseAgent
from retinue.agents.handoff import handoff
from retinue.agents.hooks import NO_HOOKS, Hooks
from retinue.agents.peer import Addressee, peer
from retinue.agents.subagent import subagent
from retinue.teams.definition import ModelMember
from retinue.teams.roles import Role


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
