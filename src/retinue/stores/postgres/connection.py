"""One connection to PostgreSQL, which runs a list of statements in one round trip.

Neither psycopg's async side nor asyncpg runs on trio, so this drives libpq's pipeline itself. It
does so on a thread. A transaction holds locks that other workers need, and must go on to its commit
however long the loop is busy or blocked. Only one that is sent whole needs no thread.
"""

import itertools
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import psycopg
import trio
from psycopg import pq
from psycopg.adapt import Transformer

from retinue.pauses import Patience
from retinue.stores.postgres.server import Server
from retinue.stores.sql.tables import Rows, Statement

T = TypeVar("T")

_TIMEOUT_SECONDS = 3.0
_BYTEA = 17

_SYNC, _ROWS, _FAILED = (
    pq.ExecStatus.PIPELINE_SYNC,
    pq.ExecStatus.TUPLES_OK,
    pq.ExecStatus.FATAL_ERROR,
)


class Connection:
    """It is made on first use, and made again after any fault. One task at a time may `call` it."""

    def __init__(self, server: Server, patience: float) -> None:
        self._server = server
        self._shortest = self.timeout = min(patience, _TIMEOUT_SECONDS)
        self._longest = self._shortest + patience
        self._wire: Wire | None = None
        # The limiter is our own, so that sync tools in trio's shared pool cannot hold us up.
        self._thread = trio.CapacityLimiter(1)

    async def call(self, work: Callable[["Wire"], T]) -> T:
        """If this is cancelled, the connection is cut, and so its transaction ends."""
        self._wire = wire = self._wire or Wire(self._server)
        wire.timeout, started_at = self.timeout, time.monotonic()
        try:
            with self._server.translated():
                answer = await trio.to_thread.run_sync(
                    wire.use, work, limiter=self._thread, abandon_on_cancel=True
                )
        except BaseException:
            # Either side may have run out of time. The work may be large, so a retry gets more.
            if time.monotonic() - started_at >= self.timeout:
                self.timeout = min(2 * self.timeout, self._longest)
            self.close()
            raise
        self.timeout = self._shortest
        return answer

    @property
    def wire(self) -> "Wire | None":
        """The connection as it was left by the last call, if that succeeded."""
        return self._wire

    async def run_whole(self, wire: "Wire", statements: Sequence[Statement]) -> list[Rows]:
        """Run a small transaction from its beginning to its commit, on the loop's own thread."""
        try:
            with self._server.translated():
                with Patience(self.timeout):
                    return await wire.run_on_trio(statements)
                raise _silence(self.timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._wire is not None:
            self._wire.close()
        self._wire = None


class Wire:
    """The blocking side of one connection. Only `close` may be called from another thread."""

    is_pooled: bool
    """Whether each transaction may go to another session, as through PgBouncer."""

    def __init__(self, server: Server) -> None:
        self.timeout = 0.0
        """How many seconds the server may stay silent."""
        self.is_new = True
        """Whether this is its first use."""
        self.settings: object = None
        """What has been set for the whole session."""
        self._server = server
        self._is_connected = False
        self._lock = threading.Lock()
        self._is_in_use = self._is_closed = False
        self._prepared: dict[str, bytes] = {}
        self._numbers = itertools.count()
        self._loader = Transformer()

    def use(self, work: Callable[["Wire"], T]) -> T:
        with self._lock:
            if self._is_closed:
                raise ConnectionAbortedError
            self._is_in_use = True
        try:
            if not self._is_connected:
                self._connect()
            return work(self)
        finally:
            with self._lock:
                self.is_new = self._is_in_use = False
                if self._is_closed:
                    self._release()

    def _connect(self) -> None:
        self._pg = self._server.connect(lambda: not self._is_closed)
        with self._lock:
            self.socket = socket.socket(fileno=socket.dup(self._pg.socket))
            self._selector = selectors.DefaultSelector()
            self._selector.register(self.socket, selectors.EVENT_READ)
            self._is_connected = True
            if self._is_closed:
                raise ConnectionAbortedError
        self._pg.enter_pipeline_mode()
        self.is_pooled = True
        # A pooler makes up a process id of its own for each client.
        [[(process,)]] = self.run([("SELECT pg_backend_pid()", ())])
        self.is_pooled = process != self._pg.backend_pid
        if not self.is_pooled:
            self.run([("SET idle_session_timeout = 0", ())])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if not self._is_in_use:
                self._release()
            elif self._is_connected:
                with suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)  # This wakes the thread.

    def _release(self) -> None:
        if self._is_connected:
            self._selector.close()
            self.socket.close()
            self._pg.finish()
            self._is_connected = False

    def run(self, statements: Sequence[Statement]) -> list[Rows]:
        """As `tables.Transaction.run`. Outside a transaction, together they make one."""
        sent, results = self._send(statements), list[Any]()
        if self._pg.flush():  # The server may not read on until its answers so far have been read.
            self._selector.modify(self.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while self._pg.flush():
                self._receive()
            self._selector.modify(self.socket, selectors.EVENT_READ)
        while not self._has_all(results):
            self._receive()
        return self._answers(results, *sent)

    async def run_on_trio(self, statements: Sequence[Statement]) -> list[Rows]:
        """For so few bytes that the server reads them all before its answers could block it."""
        sent, results = self._send(statements), list[Any]()
        while self._pg.flush():
            await trio.lowlevel.wait_writable(self.socket)
        while not self._has_all(results):
            await trio.lowlevel.wait_readable(self.socket)
            self._pg.consume_input()
        return self._answers(results, *sent)

    def _send(self, statements: Sequence[Statement]) -> tuple[list[bool], dict[str, bytes]]:
        """Returns which of the results will be answers, and the statements that it prepares."""
        pg, is_answer, fresh = self._pg, [], dict[str, bytes]()
        for sql, values in statements:
            formats: Any = [type(value) in _BINARY for value in values]
            data = [_ENCODERS.get(type(value), _as_name)(value) for value in values]
            if self.is_pooled:  # A name would be unknown to the next session, or be another's.
                pg.send_query_params(_in_dialect(sql), data, None, formats, pq.Format.BINARY)
            else:
                if (name := self._prepared.get(sql) or fresh.get(sql)) is None:
                    name = fresh[sql] = b"retinue_%d" % next(self._numbers)
                    pg.send_prepare(name, _in_dialect(sql))
                    is_answer.append(False)
                pg.send_query_prepared(name, data, formats, pq.Format.BINARY)
            is_answer.append(True)
        pg.pipeline_sync()
        return is_answer, fresh

    def _answers(
        self, results: list[Any], is_answer: list[bool], fresh: dict[str, bytes]
    ) -> list[Rows]:
        if failed := next((result for result in results if result.status == _FAILED), None):
            raise psycopg.errors.error_from_result(failed)
        self._prepared |= fresh
        return [self._rows(result) for result in itertools.compress(results, is_answer)]

    def _has_all(self, results: list[Any]) -> bool:
        """Add the results that have come."""
        while not self._pg.is_busy():
            if (result := self._pg.get_result()) is None:
                if self._pg.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError(self._pg.get_error_message())
            elif result.status == _SYNC:
                return True
            else:
                results.append(result)
        return False

    def _receive(self) -> None:
        if not self._selector.select(self.timeout):
            raise _silence(self.timeout)
        self._pg.consume_input()

    def _rows(self, result: Any) -> Rows:
        if result.status != _ROWS or not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def notifications(self) -> list[str]:
        """The payloads of those that have come. This does not block."""
        self._pg.consume_input()
        return [each.extra.decode() for each in iter(self._pg.notifies, None)]


def _silence(seconds: float) -> TimeoutError:
    return TimeoutError(f"it did not answer in {seconds:.3g} seconds")


@cache
def _in_dialect(sql: str) -> bytes:
    """A list becomes an array, with which the planner can only look each name up."""
    sql = sql.replace(" IN ?", " = ANY (?)").replace(" IN [", " = ANY (ARRAY(").replace("]", "))")
    first, *rest = sql.split("?")
    return "".join([first, *(f"${n}{text}" for n, text in enumerate(rest, 1))]).encode()


def _as_text(value: object) -> bytes:
    return str(value).encode()


def _as_name(name: str) -> bytes:
    """libpq would end it at a NUL, and so find another. U+FFFF is no character, and finds none."""
    return name.replace("\0", "\uffff").encode()


def _as_array(names: list[str]) -> bytes:
    quoted = ('"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"' for name in names)
    return b"{%b}" % _as_name(",".join(quoted))


def _as_bytes_array(items: tuple[bytes, ...]) -> bytes:
    header = struct.pack(">5i", 1, 0, _BYTEA, len(items), 1)  # It has one dimension, and no NULL.
    return b"".join([header, *(len(item).to_bytes(4) + item for item in items)])


# Bytes and tuples of them go in binary. All else is text, whose type the server works out.
# What is not listed is a `str`, perhaps of a caller's own subclass.
_BINARY = (bytes, tuple)
_ENCODERS: dict[type, Callable[[Any], bytes | None]] = {
    bytes: bytes,
    int: b"%d".__mod__,
    float: _as_text,
    bool: _as_text,
    list: _as_array,
    tuple: _as_bytes_array,
    type(None): lambda _: None,
}
