"""The settings of a request that mean the same at every provider."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, TypeAlias, TypeVar, final, get_args

import attrs
import msgspec

from retinue.actors.job import Job
from retinue.checks import check_amount, check_choice, check_count, check_type, invalid, json_object
from retinue.messages.events import RequestRetried, TextDelta, ThinkingDelta
from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.messages.parts import Message, Part, Text, Thinking
from retinue.messages.sizes import BYTES_PER_TOKEN, estimate_tokens
from retinue.messages.specs import ProviderTool, ToolSpec
from retinue.messages.text import clean, to_json
from retinue.messages.usage import NO_USAGE, Usage
from retinue.models.prices import Price, cost_at
from retinue.models.protocols.think_tags import Sorter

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


Finish: TypeAlias = Literal["done", "max-output", "pause"]


class ModelRequest(msgspec.Struct, frozen=True, gc=False):
    """One step's question. `output_schema`, if given, is a JSON Schema whose root is an object."""

    messages: Sequence[Message]
    system: str | None = None
    tools: Sequence[ToolSpec | ProviderTool] = ()
    options: ModelOptions = DEFAULT_OPTIONS
    output_schema: dict[str, Any] | None = None


class ModelResponse(msgspec.Struct, frozen=True):
    """One step's whole answer.

    Give each `ToolCall` the provider's id, or `""`: the agent moves it to `wire_id`. A `finish`
    of `"pause"` asks for another request with no new input. `origin` becomes the message's.
    """

    parts: Sequence[Part]
    finish: Finish = "done"
    origin: str | None = None


ModelOutcome: TypeAlias = ModelResponse | ModelFailure | RefusalFailure


class Model(ABC):
    """Subclass this and define `respond`. One instance may serve many agents at once."""

    name: str = "custom"
    """The key of this model in `Usage.by_model`."""

    price: Price | None = None
    """What `Usage.usd` and `usd` budgets are worked out from."""

    native_search: bool = False
    """Whether the provider can search the web itself."""

    _provider = "custom"  # as OpenTelemetry names it
    _only_reads = False  # whether it can be trusted with the history's own messages

    @abstractmethod
    async def respond(self, request: ModelRequest, stream: ModelStream) -> ModelOutcome:
        """Answer one request, and tell `stream` of text and usage as they arrive.

        Return what the provider can be expected to get wrong. An exception crashes the agent.
        """

    @property
    def _server(self) -> dict[str, Any]:
        """Where its requests go, as span attributes."""
        return {}

    def _cost(self, usage: Usage) -> float | None:
        """The dollars for one request's usage, if they are known."""
        return None if self.price is None else cost_at(self.price, usage)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


T = TypeVar("T")


