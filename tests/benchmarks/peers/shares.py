"""Where Retinue's time and memory go: `python -m tests.benchmarks.peers.shares`. Needs py-spy.

A sample belongs to the innermost of `OWNERS` on its stack, so that the standard library, msgspec
and the garbage collector count for whoever called them.
"""

import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter

from tests.benchmarks.peers.frameworks.retinue import Retinue
from tests.benchmarks.peers.sandbox import PROJECT, isolated
from tests.benchmarks.peers.tables import print_table
from tests.benchmarks.peers.workloads import WORKLOADS, adding_run

PROFILED = "turn", "long", "fanout", "many", "stream_http", "stream_paced", "ask"
SECONDS = 20
OWNERS = {
    "the workload": r"/tests/benchmarks/",
    "trio": r"/(trio|outcome|sniffio)/|attrs generated methods (trio|outcome)",
    "httpx2": r"/(httpx2|httpcore2|h11)/",
    "retinue": r"/retinue/",
}


def owner_of(frames):
    """The owner and its frame. `frames` come outermost first."""
    return next(
        (owner, frame)
        for frame in reversed(frames)
        for owner, path in OWNERS.items()
        if re.search(path, frame)
    )


def row(name, stacks):
    """Each owner's share of the weighted `stacks`, then that of Retinue's heaviest place."""
    owners, places = Counter(), Counter()
    for frames, weight in stacks:
        owner, frame = owner_of(frames)
        owners[owner] += weight
        if owner == "retinue":
            places[re.sub(r"/.*/retinue/", "", frame)] += weight
    [(place, weight)] = places.most_common(1)
    shares = [
        round(100 * part / owners.total()) for part in (*map(owners.__getitem__, OWNERS), weight)
    ]
    return [name, *map(str, shares), place]


def cpu_stacks(workload):
    spy = ["py-spy", "record", "--rate=250", "--format=raw", "--nolineno", "--full-filenames"]
    with tempfile.NamedTemporaryFile("r") as samples:
        command = [*spy, "-o", samples.name, "--", sys.executable, "-m", __spec__.name, workload]
        subprocess.run(command, cwd=PROJECT, stdout=subprocess.DEVNULL, check=False)
        lines = [line.rsplit(" ", 1) for line in samples if "unrolled_run" in line]
    assert lines, "py-spy took no sample. It needs leave to trace a process."
    return [(stack.split(";"), int(count)) for stack, count in lines if "importlib" not in stack]


async def memory_stacks(fw):
    """What the 1,000 turns of `many` hold while they wait for their last request."""
    await adding_run(fw, 2)()
    tracemalloc.start(8)
    async with fw.trio.open_nursery() as nursery:
        nursery.start_soon(adding_run(fw, 2, delay=5, copies=1000))
        await fw.sleep(14.5)
        groups = tracemalloc.take_snapshot().statistics("traceback")
    return [([frame.filename for frame in group.traceback], group.size) for group in groups]


def repeat(workload):
    async def again_and_again(fw):
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            await WORKLOADS[workload](fw)

    with isolated():
        Retinue().drive(again_and_again)


def main():
    rows = [row(workload, cpu_stacks(workload)) for workload in PROFILED]
    rows.append(row("many, memory", Retinue().drive(memory_stacks)))
    print_table(["percent", *OWNERS, "its heaviest place", "which is"], rows)


if __name__ == "__main__":
    repeat(sys.argv[1]) if sys.argv[1:] else main()
