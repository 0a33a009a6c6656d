"""What TEAM names on the command line, and a supervisor that hosts it."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from difflib import get_close_matches
from typing import Any

import attrs

from retinue.agents.base import BaseAgent
from retinue.agents.hooks import Approver, call_back
from retinue.checks import invalid
from retinue.models.names import check_name
from retinue.runtime.supervisor import Supervisor
from retinue.teams import Team
from retinue.testing import override

_REFERENCE = re.compile(r"(\w[\w.]*):(\w+)")


@attrs.frozen
class _Lone:
    """A function that makes an agent, hosted under the function's name as a team of one."""

    main: str
    _make: Callable[..., Any]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.main,)

    def host(self, supervisor: Supervisor, *, approve: Approver, max_running: int) -> None:
        parameters = inspect.signature(self._make).parameters.values()
        takes_id = any(each.default is each.empty for each in parameters)

        async def make(id: str) -> BaseAgent:
            agent = await call_back(self._make, *([id] if takes_id else []))
            if not isinstance(agent, BaseAgent):
                raise invalid(f"{self.main}() must return an agent, not {type(agent).__name__}.")
            if agent._hooks.approve is None:
                agent._hooks = attrs.evolve(agent._hooks, approve=approve)
            return agent

        supervisor.host(self.main, make, max_running=max_running)


@attrs.frozen
class Target:
    team: Team | _Lone
    _model: str | None = None  # for agents that were made in Python, with models of their own

    @asynccontextmanager
    async def hosted(
        self, *, approve: Approver = "defer", max_running: int = 1000, **options: Any
    ) -> AsyncIterator[Supervisor]:
        """A supervisor with these `options` that hosts the team."""
        with nullcontext() if self._model is None else override(self._model):
            async with Supervisor(**options) as supervisor:
                self.team.host(supervisor, approve=approve, max_running=max_running)
                yield supervisor


def load_target(name: str, model: str | None) -> Target:
    """Read a team file, or import `module:attribute`. Either may use modules in this folder."""
    if model is not None:
        check_name(model)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a file here cannot stand in for a library
    reference = _REFERENCE.fullmatch(name)
    if reference is None or os.path.exists(name):
        return Target(Team.load(name, model=model))
    module, attribute = reference[1].removesuffix(".py"), reference[2]
    found = _import(module, attribute)
    if isinstance(found, Team):
        return Target(found, model)
    if not callable(found):
        raise invalid(
            f"{name} is of type {type(found).__name__}. Name a Team, or a function that makes "
            "an agent, since each conversation needs its own."
        )
    return Target(_Lone(attribute, found), model)


def _import(module: str, attribute: str) -> object:
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks something that it imports
        raise invalid(f"There is no module {module!r} in this folder or installed.") from None
    if not hasattr(loaded, attribute):
        nearest = get_close_matches(attribute, dir(loaded), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise invalid(f"The module {module!r} has no {attribute!r}.{hint}")
    return getattr(loaded, attribute)
