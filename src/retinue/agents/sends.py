"""What an agent's mailbox holds. All of it is checked before it is queued."""

from collections.abc import Mapping
from typing import Any, TypedDict

import msgspec

from retinue.agents.budgets import Budget, Meters, checked_budget
from retinue.agents.instruct import Instruct
from retinue.agents.journal import Journal
from retinue.agents.output import Output, output_for
from retinue.checks import check_type, invalid, json_object
from retinue.messages.history import checked
from retinue.messages.parts import Message, Text
from retinue.messages.text import clean, to_json
from retinue.models.options import ModelOptions


class SendOptions(TypedDict, total=False):
    context: Mapping[str, Any] | None
    budget: Budget | None
    options: ModelOptions | None


class Send(msgspec.Struct, frozen=True):
    """The request for one turn. Its journal leads back to it, so the collector must see it."""

    message: Message
    output: Output | None
    context: dict[str, Any] | None = None
    budget: Budget | None = None
    options: ModelOptions | None = None
    meters: Meters = ()
    depth_left: int | None = None
    journal: Journal | None = None


def make_send(
    input: object,
    output: object,
    *,
    context: Mapping[str, Any] | None = None,
    budget: Budget | None = None,
    options: ModelOptions | None = None,
    **unknown: object,
) -> Send:
    if unknown:
        known = ", ".join(["output", *SendOptions.__annotations__])
        raise TypeError(f"A send has no option {min(unknown)!r}. Its options are: {known}.")
    if options is not None:
        check_type("options", options, ModelOptions)
    own_context = None if context is None else json_object("context", context)
    return Send(
        user_message(input), output_for(output), own_context, checked_budget(budget), options
    )


def user_message(input: object) -> Message:
    if isinstance(input, str):
        return Message("user", (Text(clean(input)),))
    if isinstance(input, Instruct):
        return Message("user", (Text(clean(input.render())), *input.files))
    try:
        if input is None or isinstance(input, bytes):
            raise ValueError(f"it is {type(input).__name__}")
        return Message("user", (Text(to_json(input)),))
    except ValueError as error:
        raise invalid(f"The input must be a str, an Instruct or a Struct, but {error}.") from None


def valid_history(history: Any) -> tuple[Message, ...]:
    try:
        return checked(history) if history != () else ()
    except ValueError as error:
        raise invalid(f"The history is not valid: {error}.") from None
