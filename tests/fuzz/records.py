"""All that a worker or a sender reads from a store, starting from what a crash left in format 1.

An input names a conversation, and then has a line for each value that is stored of it: where it
goes, and its bytes. It is migrated, and a worker resumes its turns while a sender reads all that it
can. The declared outcomes are a value or a `RetinueError`, such as `STORE_CORRUPT`. Nothing else is
raised or logged, and `reset()` makes the conversation work again.

That is slow, so of the inputs with a value that does not even decode, only one in 8 goes on to it.
The records of workflows, which format 1 lacks, are in `runs`.
"""

import json
import logging
import pickle
import sqlite3
from contextlib import closing, contextmanager
from functools import cache
from unittest.mock import patch
from zlib import crc32

import trio

from retinue import ApprovalRequest, Err, Ok, RetinueError, Supervisor
from retinue.agents.answers import Decided, Resolved
from retinue.agents.records import Record
from retinue.durable import formats, transcripts
from tests.durable.resuming.test_format_1 import FOLDER, team
from tests.fuzz import runs
from tests.fuzz.outcomes import check_encodable, check_history
from tests.fuzz.target import Target, run_virtually

_IDS = ["ana", "ben", "cy"]
_READ = """
    SELECT 'journal 0 -', entry FROM journal
    UNION ALL SELECT printf('event %d -', seq), event FROM events
    UNION ALL SELECT printf('outcome %d -', seq), outcome FROM handles WHERE outcome NOTNULL
    UNION ALL SELECT printf('%s %d %s', role, seq, iif(name > '', name, '-')), data
        FROM items JOIN handles USING (handle) WHERE data NOTNULL
"""
_ITEM = "REPLACE INTO items SELECT handle, :role, {}, :data FROM handles WHERE seq = :seq"
_LENGTH = "SELECT count(*) FROM journal"
_COUNT = "SELECT count(*) FROM events WHERE events.seq = handles.seq"
_WRITES = {
    "journal": f"INSERT INTO journal SELECT agent, ({_LENGTH}), :data FROM agents",
    "event": f"INSERT INTO events SELECT seq, ({_COUNT}), :data FROM handles WHERE seq = :seq",
    "outcome": "UPDATE handles SET outcome = :data WHERE seq = :seq AND outcome NOTNULL",
    "payload": _ITEM.format("''"),
    "note": _ITEM.format("NULL"),
    "control": _ITEM.format(":name"),
    "approval": _ITEM.format(":name"),
}
_KINDS = {
    "journal": list[Record],
    "event": formats.AnyEvent,
    "outcome": formats.Outcome,
    "payload": formats.Queued,
    "note": list[formats.Note],
    "control": formats.Steer | formats.Stop | Decided | Resolved,
    "approval": ApprovalRequest,
}

