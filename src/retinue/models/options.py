"""The settings of a request that mean the same at every provider."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import attrs

from retinue.checks import check_amount, check_choice, check_count, check_type, invalid, json_object

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@attrs.frozen(kw_only=True)
class ModelOptions:
    """The settings of a request. `None` leaves one to the provider.

    `reasoning` is an effort, or a number of tokens. `tool_choice` is `"auto"`, `"none"`,
    `"required"` or a tool's name; the last two bind only a turn's first step, so that the turn
    can end. `extra` is merged into the request body.
    """

    max_output_tokens: int | None = None
    temperature: float | None = None
    reasoning: Effort | int | None = None
    tool_choice: str | None = None
    extra: Mapping[str, Any] | None = None

    def __attrs_post_init__(self) -> None:
        if self.max_output_tokens is not None:
            check_count("max_output_tokens", self.max_output_tokens)
        if self.temperature is not None:
            check_amount("temperature", self.temperature)
        if isinstance(self.reasoning, int):
            check_count("reasoning", self.reasoning)
        elif self.reasoning is not None:
            check_choice("reasoning", self.reasoning, get_args(Effort))
        if self.tool_choice is not None:
            check_type("tool_choice", self.tool_choice, str)
            if not self.tool_choice.isprintable():
                raise invalid(f"tool_choice is a mode or a tool's name, not {self.tool_choice!r}.")
        if self.extra is not None:
            json_object("extra", self.extra)


DEFAULT_OPTIONS = ModelOptions()


def overlay(base: ModelOptions, top: ModelOptions) -> ModelOptions:
    """`base`, with each setting that `top` gives."""
    given = attrs.asdict(top, recurse=False, filter=lambda _, value: value is not None)
    if base.extra and top.extra:
        given["extra"] = {**base.extra, **top.extra}
    return attrs.evolve(base, **given)
