"""The migration of a Valkey or Redis store from format 1. `valkey.lua` has its steps.

A script cannot roll back, and keeps the server from all else while it runs. So one short step sets
a format that neither old nor new processes work with. Each conversation is then replaced whole, a
page at a time, and the last step sets format 2. Whoever opens the store in between does the same,
and passes over what has been done.

Format 1 has no list of its conversations, so they are found by `SCAN`. Its cursor means nothing to
a server that has been restarted, so all steps use one connection, and fail with it.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from importlib.resources import files
from typing import Any

import msgspec

from retinue.stores.format_1.reading import PAGE, PAGE_BYTES, Leases, OldAgent, OldWorkers, Upgrade

STEPS = files(__package__).joinpath("valkey.lua").read_bytes()
MIGRATING = "1.5"


class _State(msgspec.Struct):
    format: str | None = None
    token: int = 0
    order: int = 0


class ValkeyReader:
    """A `reading.Reader`. `call` gives a request to the script."""

    def __init__(self, call: Callable[[dict[str, object]], Awaitable[bytes]]) -> None:
        self._call = call

    async def step(self, name: str, answer: Any = Any, **fields: object) -> Any:
        return msgspec.msgpack.decode(await self._call({"step": name, **fields}), type=answer)

    async def version(self) -> _State:
        state: _State = await self.step("state", _State)
        return state

    async def scan(self, role: str, type: str) -> AsyncGenerator[list[str]]:
        cursor = None
        while cursor != "0":
            cursor, names = await self.step("scan", role=role, type=type, cursor=cursor or "0")
            for start in range(0, len(names), PAGE):
                yield names[start : start + PAGE]

    async def queues(self) -> list[str]:
        return sorted({name async for names in self.scan("work", "stream") for name in names})

    async def leases(self, queues: list[str] | None = None) -> Leases:
        queues = await self.queues() if queues is None else queues
        end, token = await self.step("leases", queues=queues)
        return Leases(end or None, token)

    async def names(self) -> AsyncGenerator[list[str]]:
        """Those that have work come first, in their order, and so keep their places."""
        for queue in await self.queues():
            after = "0"
            while after:
                after, names = await self.step("waiting", queue=queue, after=after, count=PAGE)
                if names:
                    yield names
        async with aclosing(self.scan("agent", "hash")) as pages:
            async for names in pages:
                if names := [name for name in names if "/" in name]:
                    yield names

    async def read(self, names: list[str]) -> list[OldAgent | None]:
        found = await self.step("read", list[OldAgent | None], names=names, size=PAGE_BYTES)
        return list(found)


async def migrate(store: ValkeyReader, upgrade: Upgrade, workers: OldWorkers) -> None:
    """This does nothing to a store that has any other format."""
    state = await store.version()
    if state.format == "1":
        await _lock_out(store, state.token, workers)
    elif state.format != MIGRATING:
        return
    async with aclosing(store.names()) as pages:
        async for names in pages:
            while names:
                page = await store.read(names)
                names = names[len(page) :]
                if not await store.step("write", agents=[upgrade(old) for old in page if old]):
                    return
    async with aclosing(store.scan("batch", "hash")) as pages:
        async for processes in pages:
            await store.step("forget", processes=processes)
    await store.step("finish")


async def _lock_out(store: ValkeyReader, token: int, workers: OldWorkers) -> None:
    """`token` must have been read before the queues are looked for."""
    queues = await store.queues()
    while not await store.step("lock", queues=queues, token=token):
        leases = await store.leases(queues)
        if (await store.version()).format != "1":
            return
        await workers.wait(leases, token)
