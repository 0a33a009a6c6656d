"""Workflows behind a bridge, spawned and hosted, in both modes."""

import msgspec
import pytest

from retinue import ActionStarted, Workflow
from retinue.bridge import Bridge
from tests.bridge.kit import on_asyncio


class Quote(msgspec.Struct):
    dollars: int


def double(quote: Quote) -> Quote:
    return Quote(2 * quote.dollars)


async def haggle(flow, quote: Quote) -> Quote:
    doubled = await flow.run("double", double, quote)
    return Quote(doubled.dollars + (await flow.wait("offer", Quote)).dollars)


def start(s, how, function=haggle):
    if how == "spawned":
        return s.spawn(Workflow(function))
    s.host("deal", lambda id: Workflow(function))
    return s.address("deal", "1")


def is_wait(event):
    return isinstance(event, ActionStarted) and event.name == "offer"


@pytest.mark.parametrize("how", ["spawned", "hosted"])
def test_plain_code_signals_a_run_and_reads_its_actions(how):
    with Bridge() as s:
        deal = start(s, how)
        assert deal.signal("offer", Quote(0)) is False
        handle = deal.send(Quote(10))
        next(filter(is_wait, handle.events()))
        assert [each.state for each in handle.actions()] == ["done", "waiting"]
        assert deal.signal("offer", Quote(1), key="k") is True
        assert handle.result().response == Quote(21)
    assert [each.result for each in handle.actions()] == [{"dollars": 20}, {"dollars": 1}]


@pytest.mark.parametrize("how", ["spawned", "hosted"])
@on_asyncio
async def test_so_does_asyncio_code(how):
    async with Bridge() as s:
        deal = start(s, how)
        assert await deal.signal("offer", Quote(0)) is False
        handle = deal.send(Quote(10))
        await anext(event async for event in handle.events() if is_wait(event))
        assert [each.state for each in await handle.actions()] == ["done", "waiting"]
        assert await deal.signal("offer", Quote(1), key="k") is True
        assert (await handle.result()).response == Quote(21)
    assert [each.name for each in await handle.actions()] == ["double", "offer"]


@pytest.mark.parametrize("how", ["spawned", "hosted"])
@on_asyncio
async def test_a_workflow_asks_a_proxy(how):
    async def inner(flow, quote: Quote) -> Quote:
        return await flow.run("double", double, quote)

    async def outer(flow) -> Quote:
        return (await flow.ask("inner", asked, Quote(2), output=Quote)).unwrap()

    async with Bridge() as s:
        asked = start(s, how, inner)
        assert (await s.spawn(Workflow(outer)).ask(None)).unwrap() == Quote(4)
