"""A web application makes its supervisor once, and each of its tests opens it."""

import asyncio
from contextlib import suppress

import pytest
import trio

from retinue import Agent, Budget, NotRunningError, Supervisor
from retinue.testing import ScriptedModel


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