@final
class ModelStream:
    """Turns one request's progress into events and usage, which survive a failure or an abort."""

    __slots__ = (
        "_admit", "_context_tokens", "_first_prompt", "_job", "_latest", "_model", "_muted",
        "_refusal", "_requests", "_shown", "_sorter", "_total",
    )  # fmt: skip

    def __init__(self, job: Job, model: Model, admit: Callable[[Model], bool] | None) -> None:
        self._admit = admit
        self._job = job
        self._model = model
        self._shown: list[TextDelta | ThinkingDelta] = []
        self._muted = False
        self._refusal: Exception | None = None  # A test forbids this request the network.
        self._requests = 1
        self._sorter: Sorter | None = None
        self._context_tokens = 0
        self._first_prompt: int | None = None
        self._latest = self._total = NO_USAGE

    def text(self, delta: str) -> None:
        """Show the next piece of visible text."""
        if delta and self._sorter is not None:
            self._sorter.add(delta)
        else:
            self._say(delta)

    def thinking(self, delta: str) -> None:
        """Show the next piece of reasoning."""
        if delta:
            self._show(ThinkingDelta(self._job.path, self._job.call_id, clean(delta)))

    def report_usage(self, usage: Usage) -> None:
        """Say what this request has used so far. Each report replaces the one before."""
        self._latest, self._context_tokens = usage, usage.input_tokens + usage.output_tokens

    # The rest is for Retinue's own models and turn loop.

    def _say(self, delta: str) -> None:
        if delta:
            self._show(TextDelta(self._job.path, self._job.call_id, clean(delta)))

    def _sort(self, *, opened: bool) -> None:
        """Show this attempt's text between `<think>` tags as thinking."""
        self._sorter = Sorter(self.thinking, self._say, opened=opened)

    def _end_sorting(self) -> bool:
        """Show what was held back, and say whether the text was taken to start as thinking."""
        sorter, self._sorter = self._sorter, None
        assert sorter is not None
        sorter.finish()
        return sorter.opened

    def _ran_tools(self, first_prompt: int = 0) -> None:
        """The provider ran tools of its own, so its usage is a sum over several passes.

        `first_prompt` is the tokens that the first pass read, if the provider has told.
        """
        self._first_prompt = first_prompt

    def _ended_at(self, context_tokens: int) -> None:
        """The provider has told the size of its last pass."""
        self._context_tokens, self._first_prompt = context_tokens, None

    def _measure(self, request: ModelRequest, reply: ModelResponse) -> None:
        """Where the usage is such a sum, work out what the next request will carry."""
        if self._first_prompt is None:
            return
        prompt = self._first_prompt or (
            len(f"{request.system}{request.tools}") // BYTES_PER_TOKEN
            + sum(estimate_tokens(each) + _carried(each.parts) for each in request.messages)
        )
        size = prompt + self._latest.output_tokens + _carried(reply.parts)
        self._context_tokens = min(self._context_tokens, size)

    def _show(self, delta: TextDelta | ThinkingDelta) -> None:
        if not self._muted:
            self._shown.append(delta)
            self._job.emit(delta)

    def _may_retry(self) -> bool:
        """Whether another attempt would show no text twice."""
        return self._muted or not self._shown

    def _service(self, kind: type[T]) -> T:
        """The supervisor's one `kind`, such as its connections."""
        return self._job.cell.root.service(kind)

    def _retrying(self, failure: ModelFailure, delay: float) -> None:
        """Another attempt follows. The failed one's tokens count, but it is the same request."""
        self._bank()
        self._job.emit(RequestRetried(self._job.path, self._job.call_id, failure, delay))

    def _switch(self, model: Model, failure: ModelFailure) -> bool:
        """Ask for a request to another model, whose text cannot continue any that was shown."""
        if self._admit is not None and not self._admit(model):
            return False
        self._retrying(failure, 0.0)
        self._model, self._requests = model, 1
        self._muted |= bool(self._shown)
        return True

    def _bank(self) -> Usage:
        """Add the current attempt to the request's total, and return that."""
        last = self._latest
        counts = (
            last.input_tokens, last.output_tokens, self._requests, last.cache_read_tokens,
            last.cache_write_tokens, last.reasoning_tokens,
            self._model._cost(last) if last.usd is None else last.usd,
        )  # fmt: skip
        usage = Usage(*counts, {self._model.name: Usage(*counts, NO_USAGE.by_model)})
        self._total = usage if self._total is NO_USAGE else self._total + usage
        self._latest, self._requests = NO_USAGE, 0
        self._sorter = self._first_prompt = None
        return self._total

    def _partial(self) -> Message | None:
        """What has been shown, as a message."""
        parts = [
            (Text if kind is TextDelta else Thinking)("".join(delta.text for delta in run))
            for kind, run in groupby(self._shown, type)
        ]
        return Message("assistant", tuple(parts)) if parts else None


def _carried(parts: Iterable[Part]) -> int:
    """Roughly the tokens of a provider's own calls and results, which ride on empty texts."""
    carriers = [part.native for part in parts if type(part) is Text and not part.text]
    return sum(len(to_json(native)) for native in carriers) // BYTES_PER_TOKEN
