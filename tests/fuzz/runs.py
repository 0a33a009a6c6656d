"""The part of the target `records` that format 1 lacks: a workflow's run, parked in its retry.

After its first line, an input has one for each stored value, as its role and its bytes.
"""

import logging
from contextlib import suppress
from functools import cache
from unittest.mock import patch

import trio

from retinue import ActionError, Agent, Flow, RetinueError, Supervisor, Workflow
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel
from tests.fuzz.outcomes import check_encodable
from tests.fuzz.target import run_virtually
from tests.guarantees.waiting.site import virtual_store

FIRST_LINE = b"run"

_READ = """
    SELECT 'journal', entry FROM journal UNION ALL
    SELECT role, data FROM items WHERE handle = ? AND role IN ('payload', 'note', 'control')
"""
_WRITES = {
    b"journal": "INSERT INTO journal SELECT 'flow/1', count(*), :data FROM journal",
    b"payload": "UPDATE items SET data = :data WHERE handle = :handle AND role = 'payload'",
    b"note": "INSERT INTO items (handle, role, data) VALUES (:handle, 'note', :data)",
    b"control": "INSERT INTO items VALUES (NULL, :handle, 'control', :name, :data, NULL)",
}


async def _echo(number: int) -> int:
    return number


async def _item(flow: Flow, number: int) -> int:
    if await flow.run("echo", _echo, number) == 2:
        await flow.wait("late", timeout=0)
    return number


async def _inner(flow: Flow) -> int:
    await flow.run("echo", _echo, 1)
    return await flow.wait("go", int)


def _workflow(is_down):
    async def mail() -> None:
        if is_down:
            raise ConnectionError

    async def main(flow: Flow) -> int:
        await flow.ask("review", Agent(ScriptedModel(lambda _: "Fine.")), "Look.")
        with suppress(TimeoutError):
            await flow.map("each", _item, [1, 2])
        await flow.run("mail", mail)
        with suppress(TimeoutError):
            await flow.wait("first", int, timeout=9)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.sleep, "loser", 60)
            await flow.run("winner", _echo, 1)
            nursery.cancel_scope.cancel()
        return (await flow.ask("inner", Workflow(_inner), None)).unwrap()

    return lambda id: Workflow(main)


def _db(s):
    return hosting_of(s).link.store._db


async def _record(url):
    async with Supervisor(store=url) as s:
        s.host("flow", _workflow(True))
        handle = s.address("flow", "1").send(None, key="once")
        await s.address("flow", "1").signal("first", 1)
        with suppress(ActionError):
            await handle.result()
    async with Supervisor(store=url) as s:
        s.host("flow", _workflow(False))
        handle = await s.retry(handle.id)
        await s.address("flow", "1").signal("spare", [1])
        await trio.sleep(5)
    async with Supervisor(store=url) as s:
        await s.address("flow", "1").signal("go", 7)
        rows = _db(s).execute(_READ, [handle.id]).fetchall()
        lines = [FIRST_LINE, *(b"%b %b" % (role.encode(), data) for role, data in rows)]
        return _db(s).serialize(), handle.id, b"\n".join(lines)


@cache
def _recorded():
    with virtual_store() as url:
        return run_virtually(_record, url)


def seed():
    return _recorded()[2]


def run(lines):
    logged, recorded = [], _recorded()
    with (
        virtual_store() as url,
        patch.object(logging.getLogger("retinue"), "handle", logged.append),
    ):
        outcome = run_virtually(_resume, url, lines, *recorded[:2])
    for record in logged:
        if record.exc_info and not isinstance(record.exc_info[1], RetinueError):
            raise record.exc_info[1]
    return outcome


async def _resume(url, lines, image, id):
    await trio.sleep(10)  # by when the recording had ended
    async with Supervisor(store=url, drain_timeout=0) as s:
        address = s.address("flow", "1")
        await s.approvals()
        (db := _db(s)).deserialize(image)
        db.executescript("DELETE FROM journal; DELETE FROM items WHERE role IN ('note', 'control')")
        for number, line in enumerate(lines):
            role, _, data = line.partition(b" ")
            if role in _WRITES:
                db.execute(_WRITES[role], {"data": data, "handle": id, "name": f"signal-{number}"})
        db.execute("UPDATE agents SET length = (SELECT count(*) FROM journal)")
        s.host("flow", _workflow(False))
        handle = await s.handle(id)
        with trio.move_on_after(2), suppress(RetinueError):
            await handle.result()
        await address.clear()  # for a run whose signal or timer is lost
        try:
            check_encodable(await handle.actions(), await handle.result())
        except RetinueError as error:
            check_encodable(error.to_dict())
            return "STORE_CORRUPT" if error.code == "STORE_CORRUPT" else "read"
        return "resumed"
