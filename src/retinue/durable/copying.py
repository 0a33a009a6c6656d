"""Copies a stopped store to another, a few conversations at a time, and checks the copy.

A conversation or a named budget is imported whole, and only if the target lacks it. So a copy that
was cut short goes on where it stopped, and none overwrites anything. A source of format 1 is read
as it is.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from hashlib import sha256
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import msgspec
import trio
from msgspec.structs import replace

from retinue.checks import invalid
from retinue.durable.format_1.conversations import lasting_part, upgrade
from retinue.durable.names import readable, unescaped
from retinue.errors import RetinueError, leaves
from retinue.stores import ops
from retinue.stores.format_1.reading import Reader
from retinue.stores.ops import Op, StoredAgent, StoredBudget
from retinue.stores.store import RETENTION, Link, Store
from retinue.stores.urls import store_for

_PAGE = 500
_TURNS_AT_ONCE = 200
_PAST_EVERY_TURN = 2**53
_CLOCKS_DIFFER = 60.0  # The stores' clocks may be this many seconds ahead of ours.

Stage: TypeAlias = Literal["copying", "checking"]
Report: TypeAlias = Callable[[Stage, int, int], None]
"""It is told how many conversations a stage has done, and of how many."""


class Copied(NamedTuple):
    conversations: int
    were_there: int
    """How many of them an earlier run had copied."""


class _Survey(NamedTuple):
    conversations: int
    version: object


class _Source(Protocol):
    async def is_leased(self) -> bool: ...

    async def survey(self) -> _Survey: ...

    def names(self) -> AsyncGenerator[list[str]]: ...

    async def read(self, names: list[str]) -> list[StoredAgent | None]:
        """The first few of them, and at least one."""

    def comparable(self, stored: StoredAgent) -> StoredAgent: ...

    def budgets(self) -> AsyncGenerator[list[StoredBudget]]: ...

    async def read_budgets(self, names: list[str]) -> list[StoredBudget | None]: ...


class _Current:
    """A store of today's format."""

    def __init__(self, link: Link) -> None:
        self.link = link

    async def do_all(self, batch: Iterable[Op[Any]]) -> list[Any]:
        return [await call.get() for call in [self.link.submit(op) for op in batch]]

    async def is_leased(self) -> bool:
        return await self.link.do(ops.Leased())

    async def _listings(self) -> AsyncGenerator[list[ops.Listing]]:
        """The oldest change is first, so that those with work keep their order."""
        cursor = None
        while page := await self.link.do(ops.ListAgents(_PAGE, cursor=cursor, is_rising=True)):
            yield page
            cursor = ops.Cursor(page[-1].since, page[-1].agent)

    async def survey(self) -> _Survey:
        count, digest = 0, sha256()
        async for page in self._listings():
            count += len(page)
            digest.update(msgspec.msgpack.encode(page))
        return _Survey(count, digest.digest())

    async def names(self) -> AsyncGenerator[list[str]]:
        async with aclosing(self._listings()) as pages:
            async for page in pages:
                names, turns = [], 0
                for listing in page:
                    names.append(listing.agent)
                    if (turns := turns + listing.turns + 1) >= _TURNS_AT_ONCE or listing is page[
                        -1
                    ]:
                        yield names
                        names, turns = [], 0

    async def read(self, names: list[str]) -> list[StoredAgent | None]:
        return await self.do_all(map(ops.Export, names))

    def comparable(self, stored: StoredAgent) -> StoredAgent:
        return replace(stored, queue=None)  # That is only a hint.

    async def budgets(self) -> AsyncGenerator[list[StoredBudget]]:
        after = ""
        while page := await self.link.do(ops.ListBudgets(_PAGE, after)):
            yield page
            after = page[-1].name

    async def read_budgets(self, names: list[str]) -> list[StoredBudget | None]:
        return await self.do_all(ops.ReadBudget(name, is_raw=True) for name in names)

    async def generation(self, agent: str) -> int:
        return (await self.link.do(ops.ReadHistory(agent, _PAST_EVERY_TURN))).generation


class _Format1:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def is_leased(self) -> bool:
        return (await self._reader.leases()).end is not None

    async def survey(self) -> _Survey:
        version = await self._reader.version()
        return _Survey(sum([len(names) async for names in self.names()]), version)

    def names(self) -> AsyncGenerator[list[str]]:
        return self._reader.names()

    async def read(self, names: list[str]) -> list[StoredAgent | None]:
        return [upgrade(old) if old else None for old in await self._reader.read(names)]

    def comparable(self, stored: StoredAgent) -> StoredAgent:
        return lasting_part(stored)

    async def budgets(self) -> AsyncGenerator[list[StoredBudget]]:
        yield []  # That format has none.

    async def read_budgets(self, names: list[str]) -> list[StoredBudget | None]:
        return [None] * len(names)


async def copy_store(source_url: str, target_url: str, report: Report) -> Copied:
    stores = _store_at("FROM", source_url), _store_at("TO", target_url)
    if source_url == target_url:
        raise _same_store()
    try:
        async with _as_source(stores[0]) as source:
            await _check_stopped(source, "source")
            before = await source.survey()
            async with _as_target(stores[1]) as target:
                return await _copy(source, target, before, report)
    except ExceptionGroup as group:
        error = leaves(group)[0]
        raise error from error.__cause__


