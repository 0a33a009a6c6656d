import asyncio
import sys

import pytest

from retinue import Agent
from retinue.testing import ScriptedModel, call
from tests.support.needs import missing


def _uvloop():
    try:
        import uvloop
    except ImportError:
        missing("needs uvloop")
    return uvloop.new_event_loop()


def _eager():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": _uvloop}
if sys.version_info >= (3, 12):
    LOOPS["eager"] = _eager


def on_every_loop(test):
    """Run an async test with no fixtures on each loop. It must leave no task or error behind."""

    async def checked():
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        async with asyncio.timeout(60):
            await test()
        assert (errors, asyncio.all_tasks()) == ([], {asyncio.current_task()})

    @pytest.mark.parametrize("new_loop", LOOPS.values(), ids=LOOPS)
    def run(new_loop):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(checked())

    run.__name__ = test.__name__
    return run


class Slow:
    """An asyncio tool that never returns, and awaits as it cleans up."""

    def __init__(self):
        self.started, self.unwound = asyncio.Event(), False

    async def wait(self) -> str:
        """Wait."""
        try:
            self.started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            self.unwound = True

    def agent(self, **options):
        return Agent(ScriptedModel(lambda _: call(self.wait)), tools=[self.wait], **options)
