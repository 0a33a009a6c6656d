"""How long `clear` takes for a tree of subagents: `python -m tests.benchmarks.scale.clearing`.

Every leaf is waiting for its model. The time runs until the top handle has settled, by when all
of them have unwound. The garbage collector's full passes are rare and long, so both sizes clear as
many leaves in all, and the mean counts.
"""

import gc
import math
import statistics
import time

import trio

from retinue import AbortError, Agent, Limits, Supervisor, subagent
from retinue.testing import ScriptedModel, call

ROUNDS = 4

# The children of each agent, level by level.
SHAPES = {
    "One parent": ((1000,), (10_000,)),
    "Parents of 100": ((10, 100), (100, 100)),
    "Parents of 10": ((10, 10, 10), (10, 10, 10, 10)),
}


class Leaves:
    def __init__(self, count):
        self.count, self.waiting, self.all_waiting = count, 0, trio.Event()

    async def wait(self, request):
        self.waiting += 1
        if self.waiting == self.count:
            self.all_waiting.set()
        try:
            await trio.sleep_forever()
        finally:
            self.waiting -= 1


class Collector:
    """The CPU seconds that the garbage collector has taken."""

    seconds = 0.0

    @classmethod
    def note(cls, phase, _):
        cls.seconds += time.process_time() * (1 if phase == "stop" else -1)


def tree(widths, leaves):
    if not widths:
        return Agent(ScriptedModel(leaves.wait, record=False))
    child = subagent(tree(widths[1:], leaves), name="child", description="Delegate a task.")
    model = ScriptedModel(lambda _: [call(child, task="go")] * widths[0], record=False)
    return Agent(model, tools=[child], limits=Limits(max_parallel_tools=widths[0]))


async def seconds_to_clear(widths):
    """In all, and without the collector."""
    leaves = Leaves(math.prod(widths))
    async with Supervisor() as supervisor:
        top = supervisor.spawn(tree(widths, leaves))
        handle = top.send("go")
        await leaves.all_waiting.wait()
        start, collected = time.process_time(), Collector.seconds
        top.clear()
        try:
            await handle.result()
        except AbortError:
            seconds, collecting = time.process_time() - start, Collector.seconds - collected
        assert handle.state == "aborted" and leaves.waiting == 0
        assert supervisor.tree().children[0].children == ()
    return seconds, seconds - collecting


def means(samples):
    return [statistics.mean(column) for column in zip(*samples, strict=True)]


def main():
    gc.callbacks.append(Collector.note)
    print("| Shape | 1,000 leaves, ms | 10,000 leaves, ms | Ratio | Without the collector |")
    print("|---|---|---|---|---|")
    for name, (few, many) in SHAPES.items():
        smalls, larges = [], []
        for _ in range(ROUNDS):
            smalls += [trio.run(seconds_to_clear, few) for _ in range(10)]
            larges.append(trio.run(seconds_to_clear, many))
        (small, small_own), (large, large_own) = means(smalls), means(larges)
        times = f"{small * 1e3:,.0f} | {large * 1e3:,.0f}"
        ratios = f"{large / small:.1f} | {large_own / small_own:.1f}"
        print(f"| {name} | {times} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
