"""A trace's way through mailboxes and stores. It travels with the message, not with the task.

Until the program has imported OpenTelemetry there can be no trace, so nothing here imports it.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from opentelemetry.context import Context

T = TypeVar("T")


def current_trace() -> Context | None:
    if "opentelemetry.context" not in sys.modules:
        return None
    import opentelemetry.context

    return opentelemetry.context.get_current()


async def within(trace: Context, work: Awaitable[T]) -> T:
    import opentelemetry.context

    token = opentelemetry.context.attach(trace)
    try:
        return await work
    finally:
        opentelemetry.context.detach(token)


def trace_headers() -> dict[str, str]:
    """The current span as W3C headers. Baggage is left out, since it could put keys in a store."""
    headers: dict[str, str] = {}
    if current_trace():
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers


def trace_in(headers: Mapping[str, str]) -> Context | None:
    if current_trace() is None:
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(headers)
