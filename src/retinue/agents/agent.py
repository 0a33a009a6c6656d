"""An agent that talks to a model."""

from collections.abc import Awaitable, Iterable
from typing import Any

from retinue.actors.job import Job
from retinue.actors.root import Root
from retinue.agents import records
from retinue.agents.base import Answer, BaseAgent
from retinue.agents.limits import DEFAULT_LIMITS, Limits
from retinue.agents.loop import run_turn
from retinue.agents.persona import Persona, SystemPrompt
from retinue.agents.sends import valid_history
from retinue.agents.turn import ActiveTurn
from retinue.checks import check_type
from retinue.errors import RetinueError
from retinue.messages.failures import Failure
from retinue.messages.parts import Message
from retinue.models.model import Model
from retinue.models.options import DEFAULT_OPTIONS, ModelOptions
from retinue.tools.registry import ToolLike, ToolRegistry


class Agent(BaseAgent):
    """A model, its tools and one conversation. Each send is a turn.

    `model` is a `Model` or a name such as `"ollama:qwen3"`. `system` is a string, or a function
    from a `TurnContext` to one. Give `tools`, or a `registry` that can change. `deps` is any live
    object that tools need.
    """

    def __init__(
        self,
        model: Model | str,
        *,
        name: str | None = None,
        system: SystemPrompt | None = None,
        tools: Iterable[ToolLike] = (),
        registry: ToolRegistry | None = None,
        deps: Any = None,
        options: ModelOptions = DEFAULT_OPTIONS,
        limits: Limits = DEFAULT_LIMITS,
        history: Iterable[Message] = (),
    ) -> None:
        super().__init__(name, deps, limits, valid_history(history))
        self._persona = Persona(self.name, model, system, _registry_of(tools, registry), options)

    def stop(self) -> bool:
        """End the running turn once its current tool batch is done. `False` if none is running."""
        if turn := self._running_turn():
            turn.stopping = True
        return turn is not None

    async def reset(self, history: Iterable[Message] = ()) -> None:
        """Replace the history, after the turns that are already in the mailbox."""
        record = records.Reset(valid_history(history))

        async def replace(_: Job) -> None:
            self._conversation.apply(record)

        await self._ask(replace)

    def _prepare(self, root: Root) -> None:
        self._persona.prepare(root)

    def _drive(self, turn: ActiveTurn) -> Awaitable[Answer | Failure]:
        return run_turn(turn, self._persona)


def _registry_of(tools: Iterable[ToolLike], registry: ToolRegistry | None) -> ToolRegistry:
    if registry is None:
        return ToolRegistry(tools)
    check_type("registry", registry, ToolRegistry)
    if tools:
        raise RetinueError(
            "An agent takes tools= or registry=, not both. Add the tools to the registry.",
            code="TOOL_OPTIONS_CONFLICT",
        )
    return registry
