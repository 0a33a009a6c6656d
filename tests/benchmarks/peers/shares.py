"""Where Retinue's time goes: `python -m tests.benchmarks.peers.shares`. Needs py-spy.

A sample belongs to the garbage collector, or else to the innermost package on its stack, so that
the standard library and msgspec count for whoever called them.
"""

import re
import subprocess
import sys
import tempfile
import tracemalloc
from collections import Counter

from tests.benchmarks.peers.frameworks.retinue import Retinue
from tests.benchmarks.peers.sandbox import PROJECT
from tests.benchmarks.peers.tables import print_table
from tests.benchmarks.peers.workloads import adding_run

WORKLOADS = "turn", "long", "many", "stream_paced"
SAMPLES = 1500
OWNERS = {
    "collector": r"^gc_collect_main",
    "the workload": r"/tests/benchmarks/",
    "trio": r"/(trio|outcome)/|attrs generated methods (trio|outcome)",
    "httpx2": r"/(httpx2|httpcore2|h11)/",
    "retinue": r"/retinue/",
}


def owner_of(frames):
    """`frames` come innermost first."""
    found = (name for frame in frames for name, path in OWNERS.items() if re.search(path, frame))
    return next(found, None)


def cpu_shares(workload):
    counts = Counter()
    spy = ["py-spy", "record", "--rate=200", "--format=raw", "--native", "--full-filenames", "-o"]
    command = [sys.executable, "-m", __package__, "retinue", workload]
    while counts.total() < SAMPLES:
        with tempfile.NamedTemporaryFile("r") as stacks:
            subprocess.run([*spy, stacks.name, "--", *command], cwd=PROJECT, capture_output=True)
            lines = [line.rsplit(" ", 1) for line in stacks]
        assert lines, "py-spy took no sample. It needs leave to trace a process."
        for stack, count in lines:
            if "unrolled_run" in stack and "importlib" not in stack:
                counts[owner_of(reversed(stack.split(";")))] += int(count)
    return [100 * counts[name] / counts.total() for name in OWNERS]


async def memory_shares(fw):
    """Of the 1,000 turns of `many`, while they wait for their last request."""
    await adding_run(fw, 2)()
    tracemalloc.start(8)
    async with fw.trio.open_nursery() as nursery:
        nursery.start_soon(adding_run(fw, 2, delay=10, copies=1000))
        await fw.sleep(28)
        snapshot = tracemalloc.take_snapshot()
    sizes = Counter()
    for group in snapshot.statistics("traceback"):
        sizes[owner_of(frame.filename for frame in reversed(group.traceback))] += group.size
    return [100 * sizes[name] / sizes.total() for name in OWNERS]


def main():
    rows = [[workload, *cpu_shares(workload)] for workload in WORKLOADS]
    rows.append(["many, memory", *Retinue().drive(memory_shares)])
    print_table(["percent", *OWNERS], rows)


if __name__ == "__main__":
    main()
