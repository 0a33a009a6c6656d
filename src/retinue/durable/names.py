"""Names and times as a store has them.

Kinds, ids and keys are any text. A store sees only ASCII that cannot be confused.
"""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from urllib.parse import quote, unquote

from retinue.checks import check_type, invalid
from retinue.errors import RetinueError

MAX_LENGTH = 4096
NO_FOLDER = "no folder"  # A place is "TEAM in FOLDER", and a team without built-in tools has this.

_EPOCH = datetime.fromtimestamp(0, UTC)


def escaped(what: str, text: str) -> str:
    check_type(what, text, str)
    if len(text) > MAX_LENGTH:
        raise invalid(
            f"{what} has {len(text):,} characters, and may have {MAX_LENGTH:,}. Use a hash of it."
        )
    return quote(text, safe="", errors="surrogatepass")


def agent_name(kind: str, id: str) -> str:
    """An address's name in the store."""
    return f"{escaped('kind', kind)}/{escaped('id', id)}"


def readable(agent: str) -> str:
    """Its name in events and in the tree, where only what could mislead stays escaped."""
    plain = [(part, unescaped(part)) for part in agent.split("/")]
    return "/".join(
        text if text.isprintable() and not {"/", "%"} & set(text) else part for part, text in plain
    )


def address_in(name: str) -> tuple[str, str]:
    """The kind and the id in a name from a path. Any other actor's name has no id.

    Such a name may have a `/` too, so only one that is written exactly as an address's counts.
    """
    with suppress(UnicodeDecodeError, RetinueError):
        kind, _, id = map(unescaped, name.partition("/"))
        if readable(agent_name(kind, id)) == name:
            return kind, id
    return name, ""


def owner_of(path: Iterable[str]) -> str | None:
    """What stands before the slash, escaped, in the last id on a path that has one.

    A web application's callers have their names there.
    """
    ids = [id for _, id in map(address_in, path) if "/" in id]
    return escaped("id", ids[-1].partition("/")[0]) if ids else None


def kind_of(agent: str) -> str:
    """The kind in an agent's name, still escaped."""
    return agent.partition("/")[0]


def unescaped(name: str) -> str:
    return unquote(name, errors="surrogatepass")


def id_in(agent: str) -> str:
    return unescaped(agent.partition("/")[2])


def queue_for(kind: str, place: str | None) -> str:
    """Where the turns of a kind, still escaped, wait for the workers in one place or in any."""
    if place is None:
        return kind
    return f"{kind}@{sha256(place.encode()).hexdigest()[:32]}"


def handle_for(agent: str, key: str) -> str:
    """A keyed send's id. It is the same in every process, so a repeat needs no lookup."""
    return sha256(f"{agent}/{escaped('key', key)}".encode()).hexdigest()[:32]


def as_datetime(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def as_microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta.resolution
