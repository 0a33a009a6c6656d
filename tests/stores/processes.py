"""A store as one process sees it."""

from contextlib import asynccontextmanager
from itertools import count

import pytest
import trio

from retinue.errors import RetinueError
from retinue.stores.ops import (
    Claim,
    ListAgents,
    ListRequests,
    Post,
    ReadHistory,
    ReadTurns,
    Request,
    Settlement,
    Write,
)
from retinue.stores.store import Link
from retinue.stores.urls import store_for

A, B, C = "kind/a", "kind/b", "kind/c"
DONE = Settlement("done", b"\xffoutcome")
APPROVALS = ListRequests("approval", 99)

DURABLE = ["sqlite", "valkey", "postgres"]
durable = pytest.mark.parametrize("url", DURABLE, indirect=True)


def post(handle, agent=A, **fields):
    return Post(agent, "kind", handle, b"\xff" + handle.encode(), **{"fingerprint": "f", **fields})


def ask(id, role="approval", asked_at=1, **fields):
    return Request(id, role, b"\xff" + id.encode(), asked_at, **fields)


class Process:
    def __init__(self, url, retention=3600):
        self.notices = []
        self.store = store_for(url, retention, self.notices.append)
        self._numbers = count(1)

    async def batch(self, *ops):
        answers = await self.store.execute(next(self._numbers), ops)
        while len(answers) < len(ops):
            answers += await self.store.execute(next(self._numbers), ops[len(answers) :])
        return answers

    async def do(self, op):
        return (await self.batch(op))[0]

    async def claim(self):
        (claimed,) = await self.do(Claim("kind", 1))
        return claimed

    async def start(self, handle="h", agent=A):
        await self.do(post(handle, agent))
        return (await self.claim()).lease

    async def turn(self, handle, agent=A, state="done", *, is_listed=True, **ending):
        """Runs a whole turn. Unless `ending` says otherwise, its entry is its handle."""
        _, (claimed,) = await self.batch(post(handle, agent, is_listed=is_listed), Claim("kind", 1))
        settlement = Settlement(state, b"outcome", **{"entry": handle.encode(), **ending})
        assert await self.do(Write(claimed.lease, settlement=settlement))
        return claimed

    async def history(self, agent=A, after=None):
        return (await self.do(ReadHistory(agent, after))).entries

    async def transcript(self, agent=A, count=99, before=None):
        return [turn.handle for turn in (await self.do(ReadTurns(agent, count, before))).turns]

    async def listing(self, agent=A):
        (found,) = [each for each in await self.do(ListAgents(99)) if each.agent == agent]
        return found

    async def request_ids(self, role="approval", count=99, **filters):
        return [each.id for each in await self.do(ListRequests(role, count, **filters))]

    async def resume(self, lease):
        await self.do(Write(lease, release=True))
        return await self.claim()

    async def hears(self, notice):
        with trio.fail_after(20):
            while notice not in self.notices:
                await trio.sleep(0.005)
        self.notices.remove(notice)


@asynccontextmanager
async def running(url, **options):
    process = Process(url, **options)
    async with trio.open_nursery() as nursery:
        await nursery.start(process.store.run)
        yield process
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def linked(process):
    """From here on the process's batches go through a queue, which retries them."""
    link, execute = Link(process.store), process.store.execute
    last = next(process._numbers)
    process.store.execute = lambda number, ops: execute(last + number, ops)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(link.run)
        yield link
        nursery.cancel_scope.cancel()


async def error_of(awaitable, code):
    try:
        with trio.fail_after(20):
            await awaitable
    except RetinueError as error:
        assert error.code == code, error.message
        return error.message
    raise AssertionError(f"no {code}")


async def refusal(url, code):
    """The message with which the store at `url` fails to open."""

    async def run():
        await Process(url).store.run()

    return await error_of(run(), code)


async def race(*entries):
    """Each process does its operation at the same time. Returns their answers."""
    answers = [None] * len(entries)

    async def run(place, process, op):
        answers[place] = await process.do(op)

    async with trio.open_nursery() as nursery:
        for place, entry in enumerate(entries):
            nursery.start_soon(run, place, *entry)
    return answers
