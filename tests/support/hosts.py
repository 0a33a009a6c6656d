"""Runs one test under trio, and again with asyncio as the host."""

import asyncio
import inspect
from functools import partial, wraps

import pytest

from retinue import Supervisor
from tests.support import virtual_loop

each_host = pytest.mark.parametrize("host_loop", ["trio", "asyncio"])


def on_both_hosts(test):
    """For an async test that waits through anyio. `s` and `autojump_clock` work under both."""

    @each_host
    @wraps(test)
    async def either(host_loop, **fixtures):
        if host_loop == "trio":
            await test(**fixtures)
        elif "autojump_clock" in fixtures:
            virtual_loop.run(partial(on_asyncio, fixtures))
        else:
            virtual_loop.in_new_thread(asyncio.run, on_asyncio(fixtures))

    async def on_asyncio(fixtures):
        if "s" not in fixtures:
            return await test(**fixtures)
        async with Supervisor() as s:
            return await test(**fixtures | {"s": s})

    extra = inspect.Parameter("host_loop", inspect.Parameter.KEYWORD_ONLY)
    either.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values(), extra])
    return either
