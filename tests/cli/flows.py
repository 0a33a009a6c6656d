"""Workflows for the command to run. Their effects are lines of the file `paid`."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from retinue import ActionError, Flow, Workflow, tool


class Claim(msgspec.Struct):
    order: int
    note: str = ""


async def pay(claim: Claim) -> Claim:
    with open("paid", "a") as file:
        print(claim.order, file=file)
    return claim


async def mail() -> None:
    if Path("down").exists():
        raise ConnectionError("no \x1b[2J route")


async def plain(flow, claim: Claim) -> Claim:
    paid = await flow.run("pay", pay, claim)
    await flow.run("mail \x1b[1m", mail)
    return paid


async def annotated(f: Flow[None], claim: Claim) -> Claim:
    return await plain(f, claim)


made = Workflow(plain)


async def factory(id):
    return Workflow(plain)


async def refund(flow, claim: Claim) -> str:
    await flow.run("pay", pay, claim)
    return "Approved." if await flow.wait("manager", bool) else "Declined."


async def echo(value):
    if value % 10 == 9:
        raise ValueError(value)
    return value


async def many(flow, count: int):
    async def item(flow, number):
        with suppress(ActionError):
            await flow.run("echo", echo, number)

    await flow.map("all", item, range(count))


async def patient(flow):
    """None of its waits is for good."""
    with suppress(TimeoutError):
        await flow.wait("timed", timeout=60)
    with trio.move_on_after(60):
        await flow.wait("cut")
    async with trio.open_nursery() as race:
        race.start_soon(flow.wait, "loser")
        await flow.sleep("winner", 60)
        race.cancel_scope.cancel()
    return "Went on."


@tool(asyncio=True)
async def on_asyncio() -> int:
    await asyncio.sleep(0.001)
    return 3


async def with_tool(flow):
    return await flow.run("one", on_asyncio)


async def with_asyncio(flow):
    await asyncio.sleep(0.001)
    return await asyncio.gather(flow.run("one", on_asyncio), flow.run("two", on_asyncio))
