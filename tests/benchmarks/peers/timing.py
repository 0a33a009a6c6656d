"""Reading the clock and the memory."""

import statistics
import time
from pathlib import Path


async def measure(job, *, rounds, batch=1, warmup=1):
    """Median (CPU, wall) seconds per call of `job`."""
    for _ in range(warmup):
        await job()
    cpu, wall = [], []
    for _ in range(rounds):
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        for _ in range(batch):
            await job()
        cpu.append((time.process_time() - cpu_start) / batch)
        wall.append((time.perf_counter() - wall_start) / batch)
    return statistics.median(cpu), statistics.median(wall)


def memory_kib(field):
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0])
