"""What a workload needs of a framework."""

import contextlib

from tests.benchmarks.peers.script import Script, add

AGENT_WORKLOADS = ("turn", "long", "fanout", "many")
STREAM_WORKLOADS = ("stream_http", "stream_paced")
LIBRARY_WORKLOADS = (*AGENT_WORKLOADS, "idle", *STREAM_WORKLOADS, "import")


class Peer:
    """An asyncio framework. LLM peers supply model, tool, agent, run, http_agent and stream."""

    workloads = (*LIBRARY_WORKLOADS, "lag")

    def __init__(self):
        import asyncio

        self.asyncio = asyncio
        self.sleep = asyncio.sleep

    def drive(self, workload):
        return self.asyncio.run(workload(self))

    async def together(self, job, count):
        return await self.asyncio.gather(*(job() for _ in range(count)))

    def share(self, agent):
        """The agent to use for one of many concurrent runs."""
        return agent

    def delegation(self, agent):
        """A tool named `child` that runs a fresh conversation of `agent`."""

        async def child(task: str) -> str:
            """Delegate a task."""
            return await self.run(self.share(agent), task)

        return self.tool(child)

    @contextlib.asynccontextmanager
    async def spawner(self):
        """Yield an async function that makes n idle agents sharing one model and one tool."""
        model, tool = self.model(Script()), self.tool(add)

        async def spawn(count):
            return [self.agent(model, [tool]) for _ in range(count)]

        yield spawn


class TrioPeer(Peer):
    """A trio framework; subclasses supply `drive`."""

    def __init__(self):
        import trio

        self.trio, self.sleep = trio, trio.sleep

    async def together(self, job, count):
        results = []

        async def collect():
            results.append(await job())

        async with self.trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(collect)
        return results
