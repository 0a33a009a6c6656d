"""Two actor libraries: autogen-core and pykka."""

import contextlib
import itertools
from dataclasses import dataclass

from tests.benchmarks.peers.frameworks.base import Peer


@dataclass
class Number:
    value: int


class Autogen(Peer):
    packages = ("autogen-core",)
    imports = "import autogen_core"
    workloads = ("idle", "import", "ask")

    @contextlib.asynccontextmanager
    async def runtime(self):
        from autogen_core import BaseAgent, SingleThreadedAgentRuntime

        class Increment(BaseAgent):
            async def on_message_impl(self, message, ctx):
                return Number(message.value + 1)

        runtime = SingleThreadedAgentRuntime()
        await Increment.register(runtime, "increment", lambda: Increment("increment"))
        runtime.start()
        try:
            yield runtime
        finally:
            await runtime.stop()

    @contextlib.asynccontextmanager
    async def spawner(self):
        async with self.runtime() as runtime:
            keys = map(str, itertools.count())

            async def spawn(count):
                return [await runtime.get("increment", key=next(keys), lazy=False)
                        for _ in range(count)]  # fmt: skip

            yield spawn

    @contextlib.asynccontextmanager
    async def asker(self):
        async with self.runtime() as runtime:
            actor = await runtime.get("increment", lazy=False)

            async def sequential(values):
                return [(await runtime.send_message(Number(v), actor)).value for v in values]

            async def pipelined(values):
                sends = [runtime.send_message(Number(v), actor) for v in values]
                return [reply.value for reply in await self.asyncio.gather(*sends)]

            yield sequential, pipelined


class Pykka(Peer):
    """One thread per actor; its blocking calls are made from an otherwise empty event loop."""

    packages = ("pykka",)
    imports = "import pykka"
    workloads = ("idle", "import", "ask")

    @contextlib.contextmanager
    def actor_class(self):
        import pykka

        class Increment(pykka.ThreadingActor):
            def on_receive(self, message):
                return message + 1

        try:
            yield Increment
        finally:
            pykka.ActorRegistry.stop_all()

    @contextlib.asynccontextmanager
    async def spawner(self):
        with self.actor_class() as cls:

            async def spawn(count):
                return [cls.start() for _ in range(count)]

            yield spawn

    @contextlib.asynccontextmanager
    async def asker(self):
        with self.actor_class() as cls:
            actor = cls.start()

            async def sequential(values):
                return [actor.ask(v) for v in values]

            async def pipelined(values):
                return [future.get() for future in [actor.ask(v, block=False) for v in values]]

            yield sequential, pipelined
