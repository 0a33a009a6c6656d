"""Delegation to a fresh agent for each call."""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from retinue.actors.root import Root
from retinue.agents.base import BaseAgent
from retinue.agents.delegation import Delegation
from retinue.agents.output import output_for
from retinue.checks import check_type, invalid
from retinue.tools.context import ToolContext
from retinue.tools.tool import Tool, as_tool_name


def subagent(
    template: BaseAgent | Callable[[], BaseAgent],
    *,
    name: str | None = None,
    description: str,
    input: type | None = None,
    output: Any = None,
) -> Tool:
    """A tool whose every call is answered by a fresh copy of an agent, or by a factory's agent.

    Its one argument is `task: str`, unless `input` gives a Struct type. `output` is the type of
    the child's answer. With no `name`, a factory is called once here to learn the agent's.
    """
    if not isinstance(template, BaseAgent) and not callable(template):
        raise invalid(f"subagent() takes an agent, or a function that makes one, not {template!r}.")
    output_for(output)
    if name is None:
        try:
            name = as_tool_name(_fresh(template).name)
        except RecursionError:
            raise invalid("A factory that delegates to itself needs subagent(name=...).") from None
    return _Subagent(template, name, description, input, output)


def _fresh(template: BaseAgent | Callable[[], BaseAgent]) -> BaseAgent:
    made = template if isinstance(template, BaseAgent) else template()
    check_type("What a subagent's factory returns", made, BaseAgent)
    return made._copy()


class _Copies:
    """A supervisor's service: what it remembers of its subagents."""

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.prepared: WeakSet[Tool] = WeakSet()


class _Subagent(Delegation):
    def __init__(
        self,
        template: BaseAgent | Callable[[], BaseAgent],
        name: str,
        description: str,
        input: type | None,
        output: Any,
    ) -> None:
        super().__init__(name, description, input)
        self._template = template
        self._output = output

    def _prepare(self, root: Root) -> None:
        prepared = root.service(_Copies).prepared
        if isinstance(self._template, BaseAgent) and self not in prepared:
            prepared.add(self)  # first, since an agent may be its own subagent
            try:
                self._template._prepare(root)
            except Exception:
                prepared.remove(self)
                raise

    async def _delegate(self, task: Any, context: ToolContext) -> object:
        child = _fresh(self._template)
        child.name += f"#{next(context._job.cell.root.service(_Copies).numbers)}"
        return await context.spawn(child).ask(task, output=self._output)
