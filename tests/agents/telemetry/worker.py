"""Hosts one kind until stdin closes, then prints its spans as JSON."""

import json
import sys

import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from retinue import Agent, Supervisor
from retinue.testing import ScriptedModel


async def main():
    async with Supervisor(store=sys.argv[1]) as s:
        s.host("archive", lambda id: Agent(ScriptedModel(["Filed."], name="far"), name="archive"))
        await trio.to_thread.run_sync(sys.stdin.read)


exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
trio.run(main)
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
