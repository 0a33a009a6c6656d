"""What a turn costs while it only waits, in its worker's memory and in renewals of its lease.

Run `python -m tests.benchmarks.durability.waiting` on Linux, with RETINUE_VALKEY_SERVER set. It has
no target: its figures go into the sizing of a deployment.
"""

import time
from pathlib import Path

import trio

from retinue import Supervisor
from tests.benchmarks.durability.growth import field, valkey
from tests.benchmarks.durability.workload import KIND, host

TURNS = 2000
SECONDS = 15


def resident_kib():
    return field("VmRSS", Path("/proc/self/status").read_text())


async def measure(server):
    def gauges():
        return time.perf_counter(), time.process_time(), server.server_seconds()

    async with Supervisor(store=server.url, drain_timeout=0) as s:
        host(s, latency=3600, max_running=TURNS)
        empty = resident_kib()
        handles = [s.address(KIND, str(id)).send("7") for id in range(TURNS)]
        for handle in handles:
            while handle.state == "queued":
                await trio.sleep(0.1)
        await trio.sleep(2)  # for their first writes
        before = gauges()
        await trio.sleep(SECONDS)
        wall, cpu, on_server = (now - was for now, was in zip(gauges(), before, strict=True))
        assert {handle.state for handle in handles} == {"running"}
        scale = 1e6 / wall / TURNS
        print(
            f"Each of {TURNS:,} waiting turns: {(resident_kib() - empty) / TURNS:.0f} KiB. Each "
            f"second: {cpu * scale:.0f} microseconds of CPU, {on_server * scale:.0f} on the server"
        )


if __name__ == "__main__":
    with valkey() as server:
        trio.run(measure, server)
