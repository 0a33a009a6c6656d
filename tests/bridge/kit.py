import asyncio
import functools
import threading

import trio

from retinue import Agent
from retinue.testing import ScriptedModel, call


def on_asyncio(test):
    """Run an async test under asyncio. The suite's other async tests run under trio."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


def calling(tool, **options):
    """An agent that calls `tool` once in each turn, and answers with its result."""

    def script(request):
        results = request.messages[-1].results
        return results[0].content if results else call(tool)

    return Agent(ScriptedModel(script), tools=[tool], **options)


def echoing(**options):
    return Agent(ScriptedModel(lambda request: request.messages[-1].text), **options)


class Stuck:
    """A trio tool that never returns, and takes a moment to clean up."""

    def __init__(self):
        self.started, self.unwound = threading.Event(), threading.Event()

    async def wait(self) -> str:
        """Wait."""
        try:
            self.started.set()
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.02)
            self.unwound.set()

    async def until_started(self):
        assert await asyncio.to_thread(self.started.wait, 30)
