"""A lone write that only appends to a running turn, in one round trip.

Most of a turn's commits are such writes. In a busy process they share a batch with much else, but
in a quiet one each waits by itself for a thread and for two round trips. This does what
`sql.work.write` does for them, with no read in between. If anything is not as the write expects, it
does nothing, and the write goes the usual way. Its serial keeps it from taking effect twice.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from retinue.stores.ops import Op, Write
from retinue.stores.postgres import settings
from retinue.stores.sql.tables import Statement, key_of
from retinue.stores.store import FORMAT

_MOST_BYTES = 32 * 1024  # The socket takes this much at once, so the commit never waits for us.

# The lock comes first, so that the next statement sees every watcher. A plain test of `token` would
# let the planner read the index of all leases.
_LOCK = "SELECT 1 FROM agents WHERE agent = ? FOR UPDATE"
_APPEND = f"""
WITH given AS (
    SELECT ?::text AS handle, ?::bytea AS entry, ?::bytea AS note, ?::_bytea AS events,
        ?::bytea AS notice, ?::text AS process, ?::float8 AS lease,
        date_part('epoch', clock_timestamp()) AS now
), written AS (
    UPDATE agents SET
        writes = writes + 1,
        length = length + num_nonnulls(entry),
        journal_of = CASE WHEN journal_of = 0 AND entry IS NOT NULL THEN number ELSE journal_of END,
        events = agents.events + cardinality(given.events),
        due = CASE WHEN due < now + lease / 2 THEN now + lease ELSE due END
    FROM given
    WHERE agent = ? AND coalesce(token, 0) = ? AND writes = ? AND length = coalesce(?, length)
        AND (SELECT format FROM retinue_format) = {FORMAT}
        AND (notice IS NULL OR (
            SELECT count(*) FROM items WHERE items.handle = given.handle AND role = 'sleeper'
        ) = 0)
        AND (? OR ({settings.UNSAFE_SETTING}) IS NULL)
    RETURNING given.*, agent, length, agents.events - cardinality(given.events) AS position
), watchers AS (
    SELECT name FROM items
    WHERE handle = (SELECT handle FROM written WHERE notice IS NOT NULL) AND role = 'watcher'
), journaled AS (
    INSERT INTO journal SELECT agent, length - 1, entry FROM written WHERE entry IS NOT NULL
), noted AS (
    INSERT INTO items (handle, role, data) SELECT handle, 'note', note FROM written
    WHERE note IS NOT NULL
), emitted AS (
    INSERT INTO events SELECT handle, position + place - 1, event
    FROM written, unnest(events) WITH ORDINALITY AS each (event, place)
), notified AS (
    INSERT INTO notices (process, at, notice)
    SELECT name, now, notice || int4send(position::int4) FROM written, watchers
    WHERE name <> process
)
SELECT position, ARRAY(SELECT name FROM watchers) FROM written
"""


def lone_append(batch: Sequence[Op[Any]]) -> Write | None:
    if len(batch) != 1 or type(op := batch[0]) is not Write or op.serial is None:
        return None
    does_more = op.settlement or op.release or op.asked or op.withdrawn or op.absorbed
    return None if does_more or op.size + len(op.live or b"") > _MOST_BYTES else op


def statements(op: Write, process: str, lease: float, is_unsafe: bool) -> list[Statement]:
    """The last gives no row, or the number of earlier events and the processes to be notified."""
    key, notice = key_of(op.lease.agent), None
    if op.live is not None:  # This is a `Changed` without the four bytes of its position.
        fields = {"notice": "changed", "handle": op.lease.handle, "state": "running"}
        notice = msgspec.msgpack.encode(fields | {"live": op.live, "position": 2**31})[:-4]
    given = op.lease.handle, op.entry, op.note, tuple(op.events), notice, process, lease
    return [
        (_LOCK, [key]),
        (_APPEND, [*given, key, op.lease.token, op.serial, op.position, is_unsafe]),
    ]