_USER = {"role": "user", "parts": [{"type": "text", "text": "Hi"}]}
_FATAL = {"name": "ToolFatalError", "fields": {"message": "No.", "tool_name": "charge"}}
_FAILURE = {"name": "FailureError", "fields": {"failure": {"kind": "model", "message": "No."}}}
_TURN = "9fc23736432090039641261d9ee3eca0"
# What format 1 can hold, and its dump does not. Each makes a seed with the lines of `ana`.
_MORE = [
    ("note 4 -", [{"type": "doomed", "turn_id": _TURN, "chain": [_FATAL], "tool_name": "charge"}]),
    ("note 4 -", [{"type": "resumes", "count": 2}, {"type": "charged", "handle": "h"}]),
    ("control 4 s", {"type": "steer", "text": "Now.", "interrupt": True}),
    ("control 4 s", {"type": "stop"}),
    ("payload 6 -", {"type": "reset", "history": [_USER]}),
    ("payload 6 -", {
        "type": "turn", "nonce": "n", "message": _USER, "budget": {"requests": 1}, "path": ["a"],
        "options": {"temperature": 1}, "allowance": {"tokens": 9}, "depth_left": 1, "call_id": "c",
        "trace": {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"},
    }),
    ("outcome 1 -", {"result": {"type": "raised", "chain": [_FAILURE, _FATAL]}}),
    ("journal 0 -", [{"type": "stopping", "reason": "stop"}, {"type": "linked", "usd": 1}]),
    ("journal 0 -", [{"type": "summarised", "messages": [_USER]}, {"type": "heard"}]),
    ("journal 0 -", [{"type": "rejected", "message": _USER}]),
]  # fmt: skip


def target(name):
    seeds = [_dumped(id) for id in _IDS]
    seeds += [b"%b\n%b %b" % (seeds[0], at.encode(), json.dumps(v).encode()) for at, v in _MORE]
    seeds += [runs.seed()] * 4
    files = ["formats", "journal", "residents", "runner", "transcripts"]
    files += ["controls", "remains", "format_1/conversations"]
    sources = [
        *(f"durable/{file}.py" for file in files),
        "agents/records.py",
        "agents/actions.py",
        "packing.py",
    ]
    return Target(_run, seeds, b"\n", sources)


@cache
def _image(id):
    """The database, with only this conversation."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.executescript((FOLDER / "sqlite.sql").read_text())
        for table in ("agents", "handles", "journal"):
            db.execute(f"DELETE FROM {table} WHERE agent != ?", [f"agent/{id}"])
        db.execute("DELETE FROM events WHERE seq NOT IN (SELECT seq FROM handles)")
        db.execute("DELETE FROM items WHERE handle NOT IN (SELECT handle FROM handles)")
        return db.serialize()


def _opened(id):
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.deserialize(_image(id))
    return db


def _dumped(id):
    with closing(_opened(id)) as db:
        lines = [b"%b %b" % (place.encode(), data) for place, data in db.execute(_READ)]
    return b"\n".join([id.encode(), *lines])


def _row(line):
    *place, data = line.split(b" ", 3)
    role, seq, name = [*(ascii(word)[2:-1] for word in place), "", "", ""][:3]
    return {"role": role, "seq": seq, "name": name, "data": data}


def _is_readable(row):
    try:
        formats.decode(row["data"], _KINDS[row["role"]])
    except RetinueError:
        return row["name"] == "abort"  # which is a control that holds an outcome
    return True


def _fill(db, rows):
    db.executescript("""
        DELETE FROM journal; DELETE FROM events;
        DELETE FROM items WHERE role IN ('note', 'control', 'approval');
    """)
    for row in rows:
        db.execute(_WRITES[row["role"]], row)
    db.executescript(f"""
        UPDATE agents SET length = ({_LENGTH});
        UPDATE handles SET events = ({_COUNT});
    """)


def _run(data):
    first, *lines = data.split(b"\n")
    if first == runs.FIRST_LINE:
        return runs.run(lines)
    id = next((id for id in _IDS if id.encode() == first), _IDS[0])
    rows = [row for row in map(_row, lines) if row["role"] in _WRITES]
    if not all(map(_is_readable, rows)) and crc32(data) % 8:
        return "unreadable"
    logged = []
    with (
        closing(_opened(id)) as db,
        patch("retinue.stores.sqlite._connected", lambda path, migrate: migrate(db) or closing(db)),
        patch("trio.from_thread.check_cancelled", lambda: None),
        patch("retinue.stores.sqlite.MemoryStore.durable", True),
        patch.object(logging.getLogger("retinue"), "handle", logged.append),
    ):
        _fill(db, rows)
        handles = [row[0] for row in db.execute("SELECT handle FROM handles ORDER BY seq")]
        outcome = run_virtually(_resume, id, handles)
    for record in logged:
        if record.exc_info and not isinstance(record.exc_info[1], RetinueError):
            raise record.exc_info[1]
    return outcome


@contextmanager
def _declared(codes):
    try:
        yield
    except RetinueError as error:
        codes.add(str(error.code))
        check_encodable(error.message, pickle.loads(pickle.dumps(error)).to_dict())


async def _resume(id, handles):
    codes = set()
    await trio.sleep(1)  # by when the leases have run out
    async with Supervisor(drain_timeout=0) as s:
        address, link = s.address("agent", id), s._open_hosting().link
        s.host("agent", lambda id: team([]))
        with _declared(codes):
            check_history(await address.history())
        with _declared(codes):
            check_encodable([(turn.messages, turn.usage) for turn in await address.turns()])
        await _approve_all(s, codes)
        await address.clear()  # for a turn whose request for approval is lost
        for handle_id in handles:
            with _declared(codes):
                await transcripts.event_times(link, handle_id, 0)
                await _read(await s.handle(handle_id))
        with _declared(codes):
            check_history(await address.history())
        await address.reset()
        assert (await address.ask("Hi")).unwrap() == "The front desk."
    return "STORE_CORRUPT" if "STORE_CORRUPT" in codes else "read"


async def _approve_all(s, codes):
    for _ in range(2):
        await trio.sleep(0.1)
        with _declared(codes):
            for request in await s.approvals():
                await s.decide(request.id, True)
    await trio.sleep(0.1)


async def _read(handle):
    check_encodable([event async for event in handle.events()])
    if isinstance(result := await handle.result(), Ok | Err):
        check_encodable(result)
