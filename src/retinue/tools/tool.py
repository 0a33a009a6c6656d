"""What every kind of tool has in common."""

import copy
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, get_args

from retinue.actors.elsewhere import strays_as_errors
from retinue.actors.root import Root
from retinue.checks import check_choice, check_type, invalid, shown
from retinue.messages.approvals import Approver
from retinue.messages.specs import ProviderTool, ToolSpec
from retinue.messages.text import clean
from retinue.tools.context import ToolContext
from retinue.tools.schema import Schema

Approval: TypeAlias = bool | Callable[..., object]

# What every provider accepts.
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class CallFailed(Exception):
    """A call went wrong in a way that Retinue can explain. The model gets just this text."""


class Tool:
    """Something that a model can call. `@tool` and builders such as `subagent` make one."""

    idempotent = False
    """Whether a call that a crash cut short may run again."""

    _approval: Approval = False
    _approver: Approver = "operator"
    _is_batch = False
    _resumes_by = "repeating"  # what makes it idempotent, if it is

    def __init__(self, name: str, description: str, parameters: Schema) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise invalid(
                f"A tool's name is 1 to 64 letters, digits, '_' or '-', and {name!r} is not. "
                "Give it another with name=."
            )
        check_type("description", description, str)
        self._spec = ToolSpec(name, clean(description), parameters)
        self._offer: ToolSpec | ProviderTool = self._spec

    @property
    def name(self) -> str:
        """What the model calls it."""
        return self._spec.name

    @property
    def description(self) -> str:
        """What the model is told it does."""
        return self._spec.description

    @property
    def parameters(self) -> Schema:
        """The JSON Schema of its arguments."""
        return self._spec.parameters

    @property
    def _rerun(self) -> str:
        """A call runs again only if this was the same when it started, whatever was deployed."""
        return self._resumes_by if self.idempotent else "never"

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    def _prepare(self, root: Root) -> None:
        """Raise now, from `spawn`, if this tool could never work under `root`."""

    def _with_approval(self, always: bool | None, approver: Approver | None) -> "Tool":
        """A copy that asks about every call, or asks another approver. `None` changes nothing."""
        if always is False and self._approval:
            raise invalid(f"{self.name} needs approval, and that stays. Remove `approval: false`.")
        if approver and always is None and not self._approval:
            raise invalid(f"No call of {self.name} needs an approver. Add `approval: true`.")
        changed = copy.copy(self)
        changed._approval = always or self._approval
        changed._approver = approver or self._approver
        return changed

    async def _needs_approval(self, arguments: dict[str, Any]) -> bool:
        """Raises for arguments that could not run anyway, so that nobody is asked about them."""
        declared = self.parameters["properties"]
        return await asks_approval(self._approval, self._checked(arguments), declared)

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A copy of the arguments, as the tool would get them."""
        return copy.deepcopy(arguments)

    async def _invoke(self, arguments: dict[str, Any], context: ToolContext) -> object:
        """Do one call."""
        raise NotImplementedError


def as_tool_name(text: str) -> str:
    """The nearest valid name to one that was chosen for something else."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", text)[:64]


def misfit(error: ValueError) -> CallFailed:
    return CallFailed(f"Invalid arguments: {error}")


# FOLD: A tool's rule for which of its calls need approval, and whose.


def checked_approval(rule: Approval) -> Approval:
    if not (isinstance(rule, bool) or callable(rule)):
        raise invalid(f"approval is True, False or a function of the arguments, not {shown(rule)}.")
    return rule


def checked_approver(approver: Approver) -> Approver:
    check_choice("approver", approver, get_args(Approver))
    return approver


async def asks_approval(
    rule: Approval, arguments: dict[str, Any], declared: Collection[str]
) -> bool:
    """A function takes the arguments that it names, or else all of them as one dict.

    Which it is depends on what the tool has `declared`, since a model can add or omit any name.
    """
    if not callable(rule):
        return rule
    parameters = inspect.signature(rule).parameters
    required = [name for name, each in parameters.items() if each.default is each.empty]
    given = {name: None for name in required if name in declared} | arguments
    with strays_as_errors:
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            verdict = rule(**given)
        elif len(parameters) == 1 and not parameters.keys() & set(declared):
            verdict = rule(arguments)
        else:
            verdict = rule(**{name: given[name] for name in parameters if name in given})
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)
