"""How the processes of a PostgreSQL store tell each other that something has changed.

A notice for another process is a row in `notices`, written with the batch. `NOTIFY` only rings the
bell. It takes a lock on the whole server until its commit is on disk, so it is never a part of a
batch: it follows on the listener's connection, where it writes nothing to disk. A ring that is lost
in between costs only time, since each process also looks by itself.

Through a pooler, `LISTEN` hears nothing. Then a process only looks, and does so more often.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from retinue.errors import RetinueError
from retinue.stores.ops import Missed, Notice, Ready
from retinue.stores.postgres import arrivals, settings
from retinue.stores.postgres.connection import Connection, Wire
from retinue.stores.postgres.server import Server
from retinue.stores.sql.batch import NOTICE_SECONDS
from retinue.stores.store import read_notice

_LOOK_SECONDS = 1.0
_POOLED_LOOK_SECONDS = 0.05
_RECONNECT_SECONDS = 0.2
_GATHER_SECONDS = 0.005  # After an exchange, the rings of this long share the next.

WORK = "work from "  # Any other ring is the name of a process that has notices.


class Listener:
    def __init__(
        self, server: Server, patience: float, process: str, notify: Callable[[Notice], None]
    ) -> None:
        self._connection = Connection(server, patience)
        self._server = server
        self._process = process
        self._notify = notify
        self._rings: set[str] = set()
        self._waiting = trio.CancelScope()
        self._announcements: int | None = None
        self._looked_at = time.time()

    def ring(self, processes: set[str], *, has_work: bool) -> None:
        self._rings |= processes | ({WORK + self._process} if has_work else set())
        if self._rings:
            self._waiting.cancel()

    async def open(self) -> None:
        self._wire = await self._exchange()

    async def run(self) -> None:
        while True:
            with suppress(RetinueError):  # The next batch reports it.
                await self._listen(self._wire)
            self._wire = await self._reconnect()
            self._notify(Missed())

    def close(self) -> None:
        self._connection.close()

    async def _reconnect(self) -> Wire:
        self._connection.close()
        while True:
            await trio.sleep(_RECONNECT_SECONDS)
            with suppress(RetinueError):
                return await self._exchange()

    async def _listen(self, wire: Wire) -> None:
        while True:
            pause = _POOLED_LOOK_SECONDS if wire.is_pooled else _LOOK_SECONDS
            earliest = trio.current_time() + _GATHER_SECONDS
            with trio.move_on_after(pause) as self._waiting:
                while not (self._hears_of_notices(wire) or self._rings):
                    await trio.lowlevel.wait_readable(wire.socket)
            await trio.sleep_until(earliest)
            self._hears_of_notices(wire)  # This exchange answers the rings that came meanwhile too.
            await self._exchange()

    def _hears_of_notices(self, wire: Wire) -> bool:
        with self._server.translated():
            heard = set(wire.notifications()) - {WORK + self._process}
        if any(ring.startswith(WORK) for ring in heard):
            self._notify(Ready())
        return self._process in heard

    async def _exchange(self) -> Wire:
        """Ring for others, and take this process's notices."""
        rings, self._rings = self._rings, set()
        wire, notices = await self._connection.call(partial(self._ring_and_take, rings))
        for notice in notices:
            self._notify(notice)
        return wire

    def _ring_and_take(self, rings: set[str], wire: Wire) -> tuple[Wire, list[Notice]]:
        statements = settings.begin(self._server, wire.timeout, wire.timeout)
        if wire.is_new and not wire.is_pooled:
            statements.append((f"LISTEN {self._server.channel}", ()))
        statements += [
            ("SELECT set_config('synchronous_commit', 'off', true)", ()),
            *(("SELECT pg_notify(?, ?)::text", [self._server.channel, ring]) for ring in rings),
        ]
        if WORK + self._process in rings:
            statements.append(("SELECT nextval('announcements')", ()))
        *_, [(announcements, arrival)], rows, _ = wire.run(
            [
                *statements,
                (f"SELECT last_value + is_called::int, {arrivals.LAST} FROM announcements", ()),
                ("DELETE FROM notices WHERE process = ? RETURNING id, notice", [self._process]),
                ("COMMIT", ()),
            ]
        )
        notices = [read_notice(data) for _, data in sorted(rows)]
        before, self._announcements = self._announcements, announcements
        if arrival is not None or (wire.is_pooled and before != announcements):
            notices.append(Ready())  # A worker's next claim posts the arrivals.
        looked_at, self._looked_at = self._looked_at, time.time()
        if self._looked_at - looked_at > NOTICE_SECONDS / 2:  # Some may have been swept away.
            notices.append(Missed())
        return wire, notices
