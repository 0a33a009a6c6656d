"""What the tools that hand work to another actor have in common."""

import functools
from typing import Any
from weakref import WeakSet

import msgspec

from retinue.actors.root import Root
from retinue.agents.base import BaseAgent
from retinue.checks import invalid, is_type, shown
from retinue.tools.schema import Schema, convert, schema_of
from retinue.tools.tool import Tool, misfit


class Delegation(Tool):
    """Its arguments are the fields of `message`, or else one `argument` that holds it whole."""

    def __init__(self, name: str, description: str, message: Any, argument: str) -> None:
        if not is_type(message):
            raise invalid(f"The input of {name!r} must be a type, not {shown(message)}.")
        try:
            self._arguments, self._argument, schema = _arguments_for(message, argument)
        except (TypeError, NameError) as error:
            raise invalid(f"A model cannot write the input of {name!r}: {error}.") from None
        super().__init__(name, description, schema)

    def _message(self, arguments: dict[str, Any]) -> Any:
        try:
            value = convert(arguments, self._arguments)
        except ValueError as error:
            raise misfit(error) from None
        return getattr(value, self._argument) if self._argument else value


@functools.lru_cache(maxsize=256)
def _arguments_for(message: Any, argument: str) -> tuple[Any, str | None, Schema]:
    if "properties" in (schema := schema_of(message)):
        return message, None, schema
    holder = msgspec.defstruct("Arguments", [(argument, message)], forbid_unknown_fields=True)
    del (schema := schema_of(holder))["title"]
    return holder, argument, schema


class _Prepared(WeakSet[BaseAgent]):
    """A supervisor's service: the templates that it has checked."""


def prepare_once(template: BaseAgent, root: Root) -> None:
    prepared = root.service(_Prepared)
    if template not in prepared:
        prepared.add(template)  # first, since delegation can go in a circle
        try:
            template._prepare(root)
        except Exception:
            prepared.remove(template)
            raise