def _store_at(name: str, url: str) -> Store:
    if "://" not in url:
        raise invalid(f"{name} must be a URL, such as sqlite:///agents.db or postgresql://host/db.")
    return store_for(url, RETENTION, lambda _: None)


@asynccontextmanager
async def _opened(store: Store) -> AsyncIterator[_Current]:
    async with trio.open_nursery() as nursery:
        await nursery.start(store.run)
        nursery.start_soon((link := Link(store)).run)
        yield _Current(link)
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def _as_source(store: Store) -> AsyncIterator[_Source]:
    if not await store.exists():
        raise invalid("There is no store at FROM. Check its path, database, prefix or schema.")
    async with AsyncExitStack() as stack:
        if reader := await stack.enter_async_context(store.as_format_1()):
            yield _Format1(reader)
        else:
            await stack.aclose()
            store.upgrade = upgrade  # Its migration may have been cut short.
            yield await stack.enter_async_context(_opened(store))


@asynccontextmanager
async def _as_target(store: Store) -> AsyncIterator[_Current]:
    if await store.exists():
        async with store.as_format_1() as reader:
            if reader:
                raise invalid("TO is a store of format 1. Name a new store.")
    async with _opened(store) as target:
        yield target


async def _copy(source: _Source, target: _Current, before: _Survey, report: Report) -> Copied:
    await _check_apart(source, target)
    await _check_stopped(target, "target")
    were_there, stranger = await _compare(source, target, before, report)
    stranger = stranger or await _strange_budget(target, source)
    if stranger is not None:
        raise invalid(
            f"The target holds {stranger}, which the source lacks or has otherwise. "
            "Nothing was copied. Name a new store, prefix or schema."
        )
    total, done = were_there, 0
    async with aclosing(_pages(source, source.names())) as pages:
        async for _, found in pages:
            total += sum(await target.do_all(ops.Import(stored) for stored in found if stored))
            report("copying", done := done + len(found), before.conversations)
    async with aclosing(source.budgets()) as lists:
        async for budgets in lists:
            await target.do_all(map(ops.ImportBudget, budgets))
    count, different = await _compare(source, target, before, report)
    different = different or await _strange_budget(source, target)
    if await source.is_leased() or (await source.survey()).version != before.version:
        raise _conflict("The source changed during the copy")
    if different is not None:
        raise _conflict(f"{different} differs between the two stores")
    if count != total:
        raise _conflict(f"The target has {count:,} conversations, and should have {total:,}")
    return Copied(total, were_there)


async def _check_apart(source: _Source, target: _Current) -> None:
    """One store has many URLs. But an import makes a new generation, so no two stores share one."""
    first = await target.link.do(ops.ListAgents(1))
    if first and isinstance(source, _Current):
        name = first[0].agent
        if await source.generation(name) == await target.generation(name):
            raise _same_store()


async def _check_stopped(store: _Source, role: str) -> None:
    if await store.is_leased():
        raise RetinueError(
            f"A worker is running turns in the {role}. Stop all that use it. If one has just died, "
            "wait for its leases to run out, which by default takes 10 seconds.",
            code="CONFLICT",
        )


async def _pages(
    source: _Source, pages: AsyncGenerator[list[str]]
) -> AsyncGenerator[tuple[list[str], list[StoredAgent | None]]]:
    async with aclosing(pages):
        async for names in pages:
            while names:
                found = await source.read(names)
                yield names[: len(found)], found
                names = names[len(found) :]


async def _compare(
    source: _Source, target: _Current, survey: _Survey, report: Report
) -> tuple[int, str | None]:
    """How many conversations the target has, or else the first that is not as in the source."""
    count = 0
    async with aclosing(_pages(source, target.names())) as pages:
        async for names, found in pages:
            for name, one, other in zip(names, found, await target.read(names), strict=True):
                if not (one and other and _is_same(*map(source.comparable, (one, other)))):
                    return count, readable(name)
            report("checking", count := count + len(names), survey.conversations)
    return count, None


async def _strange_budget(one: _Source, other: _Source) -> str | None:
    """The first of one store's budgets that the other lacks or has otherwise."""
    async with aclosing(one.budgets()) as pages:
        async for page in pages:
            twins = await other.read_budgets([budget.name for budget in page])
            for budget, twin in zip(page, twins, strict=True):
                if budget != twin:
                    return f"the budget {unescaped(budget.name)!r}"
    return None


def _is_same(*pair: StoredAgent) -> bool:
    """A handle that only one has left must be about to expire."""
    soon = (time.time() + _CLOCKS_DIFFER) * 1e6
    shared = set.intersection(*({each.handle for each in stored.handles} for stored in pair))

    def counts(handle: ops.StoredHandle) -> bool:
        return handle.handle in shared or handle.expires_at is None or handle.expires_at > soon

    one, other = (replace(stored, handles=list(filter(counts, stored.handles))) for stored in pair)
    return one == other


def _same_store() -> RetinueError:
    return invalid(
        "FROM and TO are the same store, or one is a backup of the other. Name a new TO."
    )


def _conflict(cause: str) -> RetinueError:
    return RetinueError(
        f"{cause}, so the copy cannot be used. Stop all that uses either store, also to send, and "
        "copy again to an empty one.",
        code="CONFLICT",
    )
