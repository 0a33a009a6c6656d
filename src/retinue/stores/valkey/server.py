"""Reaching a server: its URL, the settings that it must have, and what its errors mean."""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import trio

from retinue.checks import invalid
from retinue.errors import RetinueError
from retinue.messages.secrets import REDACTED, Secret
from retinue.stores.store import too_new, unavailable, unreadable

try:
    from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
    from coredis import exceptions
    from coredis.connection import TCPConnection, TCPLocation
    from coredis.exceptions import NoScriptError as NoScriptError
except ImportError as error:
    raise invalid("A Valkey or Redis store needs coredis: pip install 'retinue[valkey]'") from error

_OPTIONS = ("ca", "lease", "patience", "prefix", "unsafe")
_SCRIPT_DENIED = re.compile("ACL failure|user executing the script")  # the second is Redis 7.0
_BAD_URL = (
    "The store's URL must look like 'redis://user:password@host:6379/0'. In a password, write "
    "/ ? # and % as %2F %3F %23 and %25."
)


class Server:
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
        self.name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}/{self.database}"
        self.timeout = timeout
        self._location = TCPLocation(url.hostname, port)
        self._user = unquote(url.username or "")
        self._password = Secret(unquote(url.password or ""))
        self._tls = _tls_context(url.scheme, options.get("ca"))
        self._unsafe = options.get("unsafe") == "1"

    async def connect(self, nursery: trio.Nursery) -> TCPConnection:
        """The connection lives in `nursery` until it breaks, or is invalidated."""
        connection = TCPConnection(
            self._location,
            username=self._user or None,
            password=self._password.value or None,
            db=self.database,
            ssl_context=self._tls,
            connect_timeout=self.timeout,
            stream_timeout=self.timeout,
        )
        try:
            await nursery.start(connection.run)
        except BaseException:
            _close_buffers(connection)
            await trio.lowlevel.checkpoint_if_cancelled()  # coredis turns that into an error
            raise
        return connection

    async def check_settings(self, connection: TCPConnection) -> None:
        """Reads INFO, since hosted servers often disable CONFIG."""
        report = str(await connection.create_request(b"INFO", decode=True))
        info = dict(re.findall(r"^(\w+):(\S*)", report, re.MULTILINE))
        if info.get("loading") == "1":  # meanwhile it reports `appendonly no`
            raise unavailable(self.name, "it is still loading its data.")
        if re.match(r"[1-6]\.", version := info.get("redis_version", "")):
            raise invalid(f"The store {self.name} is Redis {version}. Use Redis 7+, or Valkey.")
        needed = {
            "appendonly yes": info.get("aof_enabled") == "1",
            "maxmemory-policy noeviction": info.get("maxmemory_policy") == "noeviction",
        }
        lacking = " and ".join(f"`{setting}`" for setting, has in needed.items() if not has)
        if lacking and not self._unsafe:
            raise RetinueError(
                f"The store {self.name} could lose accepted messages, because it lacks {lacking}. "
                "Set that on the server, or accept the risk with ?unsafe=1 in the URL.",
                code="STORE_UNSAFE",
            )

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.RedisError, OSError) as error:
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> RetinueError:
        cause = _root_cause(error)
        if self._password.value:  # a server may quote the command that it refuses
            cause = cause.replace(f"'{self._password.value}'", REDACTED)
        word, _, rest = cause.partition(" ")
        if isinstance(error, exceptions.AuthenticationError):
            return self._denied("the user name or password is wrong or missing. Correct the URL")
        if isinstance(error, exceptions.AuthorizationError) or _SCRIPT_DENIED.search(cause):
            return self._denied(f"{cause}. Allow the user all that starts with the prefix")
        if word == "FORMAT":
            return too_new(self.name, rest)
        if word == "FOREIGN":
            return unreadable(self.name, rest)
        if word == "OOM":
            return unavailable(self.name, "it is full. Raise the server's maxmemory.")
        if "user_script" in cause:  # it stopped half way, so it must not run again
            return unreadable(self.name, cause)
        return unavailable(self.name, cause)

    def _denied(self, cause: str) -> RetinueError:
        return RetinueError(f"The store {self.name} denied access: {cause}.", code="STORE_DENIED")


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
