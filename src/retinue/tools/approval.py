"""A tool's rule for which of its calls need approval."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from retinue.checks import invalid

Approval: TypeAlias = bool | Callable[..., object]


def checked_approval(rule: Approval) -> Approval:
    if not (isinstance(rule, bool) or callable(rule)):
        raise invalid(f"approval is True, False or a function of the arguments, not {rule!r}.")
    return rule


async def asks_approval(rule: Approval, arguments: dict[str, Any]) -> bool:
    """A function takes the arguments that it names, or else all of them as one dict."""
    if not callable(rule):
        return rule
    parameters = inspect.signature(rule).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        verdict = rule(**arguments)
    elif len(parameters) == 1 and not parameters.keys() & arguments.keys():
        verdict = rule(arguments)
    else:
        verdict = rule(**{name: arguments[name] for name in parameters if name in arguments})
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)
