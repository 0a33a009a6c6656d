"""Makes Retinue's tables in their schema on first use, and checks those that are there."""

from importlib.resources import files
from string import Template

from retinue.errors import RetinueError
from retinue.stores.ops import INBOX_CAPACITY
from retinue.stores.postgres import settings
from retinue.stores.postgres.connection import Wire
from retinue.stores.postgres.notices import WORK
from retinue.stores.postgres.server import Server
from retinue.stores.sql.tables import KEPT_LETTERS, LONGEST_KEY, Rows, schema
from retinue.stores.store import FORMAT, too_new, unreadable

# The server compresses a send as it stores it, and no lease on its agent is renewed meanwhile.
MAX_SEND_MIB = 32

LOCK = "SELECT pg_advisory_xact_lock(hashtextextended(?, 0))::text"

# A queue's rows come and go, so they are vacuumed by how many have gone, whatever the table's size.
# Vacuum's default pace is no faster than a busy store's writes, so it could never catch up. To give
# a table's end back to the system, it would wait for seconds to lock out all else.
_BUSY = (
    "WITH (fillfactor = 85, autovacuum_vacuum_scale_factor = 0.01, "
    "autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_limit = 2000, "
    "vacuum_truncate = false)"
)
_MAY_USE = "SELECT has_schema_privilege(oid, 'USAGE') FROM pg_namespace WHERE nspname = ?"
_TABLES = (
    "SELECT relname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace "
    "WHERE nspname = ? AND relkind IN ('r', 'p', 'v', 'm', 'f')"
)


def exists(wire: Wire, server: Server) -> bool:
    return bool(wire.run([(_TABLES, [server.schema])])[0])


def prepare(wire: Wire, server: Server, patience: float) -> None:
    """Processes that start together take turns, and all but the first find the tables there."""
    opening = settings.begin(server, patience, wire.timeout)
    wire.timeout += min(patience, 3600)
    *_, [(unsafe_setting,)] = wire.run(
        [*opening, (LOCK, [server.schema]), (f"SELECT {settings.UNSAFE_SETTING}", ())]
    )
    has_schema, has_tables = _inspect(wire, server)
    settings.check_safety(server, unsafe_setting)
    if not has_tables:
        # As a value, the script is spared the rewriting that statements get.
        wire.run(
            [
                ("SELECT set_config('retinue.script', ?, true)", [_script(server, has_schema)]),
                ("DO 'BEGIN EXECUTE current_setting(''retinue.script''); END'", ()),
            ]
        )
    wire.run([("COMMIT", ())])


def explain_missing(wire: Wire, server: Server) -> None:
    """A table or column was not found. Raise if that is for a newer format, or a lost right."""
    wire.run([("ROLLBACK", ()), *settings.begin(server, wire.timeout, wire.timeout)])
    _inspect(wire, server)


def check_format(server: Server, rows: Rows) -> None:
    """Each row begins with the column of `retinue_format`."""
    if len(rows) != 1 or rows[0][0] < FORMAT:
        raise unreadable(server.name, "its table retinue_format names no known format")
    if rows[0][0] > FORMAT:
        raise too_new(server.name, rows[0][0])


def _inspect(wire: Wire, server: Server) -> tuple[bool, bool]:
    """Whether the schema exists, and whether it has our tables."""
    may_use, tables = wire.run([(_MAY_USE, [server.schema]), (_TABLES, [server.schema])])
    if may_use == [(False,)]:
        raise server.lacks_rights(f"permission denied for schema {server.schema}")
    if ("retinue_format",) in tables:
        check_format(server, *wire.run([("SELECT format FROM retinue_format", ())]))
    elif tables:
        # Our tables have common names, and a tool that migrates the others might drop them.
        raise RetinueError(
            f"The store {server.name} has other tables in its schema {server.schema!r}, such as "
            f"{min(tables)[0]!r}. Nothing was changed. Retinue needs a schema of its own, which "
            "may be in the same database: name a new one with ?schema= in the URL.",
            code="STORE_CORRUPT",
        )
    return bool(may_use), bool(tables)


def _script(server: Server, has_schema: bool) -> str:
    serial, folder = "BIGINT GENERATED ALWAYS AS IDENTITY", files(__package__)
    send = Template(folder.joinpath("send.sql").read_text()).substitute(
        schema=server.quoted_schema, channel=server.channel, ring=f"{WORK}SQL", format=FORMAT,
        capacity=INBOX_CAPACITY, max_send_mib=MAX_SEND_MIB, longest_key=LONGEST_KEY,
        kept_letters=KEPT_LETTERS,
    )  # fmt: skip
    return ";\n".join(
        [
            "" if has_schema else f"CREATE SCHEMA {server.quoted_schema}",
            *schema(text='TEXT COLLATE "C"', bytes="BYTEA", serial=serial, busy=_BUSY),
            folder.joinpath("schema.sql").read_text(),
            send,
            f"INSERT INTO retinue_format VALUES ({FORMAT})",
        ]
    )
