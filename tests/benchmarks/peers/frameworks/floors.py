"""Each workload in plain trio with no framework, which shows what trio itself costs."""

import contextlib
import functools
from collections import deque

from tests.benchmarks.peers.frameworks.base import (
    AGENT_WORKLOADS,
    LIBRARY_WORKLOADS,
    TrioPeer,
)
from tests.benchmarks.peers.script import PROMPT, Script, add, trailing


class Handle:
    __slots__ = ("done", "value")

    def __init__(self, done):
        self.done = done

    async def result(self):
        await self.done.wait()
        return self.value


class Actor:
    """One trio task draining a deque."""

    __slots__ = ("mailbox", "new_event", "stopped", "wake")

    def __init__(self, nursery, new_event, behaviour):
        self.mailbox, self.new_event, self.stopped, self.wake = deque(), new_event, False, None
        nursery.start_soon(self.serve, behaviour)

    def send(self, message):
        handle = Handle(self.new_event())
        self.mailbox.append((message, handle))
        if self.wake is not None:
            self.wake.set()
        return handle

    def stop(self):
        self.stopped = True
        if self.wake is not None:
            self.wake.set()

    async def serve(self, behaviour):
        while True:
            while self.mailbox:
                message, handle = self.mailbox.popleft()
                handle.value = await behaviour(message)
                handle.done.set()
            if self.stopped:
                return
            self.wake = self.new_event()
            await self.wake.wait()


class Floor(TrioPeer):
    """The least trio code that does the work: no supervision, timeouts, events or usage.

    Every run spawns and stops its own actor. A lone tool call runs inline, several in a nursery.
    """

    packages = ("trio", "msgspec", "httpx2")
    imports = "import trio, msgspec, attrs, httpx2"
    workloads = (*LIBRARY_WORKLOADS, "ask")

    def __init__(self):
        super().__init__()
        import msgspec

        self.msgspec = msgspec
        struct = functools.partial(msgspec.defstruct, gc=False)
        self.message = struct("Message", ["role", "content", ("call_id", str, "")])
        delta = struct("Delta", [("content", str | None, None)])
        choice = struct("Choice", [("delta", delta), ("finish_reason", str | None, None)])
        self.decode_chunk = msgspec.json.Decoder(
            struct("Chunk", [("choices", list[choice])])
        ).decode

    def drive(self, workload):
        async def main():
            async with self.trio.open_nursery() as self.nursery:
                result = await workload(self)
                self.nursery.cancel_scope.cancel()
            return result

        return self.trio.run(main)

    def spawn(self, behaviour):
        return Actor(self.nursery, self.trio.Event, behaviour)

    def model(self, script):
        return script

    def tool(self, function):
        fields = [item for item in function.__annotations__.items() if item[0] != "return"]
        decoder = self.msgspec.json.Decoder(self.msgspec.defstruct("Arguments", fields))
        return function.__name__, (function, decoder.decode)

    def agent(self, model, tools):
        return functools.partial(self.converse, model, dict(tools))

    async def converse(self, script, tools, prompt):
        history = [self.message("user", prompt)]
        while True:
            results = [m.content for m in trailing(history, lambda m: m.role == "tool")]
            reply = await self.call_model(script, results)
            history.append(self.message("assistant", reply))
            if isinstance(reply, str):
                return reply
            outputs = [None] * len(reply)
            await self.call_tools(tools, reply, outputs)
            history += outputs

    def call_model(self, script, results):
        return script.reply(results, self.sleep)

    def call_tools(self, tools, calls, outputs):
        if len(calls) == 1:
            return self.call_tool(tools, calls[0], outputs, 0)
        return self.call_tools_in_nursery(tools, calls, outputs)

    async def call_tools_in_nursery(self, tools, calls, outputs):
        async with self.trio.open_nursery() as nursery:
            for index, call in enumerate(calls):
                nursery.start_soon(self.call_tool, tools, call, outputs, index)

    async def call_tool(self, tools, call, outputs, index):
        call_id, name, arguments = call
        function, decode = tools[name]
        value = await function(*self.msgspec.structs.astuple(decode(arguments)))
        text = value if isinstance(value, str) else self.msgspec.json.encode(value).decode()
        outputs[index] = self.message("tool", text, call_id)

    async def run(self, agent, prompt):
        actor = self.spawn(agent)
        handle = actor.send(prompt)
        actor.stop()
        return await handle.result()

    @contextlib.asynccontextmanager
    async def spawner(self):
        tool = self.tool(add)
        script = Script()

        async def spawn(count):
            actors = [self.spawn(self.agent(script, [tool])) for _ in range(count)]
            while any(actor.wake is None for actor in actors):
                await self.trio.lowlevel.checkpoint()
            return actors

        yield spawn

    @contextlib.asynccontextmanager
    async def asker(self):
        actor = self.spawn(self.increment)

        async def sequential(values):
            return [await actor.send(v).result() for v in values]

        async def pipelined(values):
            return [await handle.result() for handle in [actor.send(v) for v in values]]

        yield sequential, pipelined

    async def increment(self, value):
        return value + 1

    def request_body(self):
        messages = [{"role": "user", "content": PROMPT}]
        return self.msgspec.json.encode({"model": "mock", "messages": messages, "stream": True})

    def feed(self, data, deliver):
        """Deliver the text of each whole SSE event in `data`; return the unfinished tail."""
        *events, tail = data.split(b"\n\n")
        for event in events:
            if event != b"data: [DONE]":
                for choice in self.decode_chunk(event[6:]).choices:
                    if choice.delta.content:
                        deliver(choice.delta.content)
        return tail

    def http_agent(self, url):
        import httpx2

        # The same pool limits as the OpenAI SDK that the peers use.
        limits = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)
        return httpx2.AsyncClient(base_url=url, limits=limits, timeout=600)

    async def stream(self, client, deliver):
        async with client.stream("POST", "chat/completions", content=self.request_body()) as reply:
            reply.raise_for_status()
            tail = b""
            async for data in reply.aiter_bytes():
                tail = self.feed(tail + data, deliver)


class GuardedFloor(Floor):
    """The floor as cautious trio code would have it.

    Each model call, tool call and `ask` message gets a deadline; each model call and `ask`
    message a checkpoint; every tool call, even a lone one, its own task in a nursery.
    """

    workloads = (*AGENT_WORKLOADS, "ask")
    call_tools = Floor.call_tools_in_nursery

    async def call_model(self, script, results):
        with self.trio.fail_after(600):
            await self.trio.lowlevel.checkpoint()
            return await script.reply(results, self.sleep)

    async def call_tool(self, *args):
        with self.trio.fail_after(600):
            await super().call_tool(*args)

    async def increment(self, value):
        with self.trio.fail_after(600):
            await self.trio.lowlevel.checkpoint()
            return value + 1
