"""A PostgreSQL server: how to reach it, and what its errors mean."""

import re
import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.conninfo import conninfo_attempts, timeout_from_conninfo
from psycopg.pq.abc import PGconn

from retinue.checks import invalid
from retinue.errors import RetinueError
from retinue.stores.postgres.url import Url, values_of
from retinue.stores.store import unavailable, unreadable

_OLDEST = 14  # Its libpq was the first with a pipeline.

# These hold unless the URL, a service file or a variable says otherwise.
_DEFAULTS = {"connect_timeout": "5", "fallback_application_name": "retinue"}
_ROUTE = ("host", "hostaddr", "port", "load_balance_hosts", "target_session_attrs")
_CHECK_SECONDS = 0.02  # A thread that is connecting finds out within this time that it should stop.

# Once a store has been open, any error but these may pass, as when a password is being rotated.
_LASTING = ("STORE_CORRUPT", "STORE_FORMAT")

MISSING = (errors.UndefinedTable, errors.UndefinedColumn)
"""The errors which show that the tables are not as this release made them."""

# libpq gives no code for a failure to connect, only words.
_DENIED = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|permission denied for|no such user"
    '|not permitted to log in|role ".*" does not exist|requires a valid client certificate'
)
_NO_DATABASE = re.compile('database ".*" does not exist|no such database')
_BAD_OPTION = re.compile(
    r"invalid \S+ (value|number)|invalid value for|service file|definition of service|bad value for"
    "|could not match|unrecognized configuration parameter|unsupported startup parameter"
)
_ADVICE = {
    "certificate|SSL": "Check the URL's sslmode and sslrootcert, and the name in the certificate.",
    "hot standby|read-only|recovery": "Name the primary, or list every host in the URL.",
    "too many|slots are reserved": "Each process needs three connections. Allow more.",
    "resolve host|refused|timed out|No such file": "Check the host and port, and that it is up.",
}


class Server:
    def __init__(self, url: str) -> None:
        self._url = Url(url)
        self.name, self.schema = self._url.name, self._url.schema
        self.is_unsafe = self._url.is_unsafe
        self.quoted_schema = '"{}"'.format(self.schema.replace('"', '""'))
        self.channel = f"retinue_{sha256(self.schema.encode()).hexdigest()[:32]}"
        self.has_been_open = False
        if pq.version() < _OLDEST * 10_000:
            raise invalid(
                f"A PostgreSQL store needs libpq {_OLDEST} or newer, and psycopg has found "
                f"{pq.version() // 10_000}. This brings its own: pip install 'psycopg[binary]'"
            )

    # Connecting

    def connect(self, is_wanted: Callable[[], bool]) -> PGconn:
        """This blocks, but unlike libpq's and psycopg's own ways it can be stopped.

        libpq then leaves the time limit to us, and so we must try each address by itself.
        """
        found = self._options_in_force()
        options = _DEFAULTS | {name: found[name] for name in (*_DEFAULTS, *_ROUTE) if name in found}
        if options.get("target_session_attrs", "any") == "any":
            options["target_session_attrs"] = "primary"
        seconds, failures = timeout_from_conninfo({**options}), []
        for attempt in conninfo_attempts(options):
            pg = pq.PGconn.connect_start(
                self._url.overridden(attempt | {"client_encoding": "UTF8"})
            )
            try:
                if (failure := _finish_connecting(pg, seconds, is_wanted)) is None:
                    self._check(pg)
                    pg.nonblocking = 1
                    return pg
            except BaseException:
                pg.finish()
                raise
            pg.finish()
            failures.append(failure)
            if _DENIED.search(failure):
                break
        raise psycopg.OperationalError("; ".join(failures))

    def _options_in_force(self) -> dict[str, str]:
        """libpq adds a service's options and the variables only as it starts to connect.

        A value that it must refuse stops it there, before it opens any socket.
        """
        pg = pq.PGconn.connect_start(self._url.overridden({"sslmode": "none of them"}))
        try:
            return values_of(pg.info)
        finally:
            pg.finish()

    def _check(self, pg: PGconn) -> None:
        if (version := pg.server_version // 10_000) < _OLDEST:
            raise invalid(f"The store {self.name} is PostgreSQL {version}. Use {_OLDEST} or newer.")
        if (encoding := pg.parameter_status(b"server_encoding") or b"UTF8") != b"UTF8":
            raise invalid(
                f"The store {self.name} has the encoding {encoding.decode()}. Name a database "
                "that was created with ENCODING 'UTF8'."
            )

    # Errors

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, OSError, RetinueError) as error:
            ours = error if isinstance(error, RetinueError) else self._explain(error)
            if self.has_been_open and ours.code not in _LASTING:
                ours = RetinueError(ours.message, code="STORE_UNAVAILABLE")
            try:
                raise ours from None
            finally:
                ours.__context__ = None  # The details of a server's error may quote a row.

    def _explain(self, error: Any) -> RetinueError:
        is_reply = getattr(error, "sqlstate", None) is not None
        cause = " ".join(str(error.diag.message_primary if is_reply else error).split()).rstrip(".")
        if isinstance(error, psycopg.DataError):  # Its message quotes the value.
            cause = f"it refused a value ({type(error).__name__})"
        if isinstance(error, (*MISSING, errors.DataCorrupted, errors.IndexCorrupted)):
            return unreadable(self.name, cause)
        if isinstance(error, errors.InsufficientPrivilege):
            return self.lacks_rights(cause)
        if _DENIED.search(cause):
            return self._denied(f"{cause}. Correct the user and password, or the role's rights")
        if _NO_DATABASE.search(cause):
            return invalid(f"The store {self.name} has no such database: {cause}. Create it first.")
        if _BAD_OPTION.search(cause):
            return invalid(f"The store {self.name} has a wrong option: {cause}. Correct it.")
        advice = next((text for sign, text in _ADVICE.items() if re.search(sign, cause)), "")
        return unavailable(self.name, f"{cause}. {advice}".rstrip())

    def lacks_rights(self, cause: str) -> RetinueError:
        return self._denied(
            f"{cause}. The role must own its schema. Have an administrator run CREATE SCHEMA "
            f"{self.quoted_schema} AUTHORIZATION the_role, or connect as the schema's owner"
        )

    def _denied(self, cause: str) -> RetinueError:
        return RetinueError(f"The store {self.name} denied access: {cause}.", code="STORE_DENIED")


def _finish_connecting(pg: PGconn, seconds: float, is_wanted: Callable[[], bool]) -> str | None:
    """Returns what went wrong, if anything did."""
    deadline, status = time.monotonic() + seconds, int(pq.PollingStatus.WRITING)
    while status != pq.PollingStatus.OK:
        if status == pq.PollingStatus.FAILED or pg.status == pq.ConnStatus.BAD:
            return pg.error_message.decode(errors="replace").strip()
        is_reading = status == pq.PollingStatus.READING
        with selectors.DefaultSelector() as selector:  # The socket may be another at each step.
            selector.register(
                pg.socket, selectors.EVENT_READ if is_reading else selectors.EVENT_WRITE
            )
            is_ready = selector.select(_CHECK_SECONDS)
        if not is_wanted():
            raise ConnectionAbortedError
        if is_ready:
            status = pg.connect_poll()
        elif time.monotonic() > deadline:
            return f"connecting to {pg.host.decode()} timed out after {seconds} seconds"
    return None
