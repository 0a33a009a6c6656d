"""What tracing, asyncio and the bridge cost: `python -m tests.benchmarks.embedding`.

Each case runs in a process of its own, in turn with the others. A figure is the median of the
rounds, and counts the CPU time of every thread.
"""

import asyncio
import statistics
import subprocess
import sys
import time

import trio

from retinue import Actor, Agent, Supervisor, generate
from retinue.bridge import Bridge
from retinue.testing import ScriptedModel, call

ROUNDS, COUNT = 7, 2000


async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


MODEL = ScriptedModel(
    lambda request: "3" if request.messages[-1].results else call(add, a=1, b=2), record=False
)


class Echo(Actor):
    async def receive(self, message):
        return message


async def timed(once):
    for _ in range(100):
        await once()
    start = time.process_time()
    for _ in range(COUNT):
        await once()
    return (time.process_time() - start) / COUNT * 1e6


async def turns():
    async def once():
        assert (await s.spawn(Agent(MODEL, tools=[add])).ask("1 + 2?")).response == "3"

    async with Supervisor() as s:
        return await timed(once)


def unconfigured():
    import opentelemetry.trace  # noqa: F401

    return trio.run(turns)


def configured():
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Counter(SpanProcessor):
        ended = 0

        def on_end(self, span):
            self.ended += 1

    provider = TracerProvider()
    provider.add_span_processor(counter := Counter())
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    figure = trio.run(turns)
    assert counter.ended == 4 * (COUNT + 100)
    return figure


async def asks(block):
    async def once():
        assert await echo.ask(1) == 1

    async with block as s:
        echo = s.spawn(Echo())
        return await timed(once)


def blocking_asks():
    async def once():
        assert echo.ask(1) == 1

    with Bridge() as s:
        echo = s.spawn(Echo())
        return asyncio.run(timed(once))


async def one_turn():
    assert (await generate(MODEL, "1 + 2?", tools=[add])).response == "3"


async def beside_a_supervisor():
    async with Supervisor():
        return await timed(one_turn)


TABLES = {
    "A turn, with OpenTelemetry": {
        "not imported": lambda: trio.run(turns),
        "imported, with no provider": unconfigured,
        "recording spans and metrics": configured,
    },
    "An `ask`": {
        "under trio": lambda: trio.run(asks, Supervisor()),
        "under asyncio": lambda: asyncio.run(asks(Supervisor())),
        "through `async with Bridge()`": lambda: asyncio.run(asks(Bridge())),
        "through `with Bridge()`": blocking_asks,
    },
    "`generate`": {
        "under trio": lambda: trio.run(timed, one_turn),
        "under asyncio, with a supervisor open": lambda: asyncio.run(beside_a_supervisor()),
        "under asyncio, with none": lambda: asyncio.run(timed(one_turn)),
    },
}


def measure(title, case):
    return float(subprocess.check_output([sys.executable, "-m", __spec__.name, title, case]))


def main():
    for title, cases in TABLES.items():
        rounds = [[measure(title, case) for case in cases] for _ in range(ROUNDS)]
        medians = [statistics.median(figures) for figures in zip(*rounds, strict=True)]
        print(f"| {title} | CPU µs | Ratio |\n|---|---|---|")
        for case, median in zip(cases, medians, strict=True):
            print(f"| {case} | {median:.0f} | {median / medians[0]:.2f} |")
        print()


if __name__ == "__main__":
    print(TABLES[sys.argv[1]][sys.argv[2]]()) if sys.argv[1:] else main()
