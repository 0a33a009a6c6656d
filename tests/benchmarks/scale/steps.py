"""The CPU of a step over HTTP as the history grows: `python -m tests.benchmarks.scale.steps`.

A server in another process answers each request with thinking and two tool calls.
"""

import contextlib
import itertools
import multiprocessing
import statistics
import time

import trio

from retinue import Agent, Limits, Supervisor
from tests.models.protocols.every import PROTOCOLS, model_of
from tests.support.server import serve

EARLY, LATE, AROUND, ROUNDS = 10, 1000, 5, 3
SEEN = "A page of a report, of which the tool returns one sentence that is a hundred characters."


async def answer_for_ever(name, pipe):
    def answer(request):
        pipe.send(int(request.headers["content-length"]))
        server.requests.clear()
        return PROTOCOLS[name].looks("I should look again.", "c2lnbmVk")

    async with serve(answer) as server:
        pipe.send(server.url)
        await trio.sleep_forever()


@contextlib.contextmanager
def provider(name):
    """Yields a pipe, which gives the server's URL and then the size of each request."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=trio.run, args=(answer_for_ever, name, theirs))
    process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


async def converse(model, pipe):
    """The CPU seconds and the request's bytes of each step of one long turn."""
    clock, sizes, calls = [time.process_time()], [], itertools.count()

    async def look() -> str:
        """Look."""
        if next(calls) % 2:
            clock.append(time.process_time())
            sizes.append(pipe.recv())
        return SEEN

    async with Supervisor() as supervisor:
        agent = Agent(model, tools=[look], limits=Limits(max_steps=LATE + AROUND))
        result = await supervisor.spawn(agent).ask("go")
    assert result.stopped == "max-steps" and len(sizes) == LATE + AROUND
    return [after - before for before, after in itertools.pairwise(clock)], sizes


def median_around(step, rounds):
    near = slice(step - 1 - AROUND, step + AROUND)
    return statistics.median(cost for costs, _ in rounds for cost in costs[near])


def main():
    print(f"| Protocol | Step {EARLY}, ms | Step {LATE:,}, ms | Its request, kB | Ratio |")
    print("|---|---|---|---|---|")
    for name, protocol in PROTOCOLS.items():
        with provider(name) as pipe:
            model = model_of(protocol, pipe.recv(), api_key="dummy")
            rounds = [trio.run(converse, model, pipe) for _ in range(ROUNDS)]
        early, late = median_around(EARLY, rounds), median_around(LATE, rounds)
        size = rounds[0][1][LATE - 1] / 1000
        ratio = late / early
        print(f"| {name} | {early * 1e3:.2f} | {late * 1e3:.2f} | {size:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
