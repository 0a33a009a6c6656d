"""Makes Retinue's tables in their schema, on first use."""

from importlib.resources import files

from retinue.stores.postgres.connection import Wire
from retinue.stores.postgres.server import Server
from retinue.stores.sql.tables import schema
from retinue.stores.store import FORMAT, unreadable

# A queue's rows come and go, so they are vacuumed by how many have gone, whatever the table's size.
_BUSY = (
    "WITH (fillfactor = 85, autovacuum_vacuum_scale_factor = 0.01, "
    "autovacuum_vacuum_threshold = 2000)"
)
_TABLES = (
    "SELECT relname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace "
    "WHERE nspname = ? AND relkind IN ('r', 'p')"
)


def prepare(wire: Wire, server: Server) -> None:
    """Processes that start together take turns, and all but the first find the tables there."""
    *_, found, tables = wire.run(
        [
            ("BEGIN ISOLATION LEVEL READ COMMITTED", ()),
            ("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))::text", [server.schema]),
            ("SELECT set_config('search_path', ?, true)", [server.quoted_schema]),
            ("SELECT 1 FROM pg_namespace WHERE nspname = ?", [server.schema]),
            (_TABLES, [server.schema]),
        ]
    )
    if tables and ("retinue_format",) not in tables:
        raise unreadable(server.name, f"its schema {server.schema!r} holds other tables")
    statements = [] if found else [f"CREATE SCHEMA {server.quoted_schema}"]
    if not tables:
        serial = "BIGINT GENERATED ALWAYS AS IDENTITY"
        statements += schema(text='TEXT COLLATE "C"', bytes="BYTEA", serial=serial, busy=_BUSY)
        statements += files(__package__).joinpath("schema.sql").read_text().split(";\n\n")
        statements.append(f"INSERT INTO retinue_format VALUES ({FORMAT})")
    wire.run([(sql, ()) for sql in (*statements, "COMMIT")])
