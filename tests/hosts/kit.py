"""These tests use real libraries, servers and processes, so they run on the real clock."""

import asyncio
import functools
import inspect
import queue
import threading
from contextlib import contextmanager

import pytest
import trio

from retinue import Agent
from retinue.testing import ScriptedModel, call

LOOPS = ["asyncio", "uvloop"]


def loop_factory(name):
    return pytest.importorskip("uvloop").new_event_loop if name == "uvloop" else None


def on_each_loop(test):
    """Run an async test on asyncio and on uvloop. It must leave no task and no unheard error."""

    async def checked(arguments):
        unheard = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: unheard.append(error))
        async with asyncio.timeout(90):
            await test(**arguments)
            await until(lambda: len(asyncio.all_tasks()) == 1)
        assert not unheard, unheard

    @functools.wraps(test)
    def run(loop, **arguments):
        with asyncio.Runner(loop_factory=loop_factory(loop)) as runner:
            runner.run(checked(arguments))

    loop = inspect.Parameter("loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([loop, *inspect.signature(test).parameters.values()])
    return pytest.mark.parametrize("loop", LOOPS)(run)


async def until(condition):
    """Poll a sync or async function, and return its first true value."""
    async with asyncio.timeout(60):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


@contextmanager
def in_a_thread(mock):
    """Enter an `async with` of trio's, such as a mock server, away from the loop under test."""
    entered, leaving = queue.Queue(), threading.Event()

    async def stay():
        async with mock as server:
            entered.put(server)
            await trio.to_thread.run_sync(leaving.wait)

    thread = threading.Thread(target=trio.run, args=[stay])
    thread.start()
    try:
        yield entered.get(timeout=30)
    finally:
        leaving.set()
        thread.join()


def relaying(tool, **options):
    """An agent that gives its input to `tool` as `text`, and answers with the result."""

    def reply(request):
        last = request.messages[-1]
        return last.results[0].content if last.results else call(tool, text=last.text)

    return Agent(ScriptedModel(reply, record=False), tools=[tool], **options)
