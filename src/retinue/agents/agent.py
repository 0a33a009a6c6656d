"""An agent that talks to a model."""

from collections.abc import Awaitable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import attrs
from trio.lowlevel import enable_ki_protection

from retinue.actors.handle import Handle
from retinue.actors.root import Root
from retinue.agents import records
from retinue.agents.answers import Answer
from retinue.agents.base import BaseAgent
from retinue.agents.budgets import Budget
from retinue.agents.compaction import Compactor, checked_compactor, compact
from retinue.agents.hooks import NO_HOOKS, Hooks
from retinue.agents.limits import DEFAULT_LIMITS, Limits
from retinue.agents.loop import run_turn
from retinue.agents.output import output_for
from retinue.agents.persona import Persona, SystemPrompt
from retinue.agents.results import Result
from retinue.agents.sends import user_message, valid_history
from retinue.agents.turn import ActiveTurn
from retinue.agents.work import Work
from retinue.checks import check_type
from retinue.errors import RetinueError
from retinue.messages.failures import Failure
from retinue.messages.parts import Message
from retinue.models.model import DEFAULT_OPTIONS, Model, ModelOptions, provider_of
from retinue.tools.registry import ToolLike, ToolRegistry


class Agent(BaseAgent):
    """A model, its tools and one conversation. Each send is a turn.

    `model` is a `Model` or a name such as `"ollama:qwen3"`. `system` is a string, or a function
    from a `TurnContext` to one. Give `tools`, or a `registry` that can change. `deps` is any live
    object that tools need. `budget` bounds each turn. `output` is the type or JSON Schema of the
    response, for the sends that give none.
    """

    _met: Mapping[str, "Agent"] = MappingProxyType({})  # the targets of its handoffs, by name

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
        budget: Budget | None = None,
        hooks: Hooks = NO_HOOKS,
        compactor: Compactor | None = None,
        history: Iterable[Message] = (),
        output: object = None,
    ) -> None:
        super().__init__(name, deps, limits, budget, hooks, valid_history(history))
        self._output = output_for(output)
        self._compactor = checked_compactor(compactor)
        self._persona = Persona(self.name, model, system, _registry_of(tools, registry), options)

    def stop(self) -> bool:
        """End the running turn once its current tool batch is done. `False` if none is running."""
        if turn := self._running_turn():
            turn.stopping = "stop"
        return turn is not None

    @enable_ki_protection
    def steer(self, text: str, *, interrupt: bool = False) -> Handle[Result[Any]]:
        """Add `text` before the running turn's next request, and return that turn's handle.

        With `interrupt`, the current step is cut short first. With no turn, this is a `send`.
        """
        turn = self._running_turn()
        if turn is None:
            return self.send(text)
        turn.commit(records.Steered(user_message(text), bool(interrupt)))
        if interrupt and turn.job.scope is not None:
            turn.job.scope.cancel()
        return Handle(turn.job)

    async def compact(self) -> bool:
        """Run the compactor after the turns in the mailbox. Returns whether anything changed."""
        if (compactor := self._compactor) is None:
            return False
        return bool(await self._ask(lambda work: compact(work, compactor)))

    async def reset(self, history: Iterable[Message] = ()) -> None:
        """Replace the history, after the turns that are already in the mailbox."""
        record = records.Reset(valid_history(history))

        async def replace(work: Work) -> None:
            work.commit(record)

        await self._ask(replace)

    def _prepare(self, root: Root) -> None:
        if self._persona.kind != self._kind:  # Its copies may share the persona.
            self._persona = attrs.evolve(self._persona, kind=self._kind)
        self._persona.prepare(root)
        if prepare := getattr(self._compactor, "_prepare", None):
            prepare(root)

    def _drive(self, turn: ActiveTurn) -> Awaitable[Answer | Failure]:
        return run_turn(self, turn)

    def _provider(self) -> str:
        assert self._cell is not None
        return provider_of(self._persona.model_under(self._cell.root))

    def _speaker(self, turn: ActiveTurn) -> Persona:
        """Whose step this is, after any handoffs. A speaker with `deps` brings them along."""
        name = turn.conversation.speaker
        speaker = self if name is None else self._met.get(name) or self._meet(name)
        turn.context.deps = turn.deps if speaker._deps is None else speaker._deps
        return speaker._persona

    def _meet(self, name: str) -> "Agent":
        """Find the target of a stored handoff in today's code. If it is gone, we speak again."""
        reached = [self]
        for agent in reached:
            targets = [getattr(tool, "target", None) for tool in agent._persona.registry]
            reached += [each for each in targets if isinstance(each, Agent) and each not in reached]
        found = next((agent for agent in reached if agent._role == name), self)
        self._met = {**self._met, name: found}
        return found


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
