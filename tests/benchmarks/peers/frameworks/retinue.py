"""Retinue."""

import contextlib
import functools
import json

from tests.benchmarks.peers.frameworks.base import LIBRARY_WORKLOADS, Peer, TrioPeer
from tests.benchmarks.peers.sandbox import API_KEY
from tests.benchmarks.peers.script import PROMPT, Script, add, trailing


class Retinue(TrioPeer):
    """The public API only, with default limits except for the number of steps.

    An agent holds its conversation, so every run builds, spawns, asks and removes its own.
    """

    packages = ("retinue", "trio", "msgspec", "httpx2")
    # The peers' imports load their HTTP client, so ours is named too: it is loaded on first use.
    imports = "from retinue import Agent; from retinue.models import ChatCompletions; import httpx2"
    workloads = (*LIBRARY_WORKLOADS, "ask")

    def __init__(self):
        super().__init__()
        import retinue

        self.lib = retinue
        self.tool = retinue.tool()
        self.limits = retinue.Limits(max_steps=1000)

    def drive(self, workload):
        async def main():
            async with self.lib.Supervisor() as self.supervisor:
                return await workload(self)

        return self.start(main)

    def start(self, main):
        return self.trio.run(main)

    def model(self, script):
        from retinue.testing import ScriptedModel, call

        async def respond(request):
            messages = trailing(request.messages, lambda m: m.role == "tool")
            reply = await script.reply([p.content for m in messages for p in m.parts], self.sleep)
            if isinstance(reply, str):
                return reply
            return [call(name, **json.loads(arguments)) for _, name, arguments in reply]

        return ScriptedModel(respond, record=False)

    def agent(self, model, tools):
        return functools.partial(self.lib.Agent, model, tools=tools, limits=self.limits)

    def delegation(self, agent):
        return self.lib.subagent(agent(name="child"), description="Delegate a task.")

    async def run(self, agent, prompt):
        actor = self.supervisor.spawn(agent())
        result = await actor.ask(prompt)
        await self.supervisor.remove(actor)
        return result.unwrap()

    def http_agent(self, url):
        from retinue.models import ChatCompletions

        return self.agent(ChatCompletions("mock", base_url=url, api_key=API_KEY), [])

    async def stream(self, agent, deliver):
        actor = self.supervisor.spawn(agent())
        handle, delta = actor.send(PROMPT), self.lib.TextDelta
        async for event in handle.events():
            if isinstance(event, delta):
                deliver(event.text)
        (await handle.result()).unwrap()
        await self.supervisor.remove(actor)

    async def settle(self):
        from trio.testing import wait_all_tasks_blocked

        await wait_all_tasks_blocked()

    @contextlib.asynccontextmanager
    async def spawner(self):
        agent = self.agent(self.model(Script()), [self.tool(add)])

        async def spawn(count):
            actors = [self.supervisor.spawn(agent()) for _ in range(count)]
            await self.settle()
            return actors

        yield spawn

    @contextlib.asynccontextmanager
    async def asker(self):
        class Increment(self.lib.Actor[int, int]):
            async def receive(self, message):
                return message + 1

        actor = self.supervisor.spawn(Increment())

        async def sequential(values):
            return [await actor.ask(v) for v in values]

        async def pipelined(values):
            return [await handle.result() for handle in [actor.send(v) for v in values]]

        yield sequential, pipelined


class RetinueOnAsyncio(Retinue):
    """The same under asyncio, where the script and the tool are asyncio code as for the peers."""

    imports = f"import asyncio; {Retinue.imports}"
    workloads = (*Peer.workloads, "ask")
    together = Peer.together

    def __init__(self):
        super().__init__()
        Peer.__init__(self)

    def start(self, main):
        return self.asyncio.run(main())

    async def settle(self):
        await self.sleep(0.01)
