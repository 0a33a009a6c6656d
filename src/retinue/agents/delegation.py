"""What the tools that hand a task to another actor have in common."""

from typing import Any

import msgspec

from retinue.agents.overrides import raises_tool_errors
from retinue.checks import invalid
from retinue.errors import AbortError, RetinueError, ToolFatalError, text_of
from retinue.tools.context import ToolContext
from retinue.tools.schema import convert, schema_of
from retinue.tools.tool import CallFailed, Tool, misfit


class _Task(msgspec.Struct, forbid_unknown_fields=True):
    task: str


_TASK_SCHEMA = {key: value for key, value in schema_of(_Task).items() if key != "title"}


class Delegation(Tool):
    """Its arguments are the fields of `input`, or else `task: str`."""

    def __init__(self, name: str, description: str, input: Any) -> None:
        try:
            schema = _TASK_SCHEMA if input in (None, str) else schema_of(input)
            if schema.get("type") != "object":
                raise TypeError(f"{input!r} has no fields")
        except (TypeError, NameError) as error:
            raise invalid(f"The input of {name!r} must be a Struct type, but {error}.") from None
        super().__init__(name, description, schema)
        self._input = _Task if schema is _TASK_SCHEMA else input

    async def _delegate(self, task: Any, context: ToolContext) -> object:
        """Ask the other actor."""
        raise NotImplementedError

    async def _invoke(self, arguments: dict[str, Any], context: ToolContext) -> object:
        try:
            task = convert(arguments, self._input)
        except ValueError as error:
            raise misfit(error) from None
        try:
            return await self._delegate(task.task if self._input is _Task else task, context)
        except ToolFatalError:
            raise
        except AbortError as error:
            raise CallFailed(f"{self.name} was aborted: {text_of(error.reason)}") from None
        except RetinueError as error:
            raise CallFailed(f"{self.name} failed with {error.name}: {text_of(error)}") from None
        except Exception as error:
            if raises_tool_errors(context._job.cell.root):
                raise
            raise CallFailed(
                f"{self.name} crashed with {type(error).__name__}: {text_of(error)}"
            ) from None
