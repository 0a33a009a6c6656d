"""The spans and metrics of one turn, by the GenAI conventions."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from opentelemetry import context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context

from retinue.actors.cell import logger
from retinue.agents.results import Err, Result
from retinue.agents.telemetry import content
from retinue.agents.telemetry.instruments import Instruments, current_instruments
from retinue.errors import RetinueError
from retinue.messages.failures import Failure, ModelFailure
from retinue.messages.parts import ToolCall, ToolResult
from retinue.messages.usage import NO_USAGE, Usage
from retinue.models.model import ModelRequest, RequestTracker, provider_of, server_of

if TYPE_CHECKING:
    from retinue.agents.turn import ActiveTurn

T = TypeVar("T")

_FINISH_REASONS = {"done": "stop", "max-output": "length", "pause": "pause"}


def spans_for(turn: ActiveTurn) -> Spans | None:
    instruments = current_instruments()
    return None if instruments is None else Spans(turn, instruments)


class Spans:
    """Each method wraps one piece of a turn in its span."""

    def __init__(self, turn: ActiveTurn, instruments: Instruments) -> None:
        self._turn = turn
        self._instruments = instruments
        self._has_content = content.is_wanted()
        self._unmetered = NO_USAGE

    def add(self, usage: Usage) -> None:
        """What this turn itself spends. Its children meter their own."""
        self._unmetered += usage

    async def turn(self, work: Awaitable[Result[Any] | None]) -> Result[Any] | None:
        turn, job, agent = self._turn, self._turn.job, self._turn.agent
        labels = _labels("invoke_agent", agent._provider())
        is_hosted = turn.journal is not None and job.parent is None
        # A generated name, such as agent-7, would give each conversation a span name of its own.
        kind = agent.name.partition("/")[0] if is_hosted else None
        name = agent._role if agent._is_named else kind
        facts = {
            "gen_ai.agent.name": name,
            "gen_ai.conversation.id": agent.name if is_hosted else None,
            "retinue.handle.id": job.id,
            "retinue.path": job.path,
        }
        with self._span(name, labels | facts) as span:
            job.tallies = (*turn.meters, self)
            try:
                result = await work
            finally:
                job.tallies = turn.meters  # or an old handle would keep the agent in memory
                _describe(span, _usage(job.usage))
                self._meter(labels)
            if job.aborted:
                _fail(span, self._why_cut())
            elif isinstance(result, Err):
                self._fail_with(span, result.error)
            if self._has_content:
                _describe(span, content.of_turn(turn.send.message, turn.summary.messages))
            return result

    async def request(
        self, work: Awaitable[Failure | None], request: ModelRequest, stream: RequestTracker
    ) -> Failure | None:
        self._meter(_labels("execute_tool", self._turn.agent._provider()))  # what tools reported
        model, began = stream.model, time.perf_counter()
        labels = _labels("chat", provider_of(model)) | {"gen_ai.request.model": model.name}
        labels |= server_of(model)
        facts = {
            "gen_ai.request.max_tokens": request.options.max_output_tokens,
            "gen_ai.request.temperature": request.options.temperature,
            "gen_ai.output.type": "json" if request.output_schema else None,
            **(content.of_request(request) if self._has_content else {}),
        }
        with self._span(model.name, labels | facts, SpanKind.CLIENT) as span:
            error_type: str | None = None
            try:
                if failure := await work:
                    error_type = self._fail_with(span, failure)
                else:
                    self._describe_step(span)
                return failure
            except BaseException as error:
                error_type = self._type_of(error)
                raise
            finally:
                _describe(span, _usage(self._unmetered))
                span.set_attribute("gen_ai.response.model", stream.model.name)
                self._meter(labels)
                labels |= {"error.type": error_type} if error_type else {}
                self._instruments.durations.record(time.perf_counter() - began, labels)

    async def call(
        self, work: Awaitable[tuple[ToolResult, T]], call: ToolCall
    ) -> tuple[ToolResult, T]:
        facts = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
            **(content.of_call(call) if self._has_content else {}),
        }
        with self._span(call.name, facts) as span:
            result, ending = await work
            if isinstance(ending, BaseException):
                _fail(span, self._type_of(getattr(ending, "error", ending)))
            elif result.is_error:
                _fail(span, "tool_error")
            if self._has_content:
                span.set_attribute("gen_ai.tool.call.result", result.content)
            return result, ending

    @contextmanager
    def _span(
        self, subject: str | None, facts: dict[str, Any], kind: SpanKind = SpanKind.INTERNAL
    ) -> Iterator[Span]:
        """An exception's text can quote a conversation, so only its type is recorded."""
        name = f"{facts['gen_ai.operation.name']} {subject or ''}".rstrip()
        span: Span = INVALID_SPAN
        with _harmless():
            span = self._instruments.tracer.start_span(name, kind=kind, attributes=_known(facts))
        token = context.attach(set_span_in_context(span))
        try:
            yield span
        except BaseException as error:
            _fail(span, self._type_of(error))
            raise
        finally:
            context.detach(token)
            with _harmless():
                span.end()

    def _type_of(self, error: BaseException) -> str:
        if not isinstance(error, Exception):
            return self._why_cut()
        return error.code if isinstance(error, RetinueError) else type(error).__qualname__

    def _why_cut(self) -> str:
        return "SUSPENDED" if self._turn._is_suspended else "ABORTED"

    def _describe_step(self, span: Span) -> None:
        held = self._turn.held
        step = held[0] if held else self._turn.progress.step
        assert step is not None
        reason = "tool_call" if step.message.calls else _FINISH_REASONS[step.finish]
        span.set_attribute("gen_ai.response.finish_reasons", [reason])
        if self._has_content and not held:
            _describe(span, content.of_response(step.message, reason))

    def _fail_with(self, span: Span, failure: Failure) -> str:
        kind = (failure.type if isinstance(failure, ModelFailure) else None) or failure.kind
        _fail(span, kind, failure.message if self._has_content else None)
        return kind

    def _meter(self, labels: dict[str, Any]) -> None:
        spent, self._unmetered = self._unmetered, NO_USAGE
        for model, usage in (spent.by_model or {"": spent}).items():
            for kind, count in ("input", usage.input_tokens), ("output", usage.output_tokens):
                if count:
                    more = {"gen_ai.response.model": model or None, "gen_ai.token.type": kind}
                    self._instruments.tokens.record(count, _known(labels | more))


def _labels(operation: str, provider: str) -> dict[str, Any]:
    return {"gen_ai.operation.name": operation, "gen_ai.provider.name": provider}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "retinue.usage.usd": usage.usd,
    }


@contextmanager
def _harmless() -> Iterator[None]:
    """The SDK lets a sampler's or a processor's exception through. It must not cost a result."""
    try:
        yield
    except Exception:
        logger.exception("OpenTelemetry failed on a span")


def _fail(span: Span, kind: str, description: str | None = None) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, description)


def _describe(span: Span, facts: dict[str, Any]) -> None:
    span.set_attributes(_known(facts))


def _known(facts: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if value is not None}
