"""A store in a Valkey or Redis server.

The operations are one script, made of the files in `lua/`. A batch is one call of it, which the
server runs with nothing in between. The reply can be lost on its way back, so the script remembers
each process's last batch, and answers a retry from that. Only the reads are made again.

A store keeps two connections, one for batches and one that subscribes to notices, and makes each
again when it breaks. Pub/sub keeps nothing for a subscriber that is away, and a server that was
restarted may have lost its last writes. So each new connection is followed by a `Missed` notice.
"""

import hashlib
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from importlib.resources import files
from typing import Any, cast
from urllib.parse import unquote, urlsplit

import msgspec
import trio

from retinue.checks import CENTURY, invalid
from retinue.errors import RetinueError
from retinue.messages.secrets import REDACTED, Secret
from retinue.pauses import Patience
from retinue.stores import ops
from retinue.stores.format_1 import valkey as format_1
from retinue.stores.format_1.reading import OldWorkers, Reader
from retinue.stores.ops import Missed, Notice, Op, Ready
from retinue.stores.store import (
    FORMAT,
    LATE_SECONDS,
    Store,
    Timing,
    answer_decoder,
    read_notice,
    too_new,
    unavailable,
    unreadable,
)

try:
    from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
    from coredis import exceptions
    from coredis.connection import TCPConnection, TCPLocation
except ImportError as error:
    raise invalid("A Valkey or Redis store needs coredis: pip install 'retinue[valkey]'") from error

_SHARED = (
    "keys", "indexes", "agents", "leases", "turns", "timers", "parking", "requests", "handles",
)  # fmt: skip
_APART = ("sends", "answers", "conversations", "listings", "worker", "budgets")


def _lua(name: str) -> bytes:
    return (files(__package__) / "lua" / f"{name}.lua").read_bytes()


def _as_block(code: bytes) -> bytes:
    """A file that shares no names is passed over by a batch that has none of its operations.

    Each call of the script makes all its functions anew, and Lua allows only 200 names at once.
    """
    tags = re.findall(rb"function operations\.(\w+)", code)
    return b"if %b then\n%bend\n" % (b" or ".join(b"is_used.%b" % tag for tag in tags), code)


_OPERATIONS = b"".join([*map(_lua, _SHARED), *(_as_block(_lua(name)) for name in _APART)])
_SCRIPT = _OPERATIONS + _lua("batch")
_SCRIPT_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()

_TIMEOUT_SECONDS = 3.0
_SLOWEST_BYTES_A_SECOND = 1_000_000  # A large batch gets more time, at this rate.
_RECONNECT_SECONDS = 0.2

# Once a store has been open, any error but these may pass, as when a password is being rotated.
_LASTING = ("STORE_CORRUPT", "STORE_FORMAT")

