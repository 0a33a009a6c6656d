"""The workloads. Each checks its own results."""

import gc
import statistics
import subprocess
import sys
import time

from tests.benchmarks.peers.mock import TOKEN, mock_server
from tests.benchmarks.peers.script import CALLS, PROMPT, Script, add
from tests.benchmarks.peers.timing import measure, memory_kib


def checked_run(fw, agent, answer, *, model_calls, add_calls, copies=1):
    async def job():
        CALLS.clear()
        if copies == 1:
            answers = [await fw.run(agent, PROMPT)]
        else:
            answers = await fw.together(lambda: fw.run(fw.share(agent), PROMPT), copies)
        assert answers == [answer] * copies, answers[:3]
        assert (CALLS["model"], CALLS["add"]) == (model_calls * copies, add_calls * copies), CALLS

    return job


def adding_run(fw, steps, delay=0.0, copies=1):
    agent = fw.agent(fw.model(Script(steps=steps, delay=delay)), [fw.tool(add)])
    counts = {"model_calls": steps + 1, "add_calls": steps, "copies": copies}
    return checked_run(fw, agent, f"done {steps}", **counts)


def checked_stream(fw, server, deltas, gap_ms=0, copies=1):
    agent = fw.http_agent(f"{server}/{deltas}/{gap_ms}")

    async def one():
        received = []
        await fw.stream(fw.share(agent), received.append)
        assert received == [TOKEN] * deltas, (len(received), received[:3])

    return one if copies == 1 else lambda: fw.together(one, copies)


async def turn(fw):
    """A fresh conversation: model, one `add` call, model."""
    cpu, _ = await measure(adding_run(fw, 1), rounds=7, batch=100, warmup=30)
    return {"us": cpu * 1e6}


async def long(fw):
    """One conversation of 20, then of 200, sequential tool steps."""
    at_20, _ = await measure(adding_run(fw, 20), rounds=9)
    at_200, _ = await measure(adding_run(fw, 200), rounds=3, warmup=0)
    return {"20_ms": at_20 * 1e3, "200_ms": at_200 * 1e3, "growth": at_200 / at_20}


async def fanout(fw):
    """One step makes 100 calls to a tool that runs a child agent; each child answers at once."""
    child = fw.delegation(fw.agent(fw.model(Script()), []))
    parent = fw.agent(fw.model(Script(children=100)), [child])
    job = checked_run(fw, parent, "done 100", model_calls=102, add_calls=0)
    cpu, _ = await measure(job, rounds=7)
    return {"ms": cpu * 1e3}


async def many(fw):
    """1,000 concurrent runs of one agent definition, each 3 model calls of 50 ms and 2 tools."""
    await adding_run(fw, 2)()
    before = memory_kib("VmRSS")
    cpu, wall = await measure(adding_run(fw, 2, delay=0.05, copies=1000), rounds=1, warmup=0)
    peak = memory_kib("VmHWM")
    return {
        "wall_s": wall,
        "cpu_s": cpu,
        "peak_mib": peak / 1024,
        "added_mib": (peak - before) / 1024,
    }


async def lag(fw):
    """How late the asyncio loop wakes a 1 ms timer, while 200 turns at a time saturate it."""
    job, delays = adding_run(fw, 1, copies=200), []

    async def watch():
        while True:
            due = time.perf_counter() + 0.001
            await fw.sleep(0.001)
            delays.append(time.perf_counter() - due)

    await job()
    watcher = fw.asyncio.create_task(watch())
    for _ in range(10):
        await job()
    watcher.cancel()
    return {
        "median_wall_ms": statistics.median(delays) * 1e3,
        "p99_wall_ms": statistics.quantiles(delays, n=100, method="inclusive")[-1] * 1e3,
        "worst_wall_ms": max(delays) * 1e3,
    }


async def idle(fw):
    """10,000 agents constructed (LLM peers) or started (the others): RSS growth and time."""
    count = 10_000
    async with fw.spawner() as spawn:
        await spawn(10)
        gc.collect()
        before, start = memory_kib("VmRSS"), time.process_time()
        agents = await spawn(count)
        cpu = time.process_time() - start
        gc.collect()
        added = memory_kib("VmRSS") - before
        assert len(set(map(id, agents))) == count
    return {"kib": added / count, "us": cpu / count * 1e6}


async def stream_http(fw):
    """Responses written in one burst: 1 stream of 2,000 deltas, then 200 streams of 100."""
    with mock_server() as server:
        single, _ = await measure(checked_stream(fw, server, 2000), rounds=5)
        crowd, _ = await measure(checked_stream(fw, server, 100, copies=200), rounds=1, warmup=0)
    return {"us_per_delta": single / 2000 * 1e6, "200x100_s": crowd}


async def stream_paced(fw):
    """Deltas written one by one, as a model does: 20 streams of 200, 10 ms apart."""
    with mock_server() as server:
        await checked_stream(fw, server, 100)()
        job = checked_stream(fw, server, 200, gap_ms=10, copies=20)
        cpu, _ = await measure(job, rounds=1, warmup=0)
    return {"us_per_delta": cpu / 4000 * 1e6}


async def import_time(fw):
    """A new interpreter that only imports what an OpenAI-compatible agent needs."""

    def python(code):
        async def job():
            subprocess.run([sys.executable, "-c", code], check=True)

        return job

    _, wall = await measure(python(fw.imports), rounds=3)
    _, bare = await measure(python("pass"), rounds=3)
    return {"wall_ms": wall * 1e3, "bare_python_ms": bare * 1e3}


async def ask(fw):
    """10,000 request/reply round trips to one actor, one at a time and all sent up front."""
    values, expected = range(10_000), list(range(1, 10_001))
    metrics = {}
    async with fw.asker() as modes:
        for mode in modes:

            async def job(mode=mode):
                assert await mode(values) == expected

            cpu, wall = await measure(job, rounds=3)
            metrics[f"{mode.__name__}_per_cpu_s"] = len(values) / cpu
            metrics[f"{mode.__name__}_per_wall_s"] = len(values) / wall
    return metrics


WORKLOADS = {
    "turn": turn,
    "long": long,
    "fanout": fanout,
    "many": many,
    "lag": lag,
    "idle": idle,
    "stream_http": stream_http,
    "stream_paced": stream_paced,
    "import": import_time,
    "ask": ask,
}
