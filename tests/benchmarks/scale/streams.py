"""Many agents streaming at once over sockets: `python -m tests.benchmarks.scale.streams`.

The server, in another process, spaces its deltas so that all streams together get the same number
a second, whatever their count. A backlog would make them cheaper, since one read would bring
several.
"""

import resource
import statistics
import time

import trio

from retinue import Agent, RequestRetried, Supervisor, TextDelta
from retinue.models import ChatCompletions
from tests.benchmarks.peers.mock import TOKEN, mock_server
from tests.benchmarks.peers.timing import memory_kib

FEW, MANY, DELTAS, PER_SECOND = 100, 10_000, 30, 2000


async def cpu_per_delta(server, count):
    """With each stream's connection and turn, which its deltas share."""
    url = f"{server}/{DELTAS}/{count * 1000 // PER_SECOND}"
    model = ChatCompletions("mock", base_url=url, api_key="")
    begun = ended = 0

    async def listen(agent):
        nonlocal begun, ended
        handle, received = agent.send("go"), 0
        async for event in handle.events():
            assert not isinstance(event, RequestRetried), event
            if isinstance(event, TextDelta):
                begun += not received
                received += 1
        assert received == DELTAS and (await handle.result()).unwrap() == TOKEN * DELTAS
        assert begun == count, f"one stream ended when only {begun} had begun"
        ended += 1

    start = time.process_time()
    async with Supervisor() as supervisor, trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(listen, supervisor.spawn(Agent(model)))
    assert ended == count
    return (time.process_time() - start) / (count * DELTAS)


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with mock_server() as server:
        before = [trio.run(cpu_per_delta, server, FEW) for _ in range(6)][1:]
        resident = memory_kib("VmRSS")
        many = trio.run(cpu_per_delta, server, MANY)
        added = (memory_kib("VmHWM") - resident) / MANY
        few = statistics.median(before + [trio.run(cpu_per_delta, server, FEW) for _ in range(5)])
    print(f"| µs a delta among {FEW} | Among {MANY:,} | Ratio | KiB a stream |\n|---|---|---|---|")
    print(f"| {few * 1e6:.0f} | {many * 1e6:.0f} | {many / few:.2f} | {added:.0f} |")


if __name__ == "__main__":
    main()
