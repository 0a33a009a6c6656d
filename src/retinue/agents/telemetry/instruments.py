"""What Retinue takes from the providers that the program has installed."""

import functools

from opentelemetry import metrics, trace

# The API's own providers do nothing. Libraries import it without installing any other.
_INERT = ("opentelemetry.trace", "opentelemetry.metrics")


class Instruments:
    """The buckets are those that the GenAI conventions advise."""

    def __init__(self, tracers: trace.TracerProvider, meters: metrics.MeterProvider) -> None:
        self.tracer = tracers.get_tracer("retinue")
        meter = meters.get_meter("retinue")
        self.tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Input and output tokens used.",
            explicit_bucket_boundaries_advisory=[4**n for n in range(14)],
        )
        self.durations = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "How long a model request took.",
            explicit_bucket_boundaries_advisory=[2**n / 100 for n in range(14)],
        )


def current_instruments() -> Instruments | None:
    return _instruments_of(trace.get_tracer_provider(), metrics.get_meter_provider())


@functools.lru_cache(maxsize=1)
def _instruments_of(
    tracers: trace.TracerProvider, meters: metrics.MeterProvider
) -> Instruments | None:
    if all(type(provider).__module__.startswith(_INERT) for provider in (tracers, meters)):
        return None
    return Instruments(tracers, meters)
