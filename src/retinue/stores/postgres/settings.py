"""The settings that each transaction makes for itself, and those that the server must have.

A role or a database may have defaults of its own, and through a pooler each transaction may get
another session. So a transaction relies on no default, and leaves no setting behind in a session
that is not ours alone.
"""

from retinue.errors import RetinueError
from retinue.stores.postgres.connection import Wire
from retinue.stores.postgres.server import Server
from retinue.stores.sql.tables import Statement

# A whole transaction may last this many times as long as one silence.
_SILENCES = 4

# A statement is planned once, perhaps while its table is empty. These leave the planner nothing but
# to look rows up by an index, which is right at any size.
_PLANNER = {
    "plan_cache_mode": "force_generic_plan",
    "enable_indexscan": "on",
    "enable_nestloop": "on",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}

# A client can go silent between its requests, while it is sent an answer, or in the middle of a
# request, and each has its own limit. The last came with version 17. It starts anew only from 0.
_SETTINGS = "SELECT " + ", ".join(
    [
        "set_config('search_path', ?, {is_local})",
        "set_config('statement_timeout', '0', {is_local})",
        "set_config('lock_timeout', ?, {is_local})",
        "set_config('idle_in_transaction_session_timeout', ?, {is_local})",
        "set_config('tcp_user_timeout', ?, {is_local})",
        "CASE WHEN current_setting('transaction_timeout', true) IS NOT NULL THEN "
        "set_config('transaction_timeout', '0', {is_local}) || "
        "set_config('transaction_timeout', ?, {is_local}) END",
        *(f"set_config('{name}', '{value}', {{is_local}})" for name, value in _PLANNER.items()),
    ]
)
_FOR_A_TRANSACTION = _SETTINGS.format(is_local="true")
_FOR_THE_SESSION = _SETTINGS.format(is_local="false")
_BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE", ())

# Neon and Aurora keep their data in a storage service, for which these two mean nothing.
_HAS_OWN_DISK = (
    "coalesce(current_setting('neon.timeline_id', true), '') = '' "
    "AND to_regproc('pg_catalog.aurora_version') IS NULL"
)
UNSAFE_SETTING = (
    "CASE WHEN current_setting('synchronous_commit') = 'off' THEN 'synchronous_commit' "
    f"WHEN current_setting('fsync') = 'off' AND {_HAS_OWN_DISK} THEN 'fsync' "
    f"WHEN current_setting('full_page_writes') = 'off' AND {_HAS_OWN_DISK} "
    "THEN 'full_page_writes' END"
)
"""An expression for the name of a setting that should be on, and is off."""


def begin(server: Server, lock_wait: float, silence: float) -> list[Statement]:
    """The server ends the transaction if this process stays silent for `silence` seconds."""
    return [_BEGIN, (_FOR_A_TRANSACTION, _values(server, lock_wait, silence))]


def begin_again(wire: Wire, server: Server, lock_wait: float, silence: float) -> list[Statement]:
    """Like `begin`, but a session that is ours alone gets its settings only when they change."""
    if wire.is_pooled:
        return begin(server, lock_wait, silence)
    if wire.settings == (lock_wait, silence):
        return [_BEGIN]
    wire.settings = lock_wait, silence
    setting = (_FOR_THE_SESSION, _values(server, lock_wait, silence))
    return [("BEGIN", ()), setting, ("COMMIT", ()), _BEGIN]


def _values(server: Server, lock_wait: float, silence: float) -> list[object]:
    limits = lock_wait, silence, silence, silence * _SILENCES
    milliseconds = (min(max(1, round(seconds * 1000)), 2**31 - 1) for seconds in limits)
    return [f"{server.quoted_schema}, pg_temp", *milliseconds]


def check_safety(server: Server, unsafe_setting: str | None) -> None:
    if unsafe_setting is not None and not server.is_unsafe:
        raise RetinueError(
            f"The store {server.name} could lose accepted messages, because `{unsafe_setting}` is "
            "off. Turn it on for the server, the database and the role, or accept the risk with "
            "?unsafe=1 in the URL.",
            code="STORE_UNSAFE",
        )
