"""Workers that follow one another on a store. They run on the real clock."""

import copy
import os
import sqlite3
from contextlib import asynccontextmanager, closing

import trio

from retinue import Supervisor, ToolContext, tool
from retinue.stores.ops import Control, Tell
from retinue.supervisor import hosting_of


class Site:
    """Each worker hosts the kind `"agent"`, and shuts down at once when its block ends."""

    def __init__(self, url):
        self.url = url

    @asynccontextmanager
    async def worker(self, agent=None, *, drain_timeout=0, **options):
        """With no `agent`, it hosts nothing."""
        with trio.fail_after(60):
            async with Supervisor(store=self.url, drain_timeout=drain_timeout, **options) as s:
                if agent is not None:
                    s.host("agent", lambda id: copy.copy(agent))
                yield s
                await self._end(s)

    async def _end(self, s):
        pass

    async def begin(self, agent, until, input="go", **options):
        """Run a turn until the awaitable `until(handle)` is done, and end its worker there."""
        async with self.worker(agent) as s:
            handle = s.address("agent", "1").send(input, **options)
            await until(handle)
        return handle.id

    async def finish(self, agent, handle_id):
        """Let a new worker finish a turn, and return its result."""
        async with self.worker(agent) as s:
            return await (await s.handle(handle_id)).result()

    async def wake(self, s):
        """Have the turn taken up if it is parked, by an answer to nothing that it has asked."""
        await hosting_of(s).link.do(Tell("agent/1", Control("nothing", b"")))

    async def history(self):
        async with self.worker() as s:
            return await s.address("agent", "1").history()


class CrashingSite(Site):
    """Each worker gets what a kill of the last would have left: a copy, with lapsed leases."""

    def __init__(self, folder):
        self.path = folder / "agents.db"
        self.after_crash = lambda: None
        self.leases_lapse = True

    @property
    def url(self):
        return f"sqlite:///{self.path}"

    async def _end(self, s):
        await s.approvals()  # a round trip, behind the writes that are on their way
        left = self.path.with_stem(os.urandom(4).hex())
        with closing(sqlite3.connect(self.path)) as old, closing(sqlite3.connect(left)) as new:
            old.backup(new)
            if self.leases_lapse:
                new.execute("UPDATE agents SET due = 0 WHERE token IS NOT NULL")
                new.commit()
        self.path = left
        self.after_crash()


class Stall:
    """A tool, `stall`, whose first `times` calls never return."""

    def __init__(self, *, times=1, **options):
        self.call_ids = []

        @tool(**options)
        async def stall(ctx: ToolContext, label: str = "") -> str:
            self.call_ids.append(ctx.call_id)
            if len(self.call_ids) <= times:
                await trio.sleep_forever()
            return "finished"

        self.tool = stall

    async def reached(self, handle=None, times=1):
        while len(self.call_ids) < times:
            await trio.sleep(0.002)


def stored(kind, times=1):
    """An `until` for `Site.begin`: the store has that many events of this class."""

    async def until(handle):
        seen = 0
        async for event in handle.events():
            if (seen := seen + isinstance(event, kind)) == times:
                return event
        raise AssertionError(f"There were only {seen} of {kind.__name__}.")

    return until


def is_unknown(result):
    return result.is_error and "outcome is unknown" in result.content
