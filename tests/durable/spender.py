"""A process that spends as much of some named budgets as it can: `python -m ... SEED`.

It reads a store's URL, says that it is ready, and starts at the next line. Then it reads another.
"""

import json
import random
import sys

import trio

from retinue import Agent, Budget, Supervisor
from retinue.testing import ScriptedModel, call

REQUESTS, CALLS = 90, 40


async def main(url, seed):
    chance, calls = random.Random(seed), []

    async def work() -> str:
        calls.append(None)
        return "done"

    model = ScriptedModel(
        lambda request: "done" if request.messages[-1].results else [call("work"), call("work")]
    )

    async def spend(agent):
        while True:
            other = Budget(name=f"other{chance.randrange(5)}")
            result = await agent.ask("go", budget=other)
            if not result.usage.requests:
                return

    budget = Budget(requests=REQUESTS, tool_calls=CALLS, name="all")
    async with Supervisor(store=url, budget=budget) as s:
        s.host(seed, lambda id: Agent(model, tools=[work], budget=budget))
        print('"ready"', flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)
        async with trio.open_nursery() as nursery:
            for n in range(3):
                nursery.start_soon(spend, s.address(seed, str(n)))
                nursery.start_soon(spend, s.spawn(Agent(model, tools=[work])))
    print(json.dumps([len(model.requests), len(calls)]), flush=True)


if __name__ == "__main__":
    while url := sys.stdin.readline().strip():
        trio.run(main, url, sys.argv[1])
