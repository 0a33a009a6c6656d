"""Stores that hold `shop.py`'s conversations, and what must still work wherever they go."""

import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import trio

from retinue import Supervisor
from tests.agents.kit import aborted
from tests.durable.kit import raises_code
from tests.durable.moving import shop
from tests.durable.resuming.kit import is_unknown
from tests.support.release import released_source

LEASE = 1.5

_CLONE = """
for _, key in ipairs(redis.call('KEYS', ARGV[1] .. ':*')) do
  redis.call('COPY', key, ARGV[2] .. key:sub(#ARGV[1] + 1))
end
"""
_DIGEST = """
local keys, parts = redis.call('KEYS', ARGV[1] .. ':*'), {}
table.sort(keys)
for _, key in ipairs(keys) do parts[#parts + 1] = key .. redis.call('DUMP', key) end
return redis.sha1hex(table.concat(parts))
"""


class Place:
    """A SQLite file, or a prefix in Valkey."""

    def __init__(self, folder, server=None):
        self.folder, self.server = folder, server
        self.name = os.urandom(4).hex()
        self.path = folder / f"{self.name}.db"
        self.url = f"{server.url}?prefix={self.name}" if server else f"sqlite:///{self.path}?"

    def clone(self):
        clone = Place(self.folder, self.server)
        if self.server:
            assert self.server.command("EVAL", _CLONE, 0, self.name, clone.name) == ""
        else:
            old, new = (closing(sqlite3.connect(each.path)) for each in (self, clone))
            with old as source, new as target:
                source.backup(target)
        return clone

    def sql(self, statement):
        with closing(sqlite3.connect(self.path)) as db, db:
            return db.execute(statement).fetchall()

    def contents(self):
        if self.server:
            return self.server.command("EVAL", _DIGEST, 0, self.name)
        with closing(sqlite3.connect(self.path)) as db:
            return self.format, list(db.iterdump())

    @property
    def format(self):
        if self.server:
            return self.server.command("HGET", f"{self.name}:meta", "format")
        return str(self.sql("PRAGMA user_version")[0][0])


class Old(Place):
    """It was written by `commit`, whose worker has died. The leases of that have run out."""

    def __init__(self, folder, server, commit):
        super().__init__(folder, server)
        self.source = released_source(folder, commit)
        with self.start(self) as process:
            report = json.loads(process.stdout.read())
        self.ids, self.histories = report["ids"], report["histories"]
        time.sleep(LEASE)

    def start(self, place, *arguments, lease=LEASE):
        return subprocess.Popen(
            [sys.executable, Path(shop.__file__), f"{place.url}&lease={lease}", *arguments],
            env=os.environ | {"PYTHONPATH": str(self.source)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )


def inputs(turns):
    return [turn.messages[0].text for turn in turns]


async def check_goes_on(url, histories):
    """Approvals, half-done turns, queued sends and keys work, and nothing runs twice."""
    ran = []
    with trio.fail_after(60):
        async with Supervisor(store=url) as s:
            assert await shop.histories(s) == histories
            requests = await s.approvals()
            assert [each.path for each in requests] == [(f"shop/{id}",) for id in shop.WAITING]
            for request in requests:
                assert await s.decide(request.id, True)
            s.host("shop", lambda id: shop.make(id, ran))
            for id in shop.WAITING:
                assert (await s.address("shop", id).ask("refund", key="0")).unwrap() == "Refunded."
            ana, plain = s.address("shop", "ana"), s.address("shop", "plain")
            assert (await ana.ask("then 3", key="3")).unwrap() == "Re: then 3"
            assert inputs(await ana.turns()) == ["refund", "then 1", "then 2", "then 3"]
            crashed = await s.address("shop", "crashed").ask("charge", key="1")
            assert is_unknown(crashed.turn.messages[2].parts[0])
            assert (await plain.ask("two", key="3")).unwrap() == "Re: two"
            assert (await plain.ask("fail", key="1")).error.status == 401
            with raises_code("KEY_CONFLICT"):
                await plain.ask("three", key="3")
            assert len(await plain.turns()) == 4
            error = await aborted(s.address("unhosted", "cancelled").send("never", key="0"))
            assert error.reason == "changed my mind"
    assert sorted(ran) == sorted(f"refund {id}" for id in shop.WAITING)
