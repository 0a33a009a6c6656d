"""A store's URL, which is libpq's with a few options of our own.

libpq gets the text as it was given, without those options. A character that should have been
escaped can spread a password over the host, the database and the options. So such a URL is refused
before anything is named, and no message of libpq's about a URL is passed on.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote, unquote, urlencode

import psycopg
from psycopg import pq

from retinue.checks import invalid
from retinue.messages.secrets import Secret

_OURS = ("schema", "unsafe", "lease", "patience")
_SHAPE = re.compile(r"\w+://([^@/?#\0]*@)?[^@?#\0]*(\?[^\0]*)?")
_PORTS = re.compile(r"[\d, ]*")
_BAD_URL = (
    "The store's URL must look like 'postgresql://user:password@host:5432/db?option=value'. In a "
    "name or a password, write @ / ? # & = % and a space as %40 %2F %3F %23 %26 %3D %25 and %20."
)
_LONGEST_SCHEMA = 63  # The server would cut a longer name short.


class Url:
    def __init__(self, text: str) -> None:
        base, _, query = text.partition("?")
        ours, theirs = _sort_options(query)
        self._text = Secret("?".join([base, "&".join(theirs)]))
        given = _parse(self._text.value) if _SHAPE.fullmatch(text) else None
        # With no slash before it, libpq takes an @ among the options for the end of a password.
        is_ambiguous = "@" in query and base.count("/") == 2 and "@" not in base
        if given is None or is_ambiguous or not _PORTS.fullmatch(given.get("port", "")):
            raise invalid(_BAD_URL)
        self._password = Secret(given.get("password", ""))
        self.name = re.sub("(?<=://).*@", "", base)
        self.schema = _checked_schema(ours.get("schema", "retinue"))
        if ours.get("unsafe", "0") not in ("0", "1"):
            raise invalid(f"The store's unsafe must be 0 or 1, not {ours['unsafe']!r}.")
        self.is_unsafe = ours.get("unsafe") == "1"

    def overridden(self, options: Mapping[str, object]) -> bytes:
        """The URL for libpq, which lets the last of two options count."""
        text = self._text.value
        more = urlencode(options, quote_via=quote, errors="surrogateescape")
        return f"{text}{'' if text.endswith('?') else '&'}{more}".encode()


def values_of(options: list[pq.ConninfoOption]) -> dict[str, str]:
    given = ((option.keyword, option.val) for option in options if option.val is not None)
    return {name.decode(): value.decode(errors="surrogateescape") for name, value in given}


def _parse(text: str) -> dict[str, str] | None:
    with suppress(psycopg.Error, UnicodeError):
        return values_of(pq.Conninfo.parse(text.encode()))
    return None


def _sort_options(query: str) -> tuple[dict[str, str], list[str]]:
    """Ours by name, and libpq's as they were written."""
    ours, theirs = {}, list[str]()
    for option in filter(None, query.split("&")):
        name, _, value = map(unquote, option.partition("="))
        if name in _OURS:
            ours[name] = value
        elif _parse(f"postgresql:///?{option}") is not None:
            theirs.append(option)
        elif "@" in query or "password" in unquote(query) or _parse(f"postgresql:///?{name}="):
            raise invalid(f"{_BAD_URL} Its options are libpq's, and {', '.join(_OURS)}.")
        else:
            raise invalid(
                f"A PostgreSQL store has libpq's options and {', '.join(_OURS)}, not {name!r}."
            )
    return ours, theirs


def _checked_schema(name: str) -> str:
    """A dollar sign would mean something else in a search path, or end a function's body."""
    is_reserved = name.startswith("pg_") or name == "information_schema"
    is_plain = name.isprintable() and "$" not in name
    if is_reserved or not is_plain or not 0 < len(name.encode()) <= _LONGEST_SCHEMA:
        raise invalid(
            f"The store's schema cannot be {name!r}. Choose a name of 1 to {_LONGEST_SCHEMA} "
            "bytes, with no $, that is not information_schema and does not start with pg_."
        )
    return name