_OPTIONS = ("ca", "fsync", "lease", "patience", "prefix", "unsafe")
_FSYNC_SETTINGS = {"appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_SCRIPT_DENIED = re.compile("ACL failure|user executing the script")  # The second is Redis 7.0.
_BAD_URL = (
    "The store's URL must look like 'redis://user:password@host:6379/0'. In a password, write "
    "/ ? # and % as %2F %3F %23 and %25."
)


class ValkeyStore(Store):
    """The keys under one prefix, in one database of a server."""

    # The server copies a send many times over, and answers nobody else meanwhile.
    max_send_mib = 32

    def __init__(
        self,
        base_url: str,
        options: dict[str, str],
        timing: Timing,
        notify: Callable[[Notice], None],
    ) -> None:
        super().__init__(timing, notify)
        self._server = _Server(base_url, options, min(timing.patience, _TIMEOUT_SECONDS))
        if not (prefix := options.get("prefix", "retinue")):
            raise invalid("The store's prefix cannot be empty. Leave it out for 'retinue'.")
        self._channel = f"{prefix}:{self._server.database}"  # Databases share their channels.
        self._connection: TCPConnection | None = None
        self._answered = -1  # This is the number of the last batch whose reply came.
        self._is_open = self._has_reconnected = False
        self._timeout = self._server.timeout
        self._header: dict[str, object] = {
            "format": FORMAT,
            "prefix": prefix,
            "channel": self._channel,
            "process": self.process,
            "capacity": ops.INBOX_CAPACITY,
            "signal_capacity": ops.SIGNAL_CAPACITY,
            "forget_at_once": ops.FORGET_AT_ONCE,
            "fire_at_once": ops.FIRE_AT_ONCE,
            "batch_bytes": ops.BATCH_BYTES,
            "lease": _milliseconds(timing.lease),
            "retention": _milliseconds(timing.retention),
            "memory": _milliseconds(timing.patience + LATE_SECONDS),
        }

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                await self._open()
                subscription = await self._subscribe()
            except RetinueError as error:
                refusal = error  # It is raised outside, where no exception group wraps it.
                self._nursery.cancel_scope.cancel()
            else:
                self._is_open = True
                task_status.started()
                await self._listen(subscription)
        raise refusal

    async def _open(self) -> None:
        try:
            await self.execute(0, [])
        except RetinueError as error:
            if error.code != "STORE_CORRUPT" or self.upgrade is None:
                raise
            workers = OldWorkers(self._server.name, self.timing.patience)
            async with self._reader() as reader:
                await format_1.migrate(reader, self.upgrade, workers)
            await self.execute(0, [])

    async def exists(self) -> bool:
        async with self._reader() as reader:
            return (await reader.version()).format is not None

    @asynccontextmanager
    async def as_format_1(self) -> AsyncIterator[Reader | None]:
        async with self._reader() as reader:
            yield reader if (await reader.version()).format == "1" else None

    @asynccontextmanager
    async def _reader(self) -> AsyncIterator[format_1.ValkeyReader]:
        """It has a connection of its own, which is not made again."""
        script = _OPERATIONS + format_1.STEPS
        digest = hashlib.sha1(script, usedforsecurity=False).hexdigest()

        async def call(fields: dict[str, object]) -> bytes:
            request, send = _encode_request(self._header | fields), connection.create_request
            seconds = max(self.timing.patience, _TIMEOUT_SECONDS)
            with (
                self._server.translated(),
                _within(seconds + len(request) / _SLOWEST_BYTES_A_SECOND),
            ):
                try:
                    reply = await send(b"EVALSHA", digest, 0, request)
                except exceptions.NoScriptError:
                    reply = await send(b"EVAL", script, 0, request)
            return cast(bytes, reply)

        async with trio.open_nursery() as nursery:
            try:
                with self._server.translated():
                    connection = await self._server.connect(nursery)
                yield format_1.ValkeyReader(call)
                return
            except Exception as error:
                failure = error  # It is raised outside, where no exception group wraps it.
            finally:
                nursery.cancel_scope.cancel()
        raise failure

    async def execute(self, number: int, ops: Sequence[Op[Any]]) -> list[Any]:
        request = _encode_request(self._header | {"number": number, "ops": list(ops)})
        try:
            with self._server.translated():
                reply = await self._call(request)
        except BaseException as error:
            # The connection may be half open, or lead to a server that is no longer the primary.
            if self._connection is not None:
                self._connection.invalidate()
            if self._is_open and isinstance(error, RetinueError) and error.code not in _LASTING:
                raise RetinueError(error.message, code="STORE_UNAVAILABLE") from None
            raise
        try:
            answers, notices = _decode_reply(reply, ops)
        except ValueError as error:
            raise unreadable(self._server.name, error) from None
        # A batch that was given up may have had notices for us, and a server that was restarted
        # or replaced may have lost its last writes.
        if number > self._answered + 1 or self._has_reconnected:
            notices.append(Missed())
        self._answered, self._has_reconnected = number, False
        for notice in notices:
            self.notify(notice)
        return answers

    async def _call(self, request: bytes) -> bytes:
        if self._connection is None or not self._connection.usable:
            self._connection = await self._server.connect(self._nursery)
            self._has_reconnected = self._is_open
            with _within(self._server.timeout):
                await self._server.check_settings(self._connection)
        send = self._connection.create_request
        timeout = self._timeout + len(request) / _SLOWEST_BYTES_A_SECOND
        # The size of the reply is unknown, so a try that does not end gives the next more time.
        self._timeout = min(2 * self._timeout, self._server.timeout + self.timing.patience)
        try:
            with _within(timeout):
                reply = await send(b"EVALSHA", _SCRIPT_DIGEST, 0, request)
        except exceptions.NoScriptError:
            with _within(timeout):
                reply = await send(b"EVAL", _SCRIPT, 0, request)
        self._timeout = self._server.timeout
        return cast(bytes, reply)

    async def _subscribe(self) -> TCPConnection:
        with self._server.translated():
            connection = await self._server.connect(self._nursery)
            try:
                own = f"{self._channel}:{self.process}"
                connection.send_command(b"SUBSCRIBE", self._channel, own)
                await self._ping(connection)  # It is answered once we are subscribed.
            except BaseException:
                connection.invalidate()
                raise
        return connection

    async def _listen(self, subscription: TCPConnection) -> None:
        while True:
            with suppress(RetinueError), self._server.translated():
                await self._receive(subscription)
            subscription.invalidate()
            subscription = await self._resubscribe()
            self.notify(Missed())

    async def _resubscribe(self) -> TCPConnection:
        while True:
            await trio.sleep(_RECONNECT_SECONDS)
            with suppress(RetinueError):  # The next write reports it.
                return await self._subscribe()

    async def _receive(self, subscription: TCPConnection) -> None:
        """Pings whenever it is quiet, because a half-open connection is quiet too."""
        while True:
            with trio.move_on_after(self._server.timeout) as quiet:
                async with aclosing(subscription.push_messages) as messages:
                    async for message in messages:
                        quiet.relative_deadline = self._server.timeout
                        self._pass_on(*cast(list[Any], message))
            await self._ping(subscription)

    async def _ping(self, connection: TCPConnection) -> None:
        with _within(self._server.timeout):
            await connection.create_request(b"PING")

    def _pass_on(self, sort: bytes, channel: bytes, data: bytes) -> None:
        if sort != b"message":
            return
        if channel != self._channel.encode():
            self.notify(read_notice(data))
        elif data != self.process.encode():  # Our own came with the batch's reply.
            self.notify(Ready())


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """This stands in for coredis's own timeouts, which would count a pause of the loop."""
    with Patience(seconds) as patience:
        yield
    if patience.scope.cancelled_caught:
        raise TimeoutError(f"it timed out after {seconds:.3g} seconds")


def _milliseconds(seconds: float) -> int:
    return round(min(seconds, CENTURY) * 1000)


# What goes into the script, and what comes out


def _encode_request(request: dict[str, object]) -> bytes:
    plain = msgspec.to_builtins(request, builtin_types=(bytes,))
    return msgspec.msgpack.encode(_bytes_as_text(plain))


def _bytes_as_text(value: object) -> object:
    """The server's unpacker lacks msgpack's type for bytes, but its strings may hold any."""
    if isinstance(value, bytes):
        return msgspec.Raw(b"\xdb" + len(value).to_bytes(4) + value)
    if isinstance(value, dict):
        return {name: _bytes_as_text(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_bytes_as_text(item) for item in value]
    return value


def _decode_reply(reply: bytes, ops: Sequence[Op[Any]]) -> tuple[list[Any], list[Notice]]:
    notices, *packed = msgspec.msgpack.decode(reply, type=list[msgspec.Raw])
    answers = [answer_decoder(type(op)).decode(raw) for op, raw in zip(ops, packed, strict=True)]
    return answers, msgspec.msgpack.decode(notices, type=list[Notice])


# The server: its URL, the settings that it must have, and what its errors mean


class _Server:
    """Uses coredis's bare connections, which have no pool and never retry by themselves."""

    def __init__(self, base_url: str, options: dict[str, str], timeout: float) -> None:
        try:
            url = urlsplit(base_url)
            port, self.database = url.port or 6379, int(url.path.strip("/") or 0)
        except ValueError:
            raise invalid(_BAD_URL) from None
        # An @ among the options means that they are the rest of a password.
        if not url.hostname or url.fragment or any("@" in name for name in options):
            raise invalid(_BAD_URL)
        if unknown := options.keys() - _OPTIONS:
            known = ", ".join(_OPTIONS)
            raise invalid(f"A Valkey store has the options {known}, not {min(unknown)!r}.")
        if options.get("unsafe", "0") not in ("0", "1"):
            raise invalid(f"The store's unsafe must be 0 or 1, not {options['unsafe']!r}.")
        if options.get("fsync", "any") not in ("always", "any"):
            raise invalid(f"The store's fsync must be always or any, not {options['fsync']!r}.")
        self.name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}/{self.database}"
        self.timeout = timeout
        self._location = TCPLocation(url.hostname, port)
        self._user = unquote(url.username or "")
        self._password = Secret(unquote(url.password or ""))
        self._tls = _tls_context(url.scheme, options.get("ca"))
        self._unsafe = options.get("unsafe") == "1"
        self._fsync = options.get("fsync")

    async def connect(self, nursery: trio.Nursery) -> TCPConnection:
        """The connection lives in `nursery` until it breaks, or is invalidated."""
        connection = TCPConnection(
            self._location,
            username=self._user or None,
            password=self._password.value or None,
            db=self.database,
            ssl_context=self._tls,
        )
        with _within(self.timeout):
            try:
                await nursery.start(connection.run)
            except BaseException:
                _close_buffers(connection)
                await trio.lowlevel.checkpoint_if_cancelled()  # coredis hides a cancel in an error.
                raise
        return connection

    async def check_settings(self, connection: TCPConnection) -> None:
        """Reads INFO, since hosted servers often disable CONFIG."""
        report = str(await connection.create_request(b"INFO", decode=True))
        info = dict(re.findall(r"^(\w+):(\S*)", report, re.MULTILINE))
        if info.get("loading") == "1":  # Meanwhile it reports `appendonly no`.
            raise unavailable(self.name, "it is still loading its data.")
        if re.match(r"[1-6]\.", version := info.get("redis_version", "")):
            raise invalid(f"The store {self.name} is Redis {version}. Use Redis 7+, or Valkey.")
        if info.get("cluster_enabled") == "1":
            raise self._is_a_cluster()
        if self._unsafe:
            return
        if info.get("maxmemory_policy") != "noeviction":
            raise self._could_lose("it lacks `maxmemory-policy noeviction`", "unsafe=1")
        if self._fsync == "any":
            return
        if info.get("aof_enabled") != "1":
            raise self._could_lose("it lacks `appendonly yes` with `appendfsync always`")
        if (found := await _fsync_settings(connection)) is None:
            if self._fsync != "always":
                raise RetinueError(
                    f"The store {self.name} does not allow CONFIG GET, so Retinue cannot tell "
                    "whether it has `appendfsync always`. If it has, say so with ?fsync=always in "
                    "the URL. Or accept that it could lose accepted messages, with ?fsync=any.",
                    code="STORE_UNSAFE",
                )
        elif wrong := [f"`{name} {to}`" for name, to in _FSYNC_SETTINGS.items() - found.items()]:
            raise self._could_lose(f"it lacks {' and '.join(sorted(wrong))}")

    def _could_lose(self, cause: str, option: str = "fsync=any") -> RetinueError:
        return RetinueError(
            f"The store {self.name} could lose accepted messages, because {cause}. Change that on "
            f"the server or, if its host does not let you, accept the risk with ?{option} in the "
            "URL.",
            code="STORE_UNSAFE",
        )

    def _is_a_cluster(self) -> RetinueError:
        return invalid(
            f"The store {self.name} is in cluster mode, which Retinue cannot use. Name the primary "
            "of a server that has cluster mode disabled."
        )

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.RedisError, OSError) as error:
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> RetinueError:
        cause = _root_cause(error)
        if self._password.value:  # A server may quote the command that it refuses.
            cause = cause.replace(f"'{self._password.value}'", REDACTED)
        word, _, rest = cause.partition(" ")
        if isinstance(error, exceptions.AuthenticationError):
            return self._denied("the user name or password is wrong or missing. Correct the URL")
        if isinstance(error, exceptions.AuthorizationError) or _SCRIPT_DENIED.search(cause):
            return self._denied(f"{cause}. Allow the user all that starts with the prefix")
        if "cluster mode" in cause:  # A cluster refuses to select a database.
            return self._is_a_cluster()
        if "DB index is out of range" in cause:
            return invalid(
                f"The store {self.name} has no such database. Name another, on a server that has "
                "cluster mode disabled."
            )
        if word == "FORMAT":
            return too_new(self.name, rest)
        if word == "FOREIGN":
            return unreadable(self.name, rest)
        if word == "OOM":
            return unavailable(self.name, "it is full. Raise the server's maxmemory.")
        if "user_script" in cause:  # The script stopped half way, so it must not run again.
            return unreadable(self.name, cause)
        return unavailable(self.name, cause)

    def _denied(self, cause: str) -> RetinueError:
        return RetinueError(f"The store {self.name} denied access: {cause}.", code="STORE_DENIED")


