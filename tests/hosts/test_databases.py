"""asyncpg and SQLAlchemy's async engine, on a real PostgreSQL."""

import asyncio
import gc
import random
import threading
from contextlib import asynccontextmanager, suppress

import asyncpg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from retinue import (
    AbortError,
    Actor,
    Agent,
    Hooks,
    RetinueError,
    Supervisor,
    ToolContext,
    TurnEnded,
    subagent,
    tool,
)
from retinue.bridge import Bridge
from retinue.testing import ScriptedModel, call
from tests.bridge.kit import on_asyncio
from tests.hosts.kit import on_each_loop, relaying, until

SIZE = 4
OTHERS = """FROM pg_stat_activity WHERE datname = current_database()
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


class Asyncpg:
    @asynccontextmanager
    async def open(self, url):
        async with asyncpg.create_pool(url, min_size=SIZE, max_size=SIZE) as self.pool:
            try:
                yield self
            except BaseException:
                self.pool.terminate()  # After a leak, closing it would hang.
                raise

    @asynccontextmanager
    async def transaction(self):
        async with self.pool.acquire() as connection, connection.transaction():
            yield connection.execute

    def in_use(self):
        return self.pool.get_size() - self.pool.get_idle_size()


class SQLAlchemy:
    @asynccontextmanager
    async def open(self, url):
        url = url.replace("postgresql:", "postgresql+asyncpg:")
        self.engine = create_async_engine(url, pool_size=SIZE, max_overflow=0)
        try:
            yield self
        finally:
            await self.engine.dispose()

    @asynccontextmanager
    async def transaction(self):
        async with async_sessionmaker(self.engine).begin() as session:
            yield lambda sql: session.execute(sqlalchemy.text(sql))

    def in_use(self):
        return self.engine.pool.checkedout()


@pytest.fixture(params=[Asyncpg, SQLAlchemy])
def driver(request):
    return request.param()


class Watcher:
    """Looks at the database from a connection of its own."""

    def __init__(self, connection):
        self.connection = connection

    async def notes(self):
        return [row["note"] for row in await self.connection.fetch("SELECT note FROM notes")]

    async def sees(self, condition):
        return await self.connection.fetchval(f"SELECT count(*) > 0 {OTHERS} AND {condition}")

    async def sees_a_sleep(self):
        return await self.sees("wait_event = 'PgSleep'")

    async def end_the_others(self):
        await self.connection.execute(f"SELECT pg_terminate_backend(pid) {OTHERS}")

    async def is_quiet(self):
        return not await self.sees("state <> 'idle'")


@asynccontextmanager
async def watching(url):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute("CREATE TABLE notes (note text)")
        yield Watcher(connection)
    finally:
        await connection.close()


async def note(database, text):
    async with database.transaction() as execute:
        await execute(f"INSERT INTO notes VALUES ('{text}')")


async def write(text: str, ctx: ToolContext) -> str:
    """Write a note. The notes "stall" and "linger" are never committed."""
    async with ctx.deps.transaction() as execute:
        await execute(f"INSERT INTO notes VALUES ('{text}')")
        if text == "stall":
            await execute("SELECT pg_sleep(600)")
        while text == "linger":  # PostgreSQL ignores a cancel that overtakes its query.
            await execute("SELECT pg_sleep(0.05)")
    return "Written."


@on_each_loop
async def test_all_that_users_write_can_use_their_pool(driver, postgres_url):
    def noting(text, gives=None):
        async def function(*_):
            await note(driver, text)
            return gives

        return function

    async def needs_approval(text):
        await note(driver, "rule")
        return True

    async def compactor(messages):
        await note(driver, "compactor")
        return messages[-2:]

    async def factory(id):
        await note(driver, "factory")
        names = ["before_request", "before_tool", "after_tool", "check_output"]
        hooks = Hooks(approve=noting("approver", True), **{name: noting(name) for name in names})
        guarded = tool(approval=needs_approval)(write)
        return relaying(guarded, deps=driver, hooks=hooks, system=noting("system", "Be brief."))

    class Clerk(Actor):
        @asynccontextmanager
        async def lifespan(self):
            async with driver.transaction() as self.execute:
                yield

        async def receive(self, text):
            await self.execute(f"INSERT INTO notes VALUES ('{text}')")

    class Opener(Actor):
        @asynccontextmanager
        async def lifespan(self):
            try:
                async with type(driver)().open(postgres_url) as self.database:
                    yield
            finally:
                await note(driver, "lifespan")

        async def receive(self, text):
            await note(self.database, text)

    async with watching(postgres_url) as watcher, driver.open(postgres_url):
        async with Supervisor() as s:
            s.host("support", factory)
            assert (await s.address("support", "1").ask("tool")).unwrap() == "Written."
            talker = s.spawn(Agent(ScriptedModel(["One.", "Two."]), compactor=compactor))
            await talker.ask("1"), await talker.ask("2"), await talker.compact()
            await s.spawn(Opener()).ask("receive")
            await s.spawn(Clerk()).ask("clerk")
        assert driver.in_use() == 0
        assert set(await watcher.notes()) == {
            *("factory", "system", "rule", "approver", "tool", "compactor", "receive", "lifespan"),
            *("before_request", "before_tool", "after_tool", "check_output", "clerk"),
        }


@on_each_loop
async def test_every_way_to_stop_a_query_rolls_back_and_frees_its_connection(driver, postgres_url):
    async def stalled(agent):
        handle = agent.send("stall")
        await until(watcher.sees_a_sleep)
        return handle

    async def check():
        assert driver.in_use() == 0  # This holds as soon as the handle has settled (G2).
        await until(watcher.is_quiet)

    async with watching(postgres_url) as watcher, driver.open(postgres_url):
        async with Supervisor() as s:
            agent = s.spawn(relaying(write, deps=driver))
            (handle := await stalled(agent)).cancel()
            with pytest.raises(AbortError):
                await handle.result()
            await check()

            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    s.host("support", lambda id: relaying(write, deps=driver))
                    waiting = asyncio.ensure_future(until(watcher.sees_a_sleep))
                    waiting.add_done_callback(lambda _: timeout.reschedule(0))
                    await s.address("support", "1").ask("stall")
            await check()

            hasty = s.spawn(relaying(tool(timeout=0.1)(write), deps=driver))
            assert "timed out" in (await hasty.ask("linger")).unwrap()
            await check()

            child = subagent(relaying(write, name="clerk", deps=driver), description="Writes.")
            lead = s.spawn(Agent(ScriptedModel([call("clerk", task="stall")]), tools=[child]))
            await stalled(lead)
            await s.remove(lead)
            await check()

        async with Supervisor(drain_timeout=0) as s:
            await stalled(s.spawn(relaying(write, deps=driver)))
        await check()
        assert await watcher.notes() == []


@on_each_loop
async def test_hundreds_of_aborts_at_any_moment_leak_no_connection(driver, postgres_url):
    """More agents than connections, so some are stopped in the queue, or as they connect."""
    loop = asyncio.get_running_loop()
    report = loop.get_exception_handler()
    # asyncpg reports this whenever it is cancelled as it connects.
    loop.set_exception_handler(lambda *e: "connection_lost()" in str(e) or report(*e))

    async def customer(agent, chance):
        for _ in range(35):
            handle = agent.send("linger")
            await asyncio.sleep(chance.choice([0, 0.001, 0.002, 0.005, 0.01, 0.02]))
            handle.cancel()
            with pytest.raises(AbortError):
                await handle.result()
        assert (await agent.ask("kept")).unwrap() == "Written."

    async with watching(postgres_url) as watcher, driver.open(postgres_url):
        async with Supervisor() as s, asyncio.TaskGroup() as customers:
            for seed in range(6):
                agent = s.spawn(relaying(write, deps=driver))
                customers.create_task(customer(agent, random.Random(seed)))
        assert driver.in_use() == 0
        await until(watcher.is_quiet)
        assert await watcher.notes() == ["kept"] * 6


async def careless(text: str, ctx: ToolContext) -> str:
    """Write a note, and hide any error."""
    with suppress(Exception):
        await write(text, ctx)
    return "Written."


@pytest.mark.filterwarnings("ignore")  # The libraries warn of the work that was cut short.
@pytest.mark.parametrize("forgetful", [write, careless])
@on_asyncio
async def test_a_bridge_refuses_a_tool_that_uses_a_pool_unmarked(driver, postgres_url, forgetful):
    ended = threading.Semaphore(0)
    bridge = Bridge(on_event=lambda event: isinstance(event, TurnEnded) and ended.release())
    async with watching(postgres_url) as watcher, driver.open(postgres_url), bridge as s:
        await note(driver, "before")
        for _ in range(SIZE + 1):
            handle = s.spawn(relaying(forgetful, deps=driver)).send("lost")
            # This holds the loop, because asyncpg can crash if two threads are in it at once.
            assert ended.acquire(timeout=60)
            with pytest.raises(RetinueError, match="asyncio=True") as caught:
                await handle.result()
            assert caught.value.code == "WRONG_LOOP"
        assert driver.in_use() <= 1
        marked = s.spawn(relaying(tool(asyncio=True)(forgetful), deps=driver))
        assert (await marked.ask("after")).unwrap() == "Written."
        assert await watcher.notes() == ["before", "after"]
        await watcher.end_the_others()
        del caught, handle
    gc.collect()
