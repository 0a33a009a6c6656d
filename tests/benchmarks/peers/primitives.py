"""What trio's and msgspec's own operations cost."""

import functools
import sys
from collections import deque

from tests.benchmarks.peers.script import add
from tests.benchmarks.peers.timing import measure


async def primitives(fw):
    """What the pieces of the floor cost, in microseconds each unless named otherwise."""
    import tracemalloc

    trio, msgspec = fw.trio, fw.msgspec
    _, (_, decode_arguments) = fw.tool(add)
    history = [fw.message("tool", "x" * 200, "c0")] * 400
    sender, receiver = trio.open_memory_channel(1)
    limiter, already_set = trio.CapacityLimiter(1), trio.Event()
    already_set.set()

    async def empty_call():
        pass

    async def checkpoint():
        await trio.lowlevel.checkpoint()

    async def checkpoint_if_cancelled():
        await trio.lowlevel.checkpoint_if_cancelled()

    async def cancel_shielded_checkpoint():
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def wait_on_set_event():
        await already_set.wait()

    async def cancel_scope():
        with trio.CancelScope():
            pass

    async def fail_after():
        with trio.fail_after(600):
            pass

    async def delivered_cancel():
        with trio.CancelScope() as scope:
            scope.cancel()
            await trio.lowlevel.checkpoint()

    async def nursery_of(tasks):
        async with trio.open_nursery() as nursery:
            for _ in range(tasks):
                nursery.start_soon(empty_call)

    async def channel_send_receive():
        await sender.send(0)
        await receiver.receive()

    async def capacity_limiter():
        async with limiter:
            pass

    async def to_thread():
        await trio.to_thread.run_sync(int)

    async def decode_tool_arguments():
        decode_arguments('{"a":1,"b":2}')

    async def encode_400_messages():
        msgspec.json.encode(history)

    jobs = {
        job.__name__: job
        for job in (
            empty_call, checkpoint, checkpoint_if_cancelled, cancel_shielded_checkpoint,
            wait_on_set_event, cancel_scope, fail_after, delivered_cancel, channel_send_receive,
            capacity_limiter, to_thread, decode_tool_arguments, encode_400_messages,
        )
    }  # fmt: skip
    jobs |= {f"nursery_of_{n}": functools.partial(nursery_of, n) for n in (0, 1, 100)}
    metrics = {}
    for name, job in jobs.items():
        metrics[name] = (await measure(job, rounds=7, batch=200, warmup=50))[0] * 1e6

    async def park():
        await trio.Event().wait()

    count = 10_000
    async with trio.open_nursery() as nursery:
        tracemalloc.start()
        for _ in range(count):
            nursery.start_soon(park)
        await trio.sleep(0.01)
        metrics["parked_task_bytes"] = tracemalloc.get_traced_memory()[0] / count
        tracemalloc.stop()
        nursery.cancel_scope.cancel()
    return metrics | {"empty_deque_bytes": sys.getsizeof(deque())}