async def _fsync_settings(connection: TCPConnection) -> dict[str, str] | None:
    """`None` if the server hides them.

    INFO lacks them. WAITAOF is no test either, since under `everysec` it reports a write as synced
    as soon as the server has been idle for an instant.
    """
    with suppress(exceptions.ResponseError, exceptions.AuthorizationError):
        found = await connection.create_request(b"CONFIG", b"GET", *_FSYNC_SETTINGS, decode=True)
        if isinstance(found, dict) and found.keys() == _FSYNC_SETTINGS.keys():
            return {str(name): str(value) for name, value in found.items()}
    return None


def _close_buffers(connection: TCPConnection) -> None:
    """coredis leaves these open when it cannot connect, and each would be a ResourceWarning."""
    for part in vars(connection).values():
        if isinstance(part, MemoryObjectReceiveStream | MemoryObjectSendStream):
            part.close()


def _root_cause(error: BaseException) -> str:
    """coredis wraps the telling error, such as a refused connection or a bad certificate."""
    text = str(error) or "it did not answer in time"
    while cause := error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__:
        error = cause
        if isinstance(error, OSError):
            text = str(error) or "it did not answer in time"
    return text


def _tls_context(scheme: str, ca: str | None) -> ssl.SSLContext | None:
    if scheme not in ("rediss", "valkeys"):
        if ca is not None:
            raise invalid(f"The store's ca is for TLS, so the URL must start with {scheme}s://.")
        return None
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise invalid(f"The store's ca, {ca!r}, must be a PEM certificate file: {error}") from None
