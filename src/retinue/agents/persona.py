"""Who speaks in a conversation."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import attrs

from retinue.actors.root import Root
from retinue.agents.hooks import call_back
from retinue.agents.overrides import Overrides
from retinue.agents.work import Work
from retinue.checks import check_type, invalid
from retinue.messages.text import clean
from retinue.models.model import Model, ModelOptions
from retinue.models.names import check_name
from retinue.tools.context import TurnContext
from retinue.tools.registry import ToolRegistry, Toolset

SystemPrompt: TypeAlias = str | Callable[[TurnContext], str | Awaitable[str]]


def check_model(model: object) -> None:
    if isinstance(model, str):
        check_name(model)
    elif not isinstance(model, Model):
        kind = type(model).__name__
        raise invalid(f'model must be a Model or a name such as "ollama:qwen3", not {kind}.')


@attrs.define(eq=False)
class Persona:
    """The part of an agent that a model sees. The copies of a subagent share one."""

    name: str
    model: Model | str
    system: SystemPrompt | None
    registry: ToolRegistry
    options: ModelOptions
    kind: str | None = None  # What its agent is hosted as.

    def __attrs_post_init__(self) -> None:
        check_model(self.model)
        if self.system is not None and not callable(self.system):
            check_type("system", self.system, str)
        check_type("options", self.options, ModelOptions)

    def prepare(self, root: Root) -> None:
        """Raise if a key is missing, here or in any agent that this one can delegate to."""
        self.model_under(root)
        self.registry._prepare(root)

    def model_under(self, root: Root) -> Model:
        return root.service(Overrides).model_for(self.name, self.kind, self.model)

    def toolset(self, turn: Work) -> Awaitable[Toolset]:
        root = turn.job.cell.root
        return self.registry._toolset(root, self.model_under(root).native_search)

    async def system_prompt(self, context: TurnContext) -> str | None:
        system = await call_back(self.system, context) if callable(self.system) else self.system
        if system is None:
            return None
        check_type("What the system function returns", system, str)
        return clean(system)
