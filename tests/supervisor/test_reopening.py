"""A web application makes its supervisor once, and each of its tests and workers opens it."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest
import trio

from retinue import Agent, Budget, NotRunningError, Supervisor
from retinue.testing import ScriptedModel
from tests.support.needs import posix_only


def greeter(id=None):
    return Agent(ScriptedModel(lambda request: "Hello."), name="greeter")


@pytest.mark.parametrize("is_durable", [False, True])
def test_each_opening_starts_afresh_on_any_loop_and_only_the_store_remains(is_durable, tmp_path):
    store = f"sqlite:///{tmp_path}/agents.db" if is_durable else None
    s, old, lengths = Supervisor(store=store, budget=Budget(requests=2)), [], []

    async def use(error=None):
        with suppress(LookupError):
            async with s:
                assert s.tree().children == ()
                for stale in old:
                    with pytest.raises(NotRunningError):
                        stale.send("Hi")
                s.host("hosted", greeter)
                old.extend([s.spawn(greeter()), s.address("hosted", "1")])
                assert [(await each.ask("Hi")).unwrap() for each in old[-2:]] == ["Hello."] * 2
                lengths.append(len(await old[-1].history()))
                if error:
                    raise error

    trio.run(use)
    asyncio.run(use(LookupError()))
    asyncio.run(use())
    assert lengths == ([2, 4, 6] if is_durable else [2, 2, 2])


# As under gunicorn --preload. The parent sends, and must hear of what the child does.
FORKING = """
import asyncio, os
from retinue import Agent, Supervisor
from retinue.testing import ScriptedModel

s = Supervisor(store="sqlite:///agents.db?lease=600")

async def work():
    async with s:
        s.host("desk", lambda id: Agent(ScriptedModel(["Hello."])))
        await asyncio.to_thread(os.read, ended, 1)

async def ask():
    async with s, asyncio.timeout(20):
        handle = s.address("desk", "1").send("Hi")
        print([event.text async for event in handle.events() if hasattr(event, "text")])

ended, alive = os.pipe()
if os.fork():
    asyncio.run(ask())
else:
    os.close(alive)
    asyncio.run(work())
"""


@posix_only("fork")
def test_workers_that_fork_from_one_supervisor_hear_each_other(tmp_path):
    command = [sys.executable, "-c", FORKING]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("['Hello.']\n", "")
