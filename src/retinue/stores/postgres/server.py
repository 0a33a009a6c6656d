"""A PostgreSQL server: its URL, the settings that it must have, and what its errors mean."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict

from retinue.checks import invalid
from retinue.errors import RetinueError
from retinue.messages.secrets import Secret
from retinue.stores.store import unavailable

# These hold unless the URL or libpq's variable says otherwise.
_DEFAULTS = {
    "connect_timeout": ("PGCONNECT_TIMEOUT", "10"),
    "target_session_attrs": ("PGTARGETSESSIONATTRS", "read-write"),
    "application_name": ("PGAPPNAME", "retinue"),
}


class Server:
    def __init__(self, base_url: str, options: dict[str, str]) -> None:
        self.schema = options.pop("schema", "retinue")
        self.quoted_schema = '"{}"'.format(self.schema.replace('"', '""'))
        self.is_unsafe = options.pop("unsafe", "0") == "1"
        try:
            given = conninfo_to_dict(f"{base_url}?{urlencode(options, quote_via=quote)}")
        except psycopg.Error:
            raise invalid(
                "The store's URL must look like 'postgresql://user:pw@host/db'."
            ) from None
        defaults = {name: to for name, (var, to) in _DEFAULTS.items() if var not in os.environ}
        self.name = f"postgresql://{given.get('host', '')}/{given.get('dbname', '')}"
        whole = psycopg.conninfo.make_conninfo("", **(defaults | given), client_encoding="UTF8")
        self.conninfo = Secret(whole)

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, OSError) as error:
            raise self.error_for(error) from None

    def error_for(self, error: Exception) -> RetinueError:
        return unavailable(self.name, error)
